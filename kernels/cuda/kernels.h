// The CUDA kernels' launchers. They enqueue work on one stream; none allocates or synchronizes.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "kernels/cuda/blas.h"
#include "kernels/ops/task.h"

namespace quantd::cuda {

// The most blocks in a cluster that every Hopper GPU allows.
inline constexpr int kMaxCluster = 8;

// What the choice of a launch depends on, besides the problem.
struct Gpu {
  int multiprocessors = 0;
  // The most that one block may use.
  int shared_bytes = 0;
  // Whether to use the kernels that need sm_90a, and to start one while the one ahead of it ends.
  bool hopper = false;
  // On Hopper, how many clusters of each size run at once. A cluster lies within one group of
  // multiprocessors, so the larger sizes leave some idle.
  std::array<int, kMaxCluster + 1> clusters = {};
  // Of device memory, at its peak.
  double bytes_per_clock = 1700;
  // The clocks between two mma.m16n8k16 with f32 sums, on a quarter of a multiprocessor.
  double mma_clocks = 6.4;

  // The same GPU, kept to what all the others have.
  Gpu Portable() const {
    Gpu gpu = *this;
    gpu.hopper = false;
    return gpu;
  }
};

// Describes the current device. Fails if the kernels cannot run on it.
cudaError_t QueryGpu(Gpu& gpu);

struct Context {
  Gpu gpu;
  cudaStream_t stream = nullptr;
  // As long as Sizer asks for.
  void* scratch = nullptr;
  // In device memory.
  format::Fault* fault = nullptr;
  // Only for a GptqTask.
  Blas* blas = nullptr;
};

class Sizer : public ops::Sizer {
 public:
  explicit Sizer(const Gpu& gpu) : gpu_(gpu) {}

  std::string Lacks(const Method& method) const override {
    return std::holds_alternative<GptqMethod>(method) ? Blas::Lack() : "";
  }
  int64_t ScratchBytes(const ops::Task& task) const override;
  int64_t PackedBytes(const format::Matrix& weights, bool transpose) const override;
  bool PacksWhole(const format::Matrix& weights, bool transpose) const override;
  method::GptqPlan PlanGptq(const method::GptqProblem& problem) const override;

 private:
  Gpu gpu_;
};

cudaError_t Run(const ops::QuantizeTask& task, const Context& context);
cudaError_t Run(const ops::DequantizeTask& task, const Context& context);
cudaError_t Run(const ops::MatmulTask& task, const Context& context);
cudaError_t Run(const ops::PrepackTask& task, const Context& context);
cudaError_t Run(const ops::CompareTask& task, const Context& context);
cudaError_t Run(const ops::SearchTask& task, const Context& context);
cudaError_t Run(const ops::GgmlTask& task, const Context& context);
cudaError_t Run(const ops::GptqTask& task, const Context& context);
cudaError_t Run(const ops::ActivateTask& task, const Context& context);
cudaError_t Run(const ops::ExpertsTask& task, const Context& context);
// Of a task whose weights are `packed`.
cudaError_t Unpack(const ops::DequantizeTask& task, const Context& context);

inline cudaError_t Run(const std::vector<ops::Task>& tasks, const Context& context) {
  for (const ops::Task& task : tasks) {
    const cudaError_t error = std::visit([&](const auto& one) { return Run(one, context); }, task);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace quantd::cuda
