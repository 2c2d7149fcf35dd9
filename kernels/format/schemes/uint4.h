// Values from 0 to 15, two to a byte, with no scale.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

// Both ForEach bodies move 16 values at a step; the last step may have fewer.
struct PackUint4 {
  const uint8_t* values;
  uint8_t* packed;
  int64_t count;
  bool high_first;
  Fault* fault;

  // Gathers the low nibbles of 4 bytes into 16 bits.
  QUANTD_HD static uint32_t Squeeze(uint32_t word) {
    word = (word | word >> 4) & 0x00ff00ffU;
    return (word | word >> 8) & 0xffffU;
  }

  QUANTD_HD void operator()(int64_t step) const {
    const int64_t first = step * 16;
    if (first + 16 <= count) {
      const auto in = LoadAligned<Vector<uint32_t, 4>>(values + first);
      if (((in.at[0] | in.at[1] | in.at[2] | in.at[3]) & 0xf0f0f0f0U) == 0) {
        const uint64_t out = Squeeze(in.at[0]) | Squeeze(in.at[1]) << 16 |
                             uint64_t{Squeeze(in.at[2]) | Squeeze(in.at[3]) << 16} << 32;
        StoreAligned(packed + first / 2, high_first ? SwapNibbles(out) : out);
        return;
      }
    }
    for (int64_t i = first; i < Min(first + 16, count); i += 2) {
      if ((values[i] | values[i + 1]) > 15) {
        fault->Report(Fault::Kind::kNotUint4, values[i] > 15 ? i : i + 1);
        return;
      }
      const auto byte = static_cast<uint8_t>(values[i] | values[i + 1] << 4);
      packed[i / 2] = high_first ? SwapNibbles(byte) : byte;
    }
  }
};

struct UnpackUint4 {
  const uint8_t* packed;
  uint8_t* values;
  int64_t count;
  bool high_first;

  // Gives each of the 4 nibbles in the low 16 bits a byte of its own.
  QUANTD_HD static uint32_t Spread(uint64_t nibbles) {
    auto word = static_cast<uint32_t>(nibbles & 0xffff);
    word = (word | word << 8) & 0x00ff00ffU;
    return (word | word << 4) & 0x0f0f0f0fU;
  }

  QUANTD_HD void operator()(int64_t step) const {
    const int64_t first = step * 16;
    if (first + 16 <= count) {
      auto in = LoadAligned<uint64_t>(packed + first / 2);
      if (high_first) in = SwapNibbles(in);
      StoreAligned(values + first, Vector<uint32_t, 4>{{Spread(in), Spread(in >> 16),
                                                        Spread(in >> 32), Spread(in >> 48)}});
      return;
    }
    const CodeStream codes{packed, 0, 4, high_first};
    for (int64_t i = first; i < count; ++i) values[i] = static_cast<uint8_t>(codes.At(0, i));
  }
};

// The tensor is u8 [..., 2n]. Parts: `codes` u8 [..., n].
template <>
struct Format<Uint4> : Uint4 {
  static Layout LayoutOf(const TensorInfo& tensor) {
    Require(tensor.dtype == DType::kU8, "uint4: dtype is ", Name(tensor.dtype), "; it must be u8");
    RequireRank(kName, tensor, 1, kMaxRank);
    RequireColsMultiple(kName, tensor, 2, "the number of codes in a byte");
    return {.parts = {{"codes", {DType::kU8, WithCols(tensor.shape, Cols(tensor.shape) / 2)}, 1}},
            .flat = true,
            .unit = 2};
  }

  void Quantize(const uint8_t* values, const Storage& out, auto& passes) const {
    passes.ForEach(CeilDiv(out.elements(), 16),
                   PackUint4{values, out.part<uint8_t>(0), out.elements(),
                             order == Order::kHighFirst, passes.fault()});
  }

  void Dequantize(const Storage& in, uint8_t* values, auto& passes) const {
    passes.ForEach(
        CeilDiv(in.elements(), 16),
        UnpackUint4{in.part<uint8_t>(0), values, in.elements(), order == Order::kHighFirst});
  }
};

}  // namespace quantd::format
