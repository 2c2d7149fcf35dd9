// The CPU kernels: threads, and SIMD chosen at run time.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops/task.h"

namespace quantd::cpu {

struct Context {
  ThreadPool* threads = nullptr;
  // As long as Sizer asks for.
  void* scratch = nullptr;
  format::Fault* fault = nullptr;
};

class Sizer : public ops::Sizer {
 public:
  int64_t ScratchBytes(const ops::Task& task) const override;
  int64_t PackedBytes(const format::Matrix& /*weights*/, bool /*transpose*/) const override {
    return 0;
  }
  method::GptqPlan PlanGptq(const method::GptqProblem& problem) const override;
};

// No result depends on the number of threads.
void Run(const ops::QuantizeTask& task, const Context& context);
void Run(const ops::DequantizeTask& task, const Context& context);
void Run(const ops::MatmulTask& task, const Context& context);
void Run(const ops::CompareTask& task, const Context& context);
void Run(const ops::SearchTask& task, const Context& context);
void Run(const ops::GgmlTask& task, const Context& context);
void Run(const ops::GptqTask& task, const Context& context);
void Run(const ops::ActivateTask& task, const Context& context);
void Run(const ops::ExpertsTask& task, const Context& context);
// These kernels read weights as they are stored, so there is nothing to do.
inline void Run(const ops::PrepackTask& /*task*/, const Context& /*context*/) {}

inline void Run(const std::vector<ops::Task>& tasks, const Context& context) {
  for (const ops::Task& task : tasks) std::visit([&](const auto& one) { Run(one, context); }, task);
}

int64_t ScratchBytesOf(const ops::ExpertsTask& task);

// The instruction set in use, such as "AVX2".
const char* SimdName();

}  // namespace quantd::cpu
