// The unpackers that look each value up.
#pragma once

#include "kernels/cuda/matmul/unpacker.cuh"

namespace quantd::cuda {

// Two bits name only four values, which fit in two registers. `Arithmetic` decodes those once for
// each set, and one permutation of their bytes then gives a pair.
template <class Arithmetic, int kMostSets = Arithmetic::kSets>
struct TwoBitUnpacker : UnpackerOf<typename Arithmetic::Value, 2, kMostSets> {
  using Set = uint2;

  __device__ static constexpr int BitOf(int i, int half) {
    return i / 2 * 2 + i % 2 * 16 + half * 8;
  }
  __device__ static uint32_t Pack(const auto& params) { return Arithmetic::Pack(params); }
  __device__ __forceinline__ static Set Prepare(uint32_t params, SharedTable /*table*/) {
    using Code = typename Arithmetic::Code;
    // The codes 0 and 1, whose products are exact, and 2 and 3. Each 16-bit instruction saved here
    // makes the narrowest wgmma tile measurably faster.
    return {
        Arithmetic::Decode(AsPair<Code>(kIsF16<Code> ? 0x3c000000U : 0x3f800000U), params, true),
        Arithmetic::Decode(AsPair<Code>(kIsF16<Code> ? 0x42004000U : 0x40404000U), params)};
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, Set values,
                                                    SharedTable /*table*/) {
    // Code c selects the bytes 2c and 2c + 1. A dot product works that out for two codes.
    const uint32_t codes = word >> (i / 2 * 2) & 0x03030303U;
    return Permute(values.x, values.y,
                   i % 2 == 0 ? __dp2a_lo(0x22000022U, codes, 0x1010U)
                              : __dp2a_hi(0x22000022U, codes, 0x1010U));
  }
};

// A codebook in shared memory.
template <class T, int kBits>
struct TableUnpacker : UnpackerOf<T, kBits> {
  static constexpr bool kUsesTable = true;

  __device__ static constexpr int BitOf(int i, int half) { return TableBitOf(kBits, i, half); }
  __device__ static uint32_t Pack(const auto& params) { return __float_as_uint(ScaleOf(params)); }
  __device__ __forceinline__ static float Level(uint32_t word, int i, int half, SharedTable table) {
    const int byte = 0x4440 + BitOf(i, half) / 8;
    if constexpr (kBits == 8) return table[__byte_perm(word, 0, byte)];
    // One shift and one mask turn four codes into offsets.
    const uint32_t offsets = (half == 0 ? word << 2 : word >> 2) & 0x3c3c3c3cU;
    return SharedTable{table.base, 0}[__byte_perm(offsets, 0, byte)];
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable table) {
    const float absmax = __uint_as_float(params);
    return NarrowPair<T>(Level(word, i, 0, table) * absmax, Level(word, i, 1, table) * absmax);
  }
};

// Reads TableUnpacker<T, 4>'s layout with more instructions but no shared memory, whose bandwidth
// the widest tile's wgmma needs. A set is the 16 values, as a plane of low bytes and one of high.
template <class T>
struct PlanesUnpacker : UnpackerOf<T, 4, 2> {
  static constexpr bool kUsesTable = true;

  struct Table {
    __device__ __forceinline__ explicit Table(SharedTable shared) {
#pragma unroll
      for (int code = 0; code < 16; ++code) values[code] = shared[code];
    }
    float values[16];
  };
  struct Set {
    uint32_t low[4];
    uint32_t high[4];
  };

  __device__ __forceinline__ static Set Prepare(uint32_t params, const Table& table) {
    const auto pair = [&, absmax = __uint_as_float(params)](int code) {
      return NarrowPair<T>(table.values[code] * absmax, table.values[code + 1] * absmax);
    };
    Set set;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      set.low[i] = Permute(pair(4 * i), pair(4 * i + 2), 0x6420);
      set.high[i] = Permute(pair(4 * i), pair(4 * i + 2), 0x7531);
    }
    return set;
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, const Set& set,
                                                    const Table& /*table*/) {
    // Four codes at once: three bits of each pick from both halves of a plane, and the fourth
    // picks the half.
    const uint32_t within = (word & 0x77777777U) >> (i % 2 * 16);
    const uint32_t between = MaskOr(word >> 1, 0x44444444U, 0x32103210U) >> (i % 2 * 16);
    const auto look_up = [&](const uint32_t (&plane)[4]) {
      return Permute(Permute(plane[0], plane[1], within), Permute(plane[2], plane[3], within),
                     between);
    };
    return Permute(look_up(set.low), look_up(set.high), i / 2 == 0 ? 0x5140 : 0x7362);
  }
};

}  // namespace quantd::cuda
