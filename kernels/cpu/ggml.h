// The kernels for ggml's types, which the other kernels call a run or some rows at a time.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/format/schemes/ggml.h"

namespace quantd::method {
struct GgmlProblem;
}

namespace quantd::cpu {

// Any run of one row, not yet rounded to the tensor's type.
void DecodeGgml(const format::GgmlDecoder& decoder, int64_t row, int64_t col, int64_t count,
                float* out);

void EncodeGgml(const method::GgmlProblem& problem, uint8_t* blocks, ThreadPool& threads);

}  // namespace quantd::cpu
