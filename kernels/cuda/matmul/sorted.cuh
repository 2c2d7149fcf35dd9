// Single values of weights whose layout is `ordered`, whatever the sizes of their groups.
#pragma once

#include "kernels/cuda/matmul/unpacker.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {

// In kLevels, a code of `int4` is this much more than the stored one less its zero point.
inline constexpr int kLevelOfZero = 16;

// Its columns are positions in the order.
template <class T>
struct SortedWeights {
  static constexpr bool kLevels = std::is_same_v<T, float>;
  static constexpr int kBits = kLevels ? 8 : 4;
  static constexpr int kPairs = 16 / kBits;
  static constexpr int kSetWords = kLevels ? 2 : 1;
  static constexpr int kRows = PackedLayout::kRows;
  static constexpr int kDepth = PackedLayout::kDepth;

  const uint8_t* packed;
  PackedLayout layout;

  __device__ __forceinline__ const uint32_t* Chunk(int64_t row, uint32_t position) const {
    return reinterpret_cast<const uint32_t*>(
        packed + (row / kRows * layout.steps + position / kDepth) * layout.chunk_bytes());
  }

  // Not yet rounded to T.
  __device__ __forceinline__ float At(int64_t row, uint32_t position) const {
    // The inverse of RowInSlab.
    const uint32_t within = static_cast<uint32_t>(row) % kRows;
    const uint32_t slab = within / 16;
    const uint32_t lanes = within % 16 / 4 * 2 + within % 2;
    const uint32_t second = within / 2 % 2;

    // The pair's place among its lane's 32 registers.
    const uint32_t at = position % kDepth / 8 * 2 + second;
    const uint32_t piece = slab * (kBits / 2) + at / kPairs / 4;
    const uint32_t lane = lanes * 4 + position % 8 / 2;
    const int bit = kLevels ? TableBitOf(kBits, at % kPairs, position % 2)
                            : PairBitOf(kBits, at % kPairs, position % 2);
    const uint32_t word = Chunk(row, position)[(piece * kWarp + lane) * 4 + at / kPairs % 4];
    const float code = format::CodeValue(word >> bit & ((1U << kBits) - 1));

    const uint32_t home = layout.homes(packed)[position];
    const uint32_t set = home % kDepth * (layout.words / kSetWords) / kDepth;
    const uint32_t params = Chunk(
        row,
        home)[layout.code_bytes() / 4 + set * kSetWords * kRows + slab * 16 + lanes * 2 + second];
    if constexpr (kLevels) {
      return (code - kLevelOfZero) * __uint_as_float(params);
    } else {
      return (code - format::CodeValue(params >> 16)) *
             format::Widen(T{static_cast<uint16_t>(params)});
    }
  }
};

template <class T>
__device__ __forceinline__ Octet<T> DecodeOctet(const SortedWeights<T>& weights, int64_t rows,
                                                int64_t cols, int64_t row, int64_t col) {
  if (row >= rows || col >= cols) return {};
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // The layout is padded to whole chunks.
    const float value = weights.At(row, static_cast<uint32_t>(col) / 8 * 8 + i);
    values[i] = col + i < cols ? value : 0;
  }
  return Octet<T>::Narrow(values);
}

}  // namespace quantd::cuda
