// GPTQ's packing at 8 bits.
#pragma once

#include "kernels/format/codec.h"
#include "kernels/format/schemes/int4.h"

namespace quantd::format {

// A ForEach body for one word of codes: four inputs of one output.
template <class T>
struct DecodeGptq8 {
  const uint32_t* codes;
  const T* scales;
  const uint8_t* zeros;
  // Null if groups are consecutive.
  const int32_t* g_idx;
  int64_t rows;
  int64_t words;
  uint32_t group;
  // Version 1 stores each zero point less one, modulo 256.
  uint32_t zero_offset;
  T* out;

  QUANTD_HD void operator()(int64_t step) const {
    const int64_t row = step / words;
    const int64_t word = step - row * words;
    const uint32_t packed = codes[word * rows + row];
    Vector<T, 4> values;
    for (int i = 0; i < 4; ++i) {
      const auto col = static_cast<uint32_t>(word * 4 + i);
      const int64_t at = (g_idx != nullptr ? g_idx[col] : col / group) * rows + row;
      const float zero = CodeValue((zeros[at] + zero_offset) & 255);
      values.at[i] = Narrow<T>((CodeValue(packed >> (8 * i) & 255) - zero) * Widen(scales[at]));
    }
    StoreAligned(out + step * 4, values);
  }
};

// For a tensor [N, K]. Parts: `codes` i32 [K/4, N], `scales` T [groups, N], `zeros` i32 [groups,
// N/4], and `g_idx` i32 [K] if asked for.
template <>
struct Format<Gptq8> : Gptq8 {
  static constexpr std::string_view kCheckedPart = "g_idx";
  void ValidateContent(const TensorInfo& tensor, int64_t offset,
                       std::span<const uint8_t> bytes) const {
    Int4Groups(group, Cols(tensor.shape)).CheckIndices(offset, bytes);
  }

  void Validate() const {
    Int4Groups::Check(kName, group);
    RequireOneOf(kName, "version", version, {1, 2});
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    const int64_t groups = Int4Groups::Of(kName, group, tensor).count;
    const int64_t rows = tensor.shape[0];
    const int64_t cols = tensor.shape[1];
    Require(rows % 4 == 0 && cols % 4 == 0, kName, ": both dimensions of shape ",
            ToString(tensor.shape), " must be multiples of 4, the number of codes in a word");
    Layout result{.parts = {{"codes", {DType::kI32, {cols / 4, rows}}},
                            {"scales", {tensor.dtype, {groups, rows}}},
                            {"zeros", {DType::kI32, {groups, rows / 4}}}},
                  .whole_dequantize = true};
    if (g_idx) result.parts.push_back({"g_idx", {DType::kI32, {cols}}});
    return result;
  }

  template <class T, class Passes>
  void Dequantize(const Storage& in, T* values, Passes& passes) const {
    passes.ForEach(in.elements() / 4,
                   DecodeGptq8<T>{in.part<uint32_t>(0), in.part<T>(1), in.part<uint8_t>(2),
                                  g_idx ? in.part<int32_t>(3) : nullptr, in.rows, in.cols / 4,
                                  Int4Groups(group, in.cols).size, version == 1 ? 1U : 0U, values});
  }
};

}  // namespace quantd::format
