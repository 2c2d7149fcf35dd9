// The int32 product of two LLM.int8 matrices, which bitsandbytes decodes with `mm_dequant`.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

// The constant is that of the library's PyTorch backend, which is not quite 1 / 127^2.
QUANTD_HD float ScaleProduct(float product, float row_stats, float col_stats) {
  return (product * (row_stats * col_stats)) * 6.200124e-05F;
}

// A ForEach body for kRun values of one row. kRun divides the row's length.
template <class T, int kRun>
struct DecodeProduct {
  const int32_t* products;
  const float* row_stats;
  const float* col_stats;
  const void* bias;
  DType bias_dtype;
  int64_t cols;
  T* out;

  template <class U>
  QUANTD_HD void AddBias(int64_t col, Vector<float, kRun>& y) const {
    const auto run = LoadAligned<Vector<U, kRun>>(static_cast<const U*>(bias) + col);
    for (int i = 0; i < kRun; ++i) y.at[i] += Widen(run.at[i]);
  }

  QUANTD_HD void operator()(int64_t step) const {
    const int64_t first = step * kRun;
    const auto in = LoadAligned<Vector<int32_t, kRun>>(products + first);
    const int64_t row = first / cols;
    const int64_t col = first - row * cols;
    auto y = LoadAligned<Vector<float, kRun>>(col_stats + col);
    for (int i = 0; i < kRun; ++i) {
      y.at[i] = ScaleProduct(static_cast<float>(in.at[i]), row_stats[row], y.at[i]);
    }
    if (bias != nullptr) {
      if (bias_dtype == DType::kF16) AddBias<F16>(col, y);
      if (bias_dtype == DType::kBF16) AddBias<BF16>(col, y);
      if (bias_dtype == DType::kF32) AddBias<float>(col, y);
    }
    Vector<T, kRun> narrowed;
    for (int i = 0; i < kRun; ++i) narrowed.at[i] = Narrow<T>(y.at[i]);
    StoreAligned(out + first, narrowed);
  }
};

// Dequantize only. Parts: `codes` i32 [..., N], `row_stats` f32 [rows], `col_stats` f32 [N], and
// `bias` [N] if its type is given.
template <>
struct Format<Int8Product> : Int8Product {
  void Validate() const {
    const DType dtype = bias.value_or(DType::kF32);
    Require(IsFloat(dtype), "int8_product: bias=", Name(dtype), " must be f32, f16 or bf16");
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    RequireRank(kName, tensor, 2, kMaxRank);
    RequireFilledRows(kName, tensor);
    const int64_t cols = Cols(tensor.shape);
    Layout result{.parts = {{"codes", {DType::kI32, tensor.shape}, cols * 4},
                            {"row_stats", {DType::kF32, {Rows(tensor.shape)}}, 4},
                            {"col_stats", {DType::kF32, {cols}}}}};
    if (bias) result.parts.push_back({"bias", {*bias, {cols}}});
    return result;
  }

  template <class T, class Passes>
  void Dequantize(const Storage& in, T* values, Passes& passes) const {
    VisitWidth<1, 8>(in.cols % 8 == 0 ? 8 : 1, [&]<int kRun>() {
      passes.ForEach(in.elements() / kRun,
                     DecodeProduct<T, kRun>{in.part<int32_t>(0), in.part<float>(1),
                                            in.part<float>(2), bias ? in.parts[3] : nullptr,
                                            bias.value_or(DType::kF32), in.cols, values});
    });
  }
};

}  // namespace quantd::format
