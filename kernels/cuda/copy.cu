#include "kernels/cuda/copy.h"

#include "kernels/cuda/launch.cuh"

namespace quantd::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    CopyKernel(uint4* to, const uint4* from, int64_t count) {
  if (GlobalThread() < count) to[GlobalThread()] = from[GlobalThread()];
}

}  // namespace

cudaError_t Copy(void* to, const void* from, int64_t bytes, const Context& context) {
  const int64_t count = format::CeilDiv(bytes, sizeof(uint4));
  Launcher launcher(context);
  launcher.Launch(CopyKernel, {format::CeilDiv(count, kBlockThreads)}, static_cast<uint4*>(to),
                  static_cast<const uint4*>(from), count);
  return launcher.error();
}

}  // namespace quantd::cuda
