// int4 checkpoints with a zero point for each group: compressed-tensors, GPTQ and AWQ.
#pragma once

#include <limits>

#include "kernels/format/codec.h"
#include "kernels/format/schemes/fp8.h"

namespace quantd::format {

// compressed-tensors' min-max recipe. The library computes in T, so every step rounds to T.
template <class T>
struct Int4Encoder : EncoderDefaults {
  static constexpr int kBits = 4;
  static constexpr int kPadBits = 32;
  static constexpr bool kShortSpans = true;

  struct Params {
    float scale;
    // From -8 to 7.
    float zero;
    Divider divide;
  };

  T* scales;
  // Null for symmetric tensors. Otherwise cleared beforehand, since 8 rows share a word.
  uint32_t* zeros;
  int64_t groups;

  QUANTD_HD Params Choose(Range range, bool /*short_span*/) const {
    if (zeros == nullptr) {
      const float scale = NonzeroScale<T>(range.amax() / 7.5F);
      return {scale, 0, Divider(scale)};
    }
    const float lo = Min(range.lo, 0.0F);
    const float step = RoundTo<T>(RoundTo<T>(Max(range.hi, 0.0F) - lo) / 15.0F);
    // An all-zero group divides 0 by 0, and the library stores that NaN as 0.
    const float ideal = RoundTo<T>(-8.0F - RoundTo<T>(lo / step));
    const float zero = IsNan(ideal) ? 0.0F : Nearest(Clamp(ideal, -8.0F, 7.0F));
    const float scale = NonzeroScale<T>(step);
    return {scale, zero, Divider(scale)};
  }

  QUANTD_HD bool Store(int64_t span, const Params& params) const {
    scales[span] = Narrow<T>(params.scale);
    if (zeros != nullptr) {
      const int64_t row = span / groups;
      const auto nibble = static_cast<uint32_t>(NearestInt(params.zero) + 8);
      AtomicOr(zeros + row / 8 * groups + (span - row * groups), nibble << (row % 8 * 4));
    }
    return IsFinite(params.scale);
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const {
    const float shifted = RoundTo<T>(RoundTo<T>(params.divide(x)) + params.zero);
    return NearestInt(Clamp(shifted, -8.0F, 7.0F)) + 8;
  }
};

enum class Int4Packing : uint8_t { kCompressedTensors, kGptq, kAwq };

// Codes by output (row) and input (col), in any of the three packings.
struct Int4Codes {
  static constexpr int bits = 4;

  const uint32_t* words;
  Int4Packing packing;
  // Words in one row of the stored array.
  int64_t pitch;

  // AWQ keeps output 8i + c in nibble (0 4 1 5 2 6 3 7)[c].
  QUANTD_HD static int AwqShift(int64_t row) {
    return static_cast<int>((row & 1) * 16 + (row & 6) * 2);
  }

  QUANTD_HD uint32_t At(int64_t row, int64_t col) const {
    if (packing == Int4Packing::kAwq) return words[col * pitch + row / 8] >> AwqShift(row) & 15;
    return Word(row, col) >> (col % 8 * 4) & 15;
  }

  // `col` is a multiple of 8.
  QUANTD_HD uint64_t Octet(int64_t row, int64_t col) const {
    if (packing != Int4Packing::kAwq) return Word(row, col);
    uint32_t octet = 0;
    for (int i = 0; i < 8; ++i) octet |= At(row, col + i) << (4 * i);
    return octet;
  }

  QUANTD_HD uint32_t Word(int64_t row, int64_t col) const {
    return words[packing == Int4Packing::kGptq ? (col >> 3) * pitch + row
                                               : row * pitch + (col >> 3)];
  }
};

template <class T>
struct Int4Decoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaleAndZero;

  struct Params {
    float scale;
    float zero;
  };

  Int4Codes codes;
  const T* scales;
  // Null if every zero point is 8.
  const uint32_t* zeros;
  // Null if groups are consecutive.
  const int32_t* g_idx;
  int64_t rows;
  uint32_t group;
  uint32_t groups;
  // GPTQ v1 stores each zero point less one, modulo 16.
  uint32_t zero_offset;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    const int64_t g = g_idx != nullptr ? g_idx[col] : static_cast<uint32_t>(col) / group;
    const int shift = static_cast<int>(row & 7) * 4;
    if (codes.packing == Int4Packing::kCompressedTensors) {
      const uint32_t zero = zeros == nullptr ? 8 : zeros[(row >> 3) * groups + g] >> shift;
      return {Widen(scales[row * groups + g]), CodeValue(zero & 15)};
    }
    const uint32_t word = zeros[g * (rows >> 3) + (row >> 3)];
    const uint32_t zero =
        word >> (codes.packing == Int4Packing::kAwq ? Int4Codes::AwqShift(row) : shift);
    return {Widen(scales[g * rows + row]), CodeValue((zero + zero_offset) & 15)};
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t col) const {
    return g_idx != nullptr ? 1 : group - static_cast<uint32_t>(col) % group;
  }
  bool Regular(int64_t multiple, int64_t /*cols*/) const {
    return g_idx == nullptr && (groups == 1 || group % multiple == 0);
  }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    return (CodeValue(code) - params.zero) * params.scale;
  }
};

// The groups along K. A `group` of -1 is the whole row, and the last group may be short.
struct Int4Groups {
  uint32_t size;
  uint32_t count;

  Int4Groups(int group, int64_t cols)
      : size(static_cast<uint32_t>(group == -1 ? Max<int64_t>(cols, 1) : group)),
        count(static_cast<uint32_t>(CeilDiv(cols, size))) {}

  static void Check(std::string_view scheme, int group) {
    Require(group == -1 || (group > 0 && group % 8 == 0), scheme, ": group=", group,
            " must be a positive multiple of 8, or -1 for whole rows");
  }

  static Int4Groups Of(std::string_view scheme, int group, const TensorInfo& tensor) {
    RequireFloat(scheme, tensor);
    RequireRank(scheme, tensor, 2, 2);
    RequireFilledRows(scheme, tensor);
    Require(tensor.shape[1] <= std::numeric_limits<int32_t>::max(), scheme, ": shape ",
            ToString(tensor.shape), " has more columns than an int32 can index");
    return {group, tensor.shape[1]};
  }

  // `bytes` is a run of the part `g_idx`, from byte `offset` on.
  void CheckIndices(int64_t offset, std::span<const uint8_t> bytes) const {
    for (size_t at = 0; at < bytes.size(); at += 4) {
      const int64_t index = LoadAligned<int32_t>(bytes.data() + at);
      Require(index >= 0 && index < count, "g_idx[", (offset + at) / 4, "] is ", index,
              "; it must be from 0 to ", count - 1);
    }
  }

  // For GPTQ and AWQ, which pack 8 outputs to a word.
  static void RequireWholeWords(std::string_view scheme, const TensorInfo& tensor) {
    Require(tensor.shape[0] % 8 == 0, scheme, ": the first dimension of shape ",
            ToString(tensor.shape), " must be a multiple of 8");
  }
};

// compressed-tensors' `pack-quantized`, for a tensor [N, K]. Parts: `codes` i32 [N, ceil(K/8)],
// `scales` T [N, groups], `zeros` i32 [ceil(N/8), groups] unless symmetric, and `g_idx` i32 [K] if
// asked for.
template <>
struct Format<Int4> : Int4 {
  static constexpr std::string_view kCheckedPart = "g_idx";
  void ValidateContent(const TensorInfo& tensor, int64_t offset,
                       std::span<const uint8_t> bytes) const {
    Int4Groups(group, Cols(tensor.shape)).CheckIndices(offset, bytes);
  }

  void Validate() const { Int4Groups::Check(kName, group); }

  Layout LayoutOf(const TensorInfo& tensor) const {
    const int64_t groups = Int4Groups::Of(kName, group, tensor).count;
    const int64_t rows = tensor.shape[0];
    const int64_t words = CeilDiv(tensor.shape[1], 8);
    Layout result{
        .parts = {{"codes", {DType::kI32, {rows, words}}, 8 * words * 4},
                  {"scales", {tensor.dtype, {rows, groups}}, 8 * groups * SizeOf(tensor.dtype)}},
        .unit = 8};
    if (!symmetric) {
      result.parts.push_back({"zeros", {DType::kI32, {CeilDiv(rows, 8), groups}}, groups * 4});
    }
    if (g_idx) result.parts.push_back({"g_idx", {DType::kI32, {tensor.shape[1]}}});
    return result;
  }

  void ValidateWritable(const TensorInfo& tensor) const {
    Require(!g_idx, "int4: g_idx=true can be read but not written");
    if (group != -1) RequireColsMultiple(kName, tensor, group, "the group size");
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const Int4Groups groups(group, out.cols);
    uint32_t* zeros = symmetric ? nullptr : out.part<uint32_t>(2);
    if (!symmetric) {
      passes.ForEach(CeilDiv(out.rows, 8) * groups.count, Clear<uint32_t>{zeros});
    }
    passes.Spans(
        Int4Encoder<T>{{}, out.part<T>(1), zeros, groups.count}, values,
        SpanGrid{out.elements(), groups.size, out.part<uint8_t>(0), CeilDiv(groups.size, 8) * 4});
  }

  template <class T>
  Int4Decoder<T> Decoder(const Storage& in) const {
    const Int4Groups groups(group, in.cols);
    return {{in.part<uint32_t>(0), Int4Packing::kCompressedTensors, CeilDiv(in.cols, 8)},
            in.part<T>(1),
            symmetric ? nullptr : in.part<uint32_t>(2),
            g_idx ? in.part<int32_t>(symmetric ? 2 : 3) : nullptr,
            in.rows,
            groups.size,
            groups.count,
            0};
  }
};

// Read only, for a tensor [N, K]. Parts: `codes` i32 [K/8, N], `scales` T [groups, N], `zeros` i32
// [groups, N/8], and `g_idx` i32 [K] if asked for.
template <>
struct Format<Gptq> : Gptq {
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
    Int4Groups::RequireWholeWords(kName, tensor);
    RequireColsMultiple(kName, tensor, 8, "the number of codes in a word");
    const int64_t rows = tensor.shape[0];
    Layout result{.parts = {{"codes", {DType::kI32, {tensor.shape[1] / 8, rows}}},
                            {"scales", {tensor.dtype, {groups, rows}}},
                            {"zeros", {DType::kI32, {groups, rows / 8}}}},
                  .whole_dequantize = true};
    if (g_idx) result.parts.push_back({"g_idx", {DType::kI32, {tensor.shape[1]}}});
    return result;
  }

  template <class T>
  Int4Decoder<T> Decoder(const Storage& in) const {
    const Int4Groups groups(group, in.cols);
    return {{in.part<uint32_t>(0), Int4Packing::kGptq, in.rows},
            in.part<T>(1),
            in.part<uint32_t>(2),
            g_idx ? in.part<int32_t>(3) : nullptr,
            in.rows,
            groups.size,
            groups.count,
            version == 1 ? 1U : 0U};
  }
};

// AWQ's `gemm` packing; read only, for a tensor [N, K]. Parts: `codes` i32 [K, N/8], `scales` T
// [groups, N] and `zeros` i32 [groups, N/8].
template <>
struct Format<Awq> : Awq {
  void Validate() const { Int4Groups::Check(kName, group); }

  Layout LayoutOf(const TensorInfo& tensor) const {
    const int64_t groups = Int4Groups::Of(kName, group, tensor).count;
    Int4Groups::RequireWholeWords(kName, tensor);
    const int64_t rows = tensor.shape[0];
    return {.parts = {{"codes", {DType::kI32, {tensor.shape[1], rows / 8}}},
                      {"scales", {tensor.dtype, {groups, rows}}},
                      {"zeros", {DType::kI32, {groups, rows / 8}}}},
            .whole_dequantize = true};
  }

  template <class T>
  Int4Decoder<T> Decoder(const Storage& in) const {
    const Int4Groups groups(group, in.cols);
    return {{in.part<uint32_t>(0), Int4Packing::kAwq, in.rows / 8},
            in.part<T>(1),
            in.part<uint32_t>(2),
            nullptr,
            in.rows,
            groups.size,
            groups.count,
            0};
  }
};

}  // namespace quantd::format
