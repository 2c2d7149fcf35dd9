// One step of a matmul over packed weights, from shared memory.
//
// The kernels compute the transposed tile, W x^T: the weights are the tensor cores' A operand,
// which can come from registers, and the few rows of x are the narrow B operand. Each of eight
// warps owns a slab of 16 outputs.
#pragma once

#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/unpackers.cuh"

namespace quantd::cuda {

inline constexpr int kSlabs = PackedLayout::kRows / 16;
inline constexpr int kSlabThreads = kSlabs * kWarp;

// A step's rows of x, as TMA's 128-byte swizzle lays them out: two panels of [tokens][128 bytes],
// with the 16-byte vectors of row r permuted by xor with r % 8.
template <int kTokens>
struct XTile {
  static constexpr int kPanelBytes = kTokens * 128;
  static constexpr int kBytes = 2 * kPanelBytes;

  __device__ __forceinline__ static int Offset(int row, int vector) {
    return vector / 8 * kPanelBytes + row * 128 + (vector % 8 ^ row % 8) * 16;
  }
};

// Copies a codebook to shared memory, kCopies times over so that lanes meet in no bank. The first
// `threads` threads call it, and must pass a barrier before they use the result.
template <class Unpacker, int kCopies>
__device__ __forceinline__ SharedTable ShareTable(const void* tables, int threads) {
  if constexpr (Unpacker::kUsesTable) {
    constexpr int kWords = kCopies << Unpacker::kBits;
    __shared__ float table[kWords];
    const float* values = static_cast<const format::Codebook*>(tables)->values;
#pragma unroll 8
    for (int i = threadIdx.x; i < kWords; i += threads) table[i] = __ldg(values + i / kCopies);
    static_assert(kCopies == 1 || kCopies == kWarp);
    return {reinterpret_cast<const uint8_t*>(table + threadIdx.x % kCopies), kCopies == 1 ? 2 : 7};
  } else {
    return {};
  }
}

// Unpacks a lane's share of a chunk, or of a piece of a chunk with kCount slabs. It goes in
// quarters: two fragments, or 32 values of K.
template <class Unpacker, int kCount = kSlabs>
class LaneWeights {
 public:
  // `first` is the shared address of the first stage's chunk.
  __device__ __forceinline__ LaneWeights(uint32_t first, int slab, int sets_log2, SharedTable table)
      : codes_(Keep(first + slab * kSlabBytes + threadIdx.x % kWarp * 16)), table_(table) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int set = quarter << sets_log2 >> 2;
      params_[quarter] =
          Keep(first + kCount * (kSlabBytes + set * 64) + slab * 64 + threadIdx.x % kWarp / 4 * 8);
    }
  }

  // Call with quarters 0 to 3, in order, from an unrolled loop. The chunk lies `offset` bytes after
  // the first, and the slab `further` after the constructor's.
  __device__ __forceinline__ void Unpack(uint32_t offset, int quarter, uint32_t (&fragments)[2][4],
                                         int further = 0) {
    constexpr int kPairs = 16 / Unpacker::kBits;
    uint32_t (&words)[4] = words_[further];
    if (quarter * 8 % (4 * kPairs) == 0) {
      LoadShared(words,
                 codes_ + offset + further * kSlabBytes + quarter * 8 / (4 * kPairs) * kWarp * 16);
    }
    uint32_t params[2];
    LoadShared(params, params_[quarter] + offset + further * 64);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = quarter * 8 + i;
      fragments[i / 4][i % 4] =
          Unpacker::Unpack(words[pair / kPairs % 4], pair % kPairs, params[i % 2], table_);
    }
  }

 private:
  static constexpr int kSlabBytes = 16 * PackedLayout::kDepth * Unpacker::kBits / 8;

  uint32_t codes_;
  uint32_t params_[4];
  SharedTable table_;
  uint32_t words_[kNarrowSlabs][4];
};

// Sum i of a thread belongs to this output of its slab, and to this token.
__device__ __forceinline__ int OutputOfSum(int i) {
  return PackedLayout::RowInSlab(threadIdx.x % kWarp / 4, i / 2 % 2);
}
__device__ __forceinline__ int TokenOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// A lane's addresses for ldmatrix in an XTile.
template <int kTokens>
class LaneTokens {
 public:
  // `first` is the shared address of the first stage's tile.
  __device__ __forceinline__ explicit LaneTokens(uint32_t first) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_[i] = Keep(first + XTile<kTokens>::Offset(lane % 8, 4 * i + lane / 8));
  }

  // A quarter's two B fragments for a group of 8 tokens, from the tile `offset` bytes on.
  __device__ __forceinline__ void Load(uint32_t offset, int quarter, int group,
                                       uint32_t (&b)[4]) const {
    LoadMatrices(b, rows_[quarter % 2] + offset + quarter / 2 * XTile<kTokens>::kPanelBytes +
                        group * 8 * 128);
  }

 private:
  uint32_t rows_[2];
};

// The step with mma.sync.
template <int kTokens, class Unpacker>
__device__ __forceinline__ void MultiplyStep(LaneWeights<Unpacker>& weights, uint32_t w_offset,
                                             const LaneTokens<kTokens>& tokens, uint32_t x_offset,
                                             float (&sums)[kTokens / 2]) {
  using T = typename Unpacker::Value;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
    weights.Unpack(w_offset, quarter, a);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      uint32_t b[4];
      tokens.Load(x_offset, quarter, group, b);
      Mma<T>(sums + 4 * group, a[0], b[0], b[1]);
      Mma<T>(sums + 4 * group, a[1], b[2], b[3]);
    }
  }
}

}  // namespace quantd::cuda
