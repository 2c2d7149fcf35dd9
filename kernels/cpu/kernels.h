// The CPU kernels: threads, and SIMD chosen at run time.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "quantd/format/task.h"

namespace quantd::cpu {

struct Context {
  ThreadPool* threads = nullptr;
  // At least ScratchBytes(task) long.
  void* scratch = nullptr;
  format::Fault* fault = nullptr;
};

// Reads none of the task's pointers.
int64_t ScratchBytes(const format::Task& task);

// No result depends on the number of threads.
void Run(const format::QuantizeTask& task, const Context& context);
void Run(const format::DequantizeTask& task, const Context& context);
void Run(const format::MatmulTask& task, const Context& context);
// These kernels read weights as they are stored, so there is nothing to do.
inline void Run(const format::PrepackTask& /*task*/, const Context& /*context*/) {}

// The instruction set in use, such as "AVX2".
const char* SimdName();

}  // namespace quantd::cpu
