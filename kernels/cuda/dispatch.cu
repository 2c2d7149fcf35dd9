// Tells what a GPU can run, and sends a matmul to its plan's kernel.
#include "kernels/cuda/matmul.cuh"

namespace quantd::cuda {
namespace {

__global__ void ProbeKernel() {}

}  // namespace

cudaError_t QueryGpu(Gpu& gpu) {
  int device = 0;
  cudaDeviceProp properties{};
  cudaFuncAttributes probe{};
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaGetDeviceProperties(&properties, device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&probe, ProbeKernel);
  gpu = {properties.multiProcessorCount, static_cast<int>(properties.sharedMemPerBlockOptin),
         properties.major == 9 && properties.minor == 0};
  return error;
}

cudaError_t Run(const format::MatmulTask& task, const MatmulPlan& plan, const Context& context) {
  using Kernel = MatmulPlan::Kernel;
  if (plan.kernel == Kernel::kTiledInt8) return RunInt8(task, plan, context);
  Launcher launcher(context);
  if (plan.kernel == Kernel::kHopper && task.weights.dtype == DType::kF16) {
    LaunchHopper<format::F16>(task, plan, launcher);
  } else if (plan.kernel == Kernel::kHopper) {
    LaunchHopper<format::BF16>(task, plan, launcher);
  } else if (plan.kernel == Kernel::kPacked) {
    LaunchPacked(task, plan, launcher);
  } else if (plan.kernel == Kernel::kTiled) {
    LaunchTiled(task, plan, launcher);
  } else {
    LaunchF32(task, plan, launcher);
  }
  return launcher.error();
}

cudaError_t Run(const format::MatmulTask& task, const Context& context) {
  if (task.dense.m * task.dense.n == 0) return cudaSuccess;
  return Run(task, PlanMatmul(context.gpu, task), context);
}

}  // namespace quantd::cuda
