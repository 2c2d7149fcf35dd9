// What every launcher shares: scratch, the first error, and the ForEach pass.
#pragma once

#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/ops/passes.h"

namespace quantd::cuda {

inline constexpr int kBlockThreads = 256;

__device__ __forceinline__ int64_t GlobalThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

template <class F>
__global__ void __launch_bounds__(kBlockThreads) ForEachKernel(int64_t count, const F body) {
  if (GlobalThread() < count) body(GlobalThread());
}

inline cudaLaunchAttribute ClusterOf(unsigned blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  return cluster;
}

struct LaunchShape {
  int64_t blocks = 0;
  int threads = kBlockThreads;
  int shared_bytes = 0;
  // Blocks in a cluster; only Hopper kernels set it.
  int cluster = 1;
};

class Launcher : public format::ScratchArena {
 public:
  explicit Launcher(const Context& context) : ScratchArena(context.scratch), context_(context) {}

  format::Fault* fault() const { return context_.fault; }
  const Gpu& gpu() const { return context_.gpu; }
  // After an error, nothing more is launched.
  cudaError_t error() const { return error_; }
  void Note(cudaError_t error) {
    if (error_ == cudaSuccess) error_ = error;
  }

  template <class... Params, class... Args>
  void Launch(void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
    if (shape.blocks > INT32_MAX) Note(cudaErrorInvalidConfiguration);
    if (shape.blocks == 0 || error_ != cudaSuccess) return;
    // Other threads launch the same kernel with other sizes, so all of them set the same limit.
    if (shape.shared_bytes > kDefaultSharedBytes) {
      cudaFuncAttributes attributes{};
      Note(cudaFuncGetAttributes(&attributes, kernel));
      const int most = gpu().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
      if (attributes.maxDynamicSharedSizeBytes < most) {
        Note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
      }
    }
    cudaLaunchAttribute cluster = ClusterOf(shape.cluster);
    const cudaLaunchConfig_t config{dim3(shape.blocks),
                                    dim3(shape.threads),
                                    static_cast<size_t>(shape.shared_bytes),
                                    context_.stream,
                                    &cluster,
                                    shape.cluster > 1 ? 1U : 0U};
    Note(cudaLaunchKernelEx(&config, kernel, args...));
  }

  template <class F>
  void ForEach(int64_t count, const F& body) {
    Launch(ForEachKernel<F>, {format::CeilDiv(count, kBlockThreads)}, count, body);
  }

 private:
  // A kernel has 48 KiB without asking, and some of that goes to its static arrays.
  static constexpr int kDefaultSharedBytes = 8 * 1024;

  Context context_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace quantd::cuda
