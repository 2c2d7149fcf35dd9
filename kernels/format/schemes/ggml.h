// ggml's types. ggml_block.h has their bytes, and method/ggml_rule.h the searches for them.
#pragma once

#include "kernels/format/codec.h"
#include "kernels/format/ggml_block.h"

namespace quantd::format {

struct GgmlCodes {
  // Of a code in an octet.
  static constexpr int bits = 8;  // NOLINT(readability-identifier-naming): as in a CodeStream

  const uint8_t* blocks;
  int64_t row_bytes;
  GgmlLayout layout;

  QUANTD_HD const uint8_t* BlockAt(int64_t row, int64_t col) const {
    return blocks + row * row_bytes + (col >> (layout.nested() ? 8 : 5)) * layout.bytes;
  }
  QUANTD_HD int PlaceOf(int64_t col) const { return static_cast<int>(col) & (layout.values - 1); }

  QUANTD_HD uint32_t At(int64_t row, int64_t col) const {
    const uint8_t* block = BlockAt(row, col);
    return layout.codes.At(block, PlaceOf(col)) | layout.high_codes.At(block, PlaceOf(col));
  }

#ifdef __CUDACC__
  __device__ __forceinline__ uint64_t Octet(int64_t row, int64_t col) const {
    const uint8_t* block = BlockAt(row, col);
    return Eight(layout.codes, block, PlaceOf(col)) | Eight(layout.high_codes, block, PlaceOf(col));
  }

  __device__ __forceinline__ static uint64_t Eight(const BitPlanes& field, const uint8_t* block,
                                                   int first) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    if (field.bits == 0) return 0;
    const uint8_t* bytes = block + field.ByteOf(first);
    if (field.bits == 1 && field.plane == 1) {
      const auto spread = [](uint32_t four) { return uint64_t{four * 0x204081U & 0x01010101U}; };
      return (spread(*bytes & 15) | spread(*bytes >> 4) << 32) << field.shift;
    }
    const uint64_t stored = CodeStream{bytes}.Octet(0, 0) ^ field.flip() * kOnes;
    return (stored >> field.BitOf(first) & field.mask() * kOnes) << field.shift;
  }
#endif
};

// One for all the types, so that they share their kernels. The CPU's decode whole blocks.
struct GgmlDecoder {
  static constexpr Unpacking kUnpacking = Unpacking::kGgml;

  struct Params {
    float scale;
    float offset;
  };
  // A span's scale is d * s, and its offset dmin * t.
  struct Scales {
    float d = 0;
    float dmin = 0;
    int s = 0;
    int t = 0;
  };

  GgmlType type;
  GgmlCodes codes;
  int64_t width;

  QUANTD_HD Scales ScalesAt(int64_t row, int64_t col) const {
    const GgmlLayout& layout = codes.layout;
    const uint8_t* block = codes.BlockAt(row, col);
    if (layout.levels == GgmlLayout::Levels::kFp4) return {HalfPower(*block), 0, 1, 0};
    const float d = Widen(LoadAligned<F16>(block + layout.d));
    const float dmin = layout.has_offsets() ? Widen(LoadAligned<F16>(block + layout.dmin)) : 0;
    if (!layout.nested()) return {d, layout.has_offsets() ? -dmin : 0, 1, 1};
    const int span = codes.PlaceOf(col) >> (layout.span == 16 ? 4 : 5);
    const auto s =
        static_cast<int>(layout.scales.At(block, span) | layout.high_scales.At(block, span));
    const int second = span + (layout.span == 16 ? 16 : 8);
    return {d, dmin, s - layout.scale_zero,
            layout.has_offsets() ? static_cast<int>(layout.scales.At(block, second)) : 0};
  }
  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    const Scales at = ScalesAt(row, col);
    return {at.d * static_cast<float>(at.s), at.dmin * static_cast<float>(at.t)};
  }
  // Of the power of two by which MXFP4 multiplies an E2M1 code.
  QUANTD_HD int ExponentAt(int64_t row, int64_t col) const {
    return *codes.BlockAt(row, col) - 127;
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t col) const {
    return codes.layout.span - (col & (codes.layout.span - 1));
  }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    const GgmlLayout& layout = codes.layout;
    const float level = layout.levels == GgmlLayout::Levels::kEven
                            ? CodeValue(code) - static_cast<float>(layout.zero)
                            : TableLevel(layout.levels, code);
    return params.scale * level - params.offset;
  }
};

// One part: `codes` u8 [..., K / values in a block * bytes in a block].
template <GgmlType kType>
struct Format<Ggml<kType>> : Ggml<kType> {
  static constexpr GgmlTypeInfo kInfo = InfoOf(kType);

  static int64_t RowBytes(int64_t cols) { return cols / kInfo.values * kInfo.bytes; }

  static Layout LayoutOf(const TensorInfo& tensor) {
    RequireFloat(kInfo.name, tensor);
    RequireRank(kInfo.name, tensor, 1, kMaxRank);
    RequireColsMultiple(kInfo.name, tensor, kInfo.values, "the values in a block");
    const int64_t row_bytes = RowBytes(Cols(tensor.shape));
    return {.parts = {{"codes", {DType::kU8, WithCols(tensor.shape, row_bytes)}, row_bytes}}};
  }

  template <class T>
  static GgmlDecoder Decoder(const Storage& in) {
    return {kType, {in.part<uint8_t>(0), RowBytes(in.cols), format::LayoutOf(kType)}, in.cols};
  }

  // For a GPU's matmul.
  static std::array<float, 16> Tables()
    requires(format::LayoutOf(kType).levels == GgmlLayout::Levels::kIq4)
  {
    std::array<float, 16> values{};
    for (uint32_t code = 0; code < 16; ++code)
      values.at(code) = TableLevel(GgmlLayout::Levels::kIq4, code);
    return values;
  }
};

}  // namespace quantd::format
