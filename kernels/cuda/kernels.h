// The CUDA kernels' launchers. They enqueue work on one stream; none allocates or synchronizes.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "quantd/format/task.h"

namespace quantd::cuda {

// The most blocks in a cluster that every Hopper GPU allows.
inline constexpr int kMaxCluster = 8;

// What the choice of a launch depends on, besides the problem.
struct Gpu {
  int multiprocessors = 0;
  // The most that one block may use.
  int shared_bytes = 0;
  // Whether to use the kernels that need sm_90a. Clear it to force the portable ones.
  bool hopper = false;
  // On Hopper, how many clusters of each size run at once. A cluster lies within one group of
  // multiprocessors, so the larger sizes leave some idle.
  std::array<int, kMaxCluster + 1> clusters = {};
};

// Describes the current device. Fails if the kernels cannot run on it.
cudaError_t QueryGpu(Gpu& gpu);

struct Context {
  Gpu gpu;
  cudaStream_t stream = nullptr;
  // At least ScratchBytes(gpu, task) long.
  void* scratch = nullptr;
  // In device memory.
  format::Fault* fault = nullptr;
};

// These two read none of the task's pointers. If PackedBytes is not 0, the matmul needs that many
// bytes from a PrepackTask; the number does not depend on M.
int64_t ScratchBytes(const Gpu& gpu, const format::Task& task);
int64_t PackedBytes(const format::MatmulTask& task);

cudaError_t Run(const format::QuantizeTask& task, const Context& context);
cudaError_t Run(const format::DequantizeTask& task, const Context& context);
cudaError_t Run(const format::MatmulTask& task, const Context& context);
cudaError_t Run(const format::PrepackTask& task, const Context& context);

}  // namespace quantd::cuda
