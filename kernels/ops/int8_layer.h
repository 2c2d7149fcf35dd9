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
  const void* x;
  DType dtype;
  bool saturate;
  format::F16* out;

  QUANTD_HD void operator()(int64_t i) const {
    const float value = format::LoadAs(dtype, x, i);
    out[i] = format::Narrow<format::F16>(
        saturate && format::IsFinite(value) ? format::Clamp(value, -65504.0F, 65504.0F) : value);
  }
};

// The operands of the integer product, and the function that turns one sum into one output.
struct Int8Layer {
  Dense dense;
  const int8_t* x_codes;
  const int8_t* w_codes;
  const float* x_stats;
  const float* w_stats;
  // Null without a threshold; otherwise up to K columns, ended by a negative one.
  const int64_t* outliers;

  QUANTD_HD void operator()(int64_t row, int64_t col, int64_t sum) const {
    const int64_t at = row * dense.n + col;
    if (dense.y_dtype == DType::kI32) {
      static_cast<int32_t*>(dense.y)[at] = static_cast<int32_t>(sum);
      return;
    }
    float y = dense.Biased(
        col, format::ScaleProduct(static_cast<float>(sum), x_stats[row], w_stats[col]));
    if (outliers != nullptr && outliers[0] >= 0) {
      y = format::RoundAs(dense.y_dtype, y) + OutlierSum(row, col);
    }
    format::StoreAs(dense.y_dtype, dense.y, at, y);
  }

  QUANTD_HD float OutlierSum(int64_t row, int64_t col) const {
    float sum = 0;
    for (int64_t i = 0; i < dense.k && outliers[i] >= 0; ++i) {
      const auto code = static_cast<uint8_t>(w_codes[col * dense.k + outliers[i]]);
      const float weight =
          format::RoundAs(dense.x_dtype, format::Int8Decoder::Value(code, {w_stats[col]}));
      sum = fmaf(format::LoadAs(dense.x_dtype, dense.x, row * dense.k + outliers[i]), weight, sum);
    }
    return sum;
  }
};

// Quantizes the activations, unless they came quantized.
template <class Passes>
Int8Layer PrepareInt8Layer(const MatmulTask& task, Passes& passes) {
  const Dense& dense = task.dense;
  const format::Storage& weights = task.weights.storage;
  Int8Layer layer{dense,
                  static_cast<const int8_t*>(dense.x),
                  weights.part<int8_t>(0),
                  dense.x_stats,
                  weights.part<float>(1),
                  nullptr};
  if (dense.x_dtype == DType::kI8) return layer;

  const format::Format<Int8> scheme{std::get<Int8>(task.weights.scheme)};
  const bool has_outliers = scheme.threshold > 0;
  const auto* halves = static_cast<const format::F16*>(dense.x);
  if (dense.x_dtype != DType::kF16) {
    auto* narrowed = passes.template Scratch<format::F16>(dense.m * dense.k);
    const bool saturate = has_outliers && scheme.threshold <= 65504.0F;
    passes.ForEach(dense.m * dense.k,
                   NarrowActivations{dense.x, dense.x_dtype, saturate, narrowed});
    halves = narrowed;
  }
  auto* codes = passes.template Scratch<int8_t>(dense.m * dense.k);
  auto* stats = passes.template Scratch<float>(dense.m);
  auto* outliers = has_outliers ? passes.template Scratch<int64_t>(dense.k) : nullptr;
  scheme.Quantize(halves, format::Storage{dense.m, dense.k, {codes, stats, outliers}}, passes);
  layer.x_codes = codes;
  layer.x_stats = stats;
  layer.outliers = outliers;
  return layer;
}

}  // namespace quantd::ops
