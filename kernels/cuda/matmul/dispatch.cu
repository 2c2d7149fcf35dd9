// Tells what a GPU can run, and sends a matmul to its plan's kernel.
#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {
namespace {

__global__ void ProbeKernel() {}

// For blocks that fill a multiprocessor's shared memory, as the Hopper kernel's do.
cudaError_t CountClusters(Gpu& gpu) {
  cudaError_t error = cudaFuncSetAttribute(ProbeKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           gpu.shared_bytes);
  for (unsigned size = 1; size <= kMaxCluster && error == cudaSuccess; ++size) {
    cudaLaunchAttribute cluster = ClusterOf(size);
    const cudaLaunchConfig_t config{size,    kBlockThreads, static_cast<size_t>(gpu.shared_bytes),
                                    nullptr, &cluster,      1};
    error = cudaOccupancyMaxActiveClusters(&gpu.clusters[size], ProbeKernel, &config);
  }
  return error;
}

}  // namespace

cudaError_t QueryGpu(Gpu& gpu) {
  int device = 0;
  cudaDeviceProp properties{};
  cudaFuncAttributes probe{};
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaGetDeviceProperties(&properties, device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&probe, ProbeKernel);
  // By the code that was loaded: a Hopper GPU may be running the PTX of sm_80.
  gpu = {properties.multiProcessorCount, static_cast<int>(properties.sharedMemPerBlockOptin),
         probe.ptxVersion == 90};
  return error == cudaSuccess && gpu.hopper ? CountClusters(gpu) : error;
}

cudaError_t Run(const ops::MatmulTask& given, const MatmulPlan& plan, const Context& context) {
  using Kernel = MatmulPlan::Kernel;
  if (ops::IsInt8Layer(given)) return RunInt8(given, plan, context);
  ops::MatmulTask task = given;
  if (plan.packed.has_gain)
    task.dense.gain = static_cast<const float*>(task.packed) + plan.packed.gain_offset() / 4;
  Launcher launcher(context);
  if (plan.kernel == Kernel::kHopper && task.weights.dtype == DType::kF16) {
    LaunchHopper<format::F16>(task, plan, launcher);
  } else if (plan.kernel == Kernel::kHopper) {
    LaunchHopper<format::BF16>(task, plan, launcher);
  } else if (plan.kernel == Kernel::kNarrow) {
    LaunchNarrow(task, plan, launcher);
  } else if (plan.kernel == Kernel::kPacked) {
    LaunchPacked(task, plan, launcher);
  } else if (plan.kernel == Kernel::kGeneral) {
    LaunchGeneral(task, plan, launcher);
  } else {
    LaunchF32(task, plan, launcher);
  }
  return launcher.error();
}

cudaError_t Run(const ops::MatmulTask& task, const Context& context) {
  if (task.dense.m * task.dense.n == 0) return cudaSuccess;
  return Run(task, PlanMatmul(context.gpu, task), context);
}

}  // namespace quantd::cuda
