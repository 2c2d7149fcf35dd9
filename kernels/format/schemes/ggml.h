// ggml's types. ggml_block.h has their bytes, and method/ggml_rule.h the searches for them.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

// One for all the types, so that they share their kernels. Those decode whole blocks.
struct GgmlDecoder {
  GgmlType type;
  const uint8_t* blocks;
  int64_t row_bytes;
};

// One part: `codes` u8 [..., K / values in a block * bytes in a block].
template <GgmlType kType>
struct Format<Ggml<kType>> : Ggml<kType> {
  static constexpr bool kCpuOnly = true;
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
    return {kType, in.part<uint8_t>(0), RowBytes(in.cols)};
  }
};

}  // namespace quantd::format
