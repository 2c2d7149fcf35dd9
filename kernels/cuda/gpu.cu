// Tells what a GPU can run, and how fast.
#include "kernels/cuda/launch.cuh"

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

// No property tells it. Hopper's is measured, and Blackwell's data-centre GPUs are taken to have
// the same. The others follow from their data sheets.
double MmaClocksOf(const cudaDeviceProp& properties) {
  if (properties.major == 9 || properties.major == 10) return Gpu().mma_clocks;
  return properties.major == 8 && properties.minor == 0 ? 8 : 16;
}

}  // namespace

cudaError_t QueryGpu(Gpu& gpu) {
  int device = 0;
  int kilohertz = 0;
  int memory_kilohertz = 0;
  cudaDeviceProp properties{};
  cudaFuncAttributes probe{};
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaGetDeviceProperties(&properties, device);
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, device);
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&probe, ProbeKernel);
  // By the code that was loaded: a Hopper GPU may be running the PTX of sm_80.
  gpu = {properties.multiProcessorCount, static_cast<int>(properties.sharedMemPerBlockOptin),
         probe.ptxVersion == 90};
  gpu.mma_clocks = MmaClocksOf(properties);
  // A GPU that shares the host's memory may report no clock. The bus moves data on both edges.
  if (kilohertz > 0 && memory_kilohertz > 0)
    gpu.bytes_per_clock = properties.memoryBusWidth / 4.0 * memory_kilohertz / kilohertz;
  return error == cudaSuccess && gpu.hopper ? CountClusters(gpu) : error;
}

}  // namespace quantd::cuda
