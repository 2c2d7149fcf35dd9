// The LLM.int8 layer, apart from the integer product itself, which each backend supplies.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/format/schemes/int8.h"
#include "kernels/format/schemes/int8_product.h"
#include "kernels/ops/task.h"

namespace quantd::ops {

// The layer quantizes f16(x). A finite value too large for f16 is an outlier where there is a
// threshold to make it one; otherwise it becomes an infinity, which Quantize reports.
struct NarrowActivations {
  static constexpr int kRun = 4;

  const void* x;
  DType dtype;
  int64_t count;
  bool saturate;
  format::F16* out;

  // Scratch has room for a whole last run.
  QUANTD_HD void operator()(int64_t run) const {
    format::Vector<format::F16, kRun> halves;
    for (int i = 0; i < kRun; ++i) {
      const float value = format::LoadAs(dtype, x, format::Min(run * kRun + i, count - 1));
      halves.at[i] = format::Narrow<format::F16>(
          saturate && format::IsFinite(value) ? format::Clamp(value, -65504.0F, 65504.0F) : value);
    }
    format::StoreAligned(out + run * kRun, halves);
  }
};

// The operands of the integer product, and the function that turns one sum into one output.
struct Int8Layer {
  Dense dense;
  const int8_t* x_codes;
  const int8_t* w_codes;
  const float* x_stats;
  const float* w_stats;

  // With the activations as they came, which is right if they came quantized.
  explicit Int8Layer(const MatmulTask& task)
      : dense(task.dense),
        x_codes(static_cast<const int8_t*>(dense.x)),
        w_codes(task.weights.storage.part<int8_t>(0)),
        x_stats(dense.x_stats),
        w_stats(task.weights.storage.part<float>(1)) {}

  QUANTD_HD void operator()(int64_t row, int64_t col, int64_t sum) const {
    if (dense.y_dtype == DType::kI32) {
      static_cast<int32_t*>(dense.y)[row * dense.n + col] = static_cast<int32_t>(sum);
    } else {
      dense(row, col, format::ScaleProduct(static_cast<float>(sum), x_stats[row], w_stats[col]));
    }
  }

  // An output then gains the sum of these times x, over the outlier columns in order.
  QUANTD_HD float OutlierWeight(int64_t col, int64_t outlier) const {
    return Weight(w_codes[col * dense.k + outlier], w_stats[col]);
  }
  QUANTD_HD float Weight(int8_t code, float stat) const {
    return format::RoundAs(dense.x_dtype,
                           format::Int8Decoder::Value(static_cast<uint8_t>(code), {stat}));
  }
};

inline float ThresholdOf(const MatmulTask& task) {
  return std::get<Int8>(task.weights.scheme).threshold;
}

// The activations that the layer quantizes.
template <class Passes>
const format::F16* HalvesOf(const MatmulTask& task, Passes& passes) {
  const Dense& dense = task.dense;
  if (dense.x_dtype == DType::kF16) return static_cast<const format::F16*>(dense.x);
  auto* narrowed = passes.template Scratch<format::F16>(dense.m * dense.k);
  const bool saturate = ThresholdOf(task) > 0 && ThresholdOf(task) <= 65504.0F;
  passes.ForEach(format::CeilDiv(dense.m * dense.k, NarrowActivations::kRun),
                 NarrowActivations{dense.x, dense.x_dtype, dense.m * dense.k, saturate, narrowed});
  return narrowed;
}

}  // namespace quantd::ops
