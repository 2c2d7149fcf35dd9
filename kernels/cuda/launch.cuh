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
  AwaitEarlierKernels();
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
  // For a kernel that calls AwaitEarlierKernels.
  bool overlaps = false;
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
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (shape.cluster > 1) attributes[count++] = ClusterOf(shape.cluster);
    if (shape.overlaps && gpu().hopper) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    const cudaLaunchConfig_t config{
        dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
        context_.stream,    attributes,          count};
    Note(cudaLaunchKernelEx(&config, kernel, args...));
  }

  void Clear(void* bytes, int64_t count) {
    if (error_ == cudaSuccess) Note(cudaMemsetAsync(bytes, 0, count, context_.stream));
  }

  template <class F>
  void ForEach(int64_t count, const F& body) {
    Launch(ForEachKernel<F>, {.blocks = format::CeilDiv(count, kBlockThreads), .overlaps = true},
           count, body);
  }

 private:
  // A kernel has 48 KiB without asking, and some of that goes to its static arrays.
  static constexpr int kDefaultSharedBytes = 8 * 1024;

  Context context_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace quantd::cuda
