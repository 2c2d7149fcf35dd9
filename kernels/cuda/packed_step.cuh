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

// Copies a codebook to shared memory, kCopies times over so that lanes meet in no bank. The block
// must pass a barrier before it uses the result.
template <class Unpacker, int kCopies>
__device__ __forceinline__ SharedTable ShareTable(const void* tables) {
  if constexpr (Unpacker::kUsesTable) {
    constexpr int kWords = kCopies << Unpacker::kBits;
    __shared__ float table[kWords];
    const float* values = static_cast<const format::Codebook*>(tables)->values;
    for (int i = threadIdx.x; i < kWords; i += blockDim.x) table[i] = values[i / kCopies];
    static_assert(kCopies == 1 || kCopies == kWarp);
    return {reinterpret_cast<const uint8_t*>(table + threadIdx.x % kCopies), kCopies == 1 ? 2 : 7};
  } else {
    return {};
  }
}

// A lane's share of one chunk. It is unpacked in quarters: two fragments, or 32 values of K.
template <class Unpacker>
class LaneWeights {
 public:
  __device__ __forceinline__ LaneWeights(const uint8_t* chunk, int sets_log2, SharedTable table)
      : codes_(reinterpret_cast<const uint4*>(chunk) + threadIdx.x / kWarp * (kBits / 2) * kWarp +
               threadIdx.x % kWarp),
        params_(reinterpret_cast<const uint2*>(chunk + kSlabThreads * kBits * 8) + threadIdx.x / 4),
        sets_log2_(sets_log2),
        table_(table) {}

  // Call with quarters 0 to 3, in order, from an unrolled loop.
  __device__ __forceinline__ void Unpack(int quarter, uint32_t (&fragments)[2][4]) {
    constexpr int kPairs = 16 / kBits;
    if (quarter * 8 % (4 * kPairs) == 0) piece_ = codes_[quarter * 8 / (4 * kPairs) * kWarp];
    const uint2 params = params_[(quarter << sets_log2_ >> 2) * (kSlabThreads / 4)];
    const uint32_t words[4] = {piece_.x, piece_.y, piece_.z, piece_.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = quarter * 8 + i;
      fragments[i / 4][i % 4] = Unpacker::Unpack(words[pair / kPairs % 4], pair % kPairs,
                                                 i % 2 == 0 ? params.x : params.y, table_);
    }
  }

 private:
  static constexpr int kBits = Unpacker::kBits;

  const uint4* codes_;
  const uint2* params_;
  int sets_log2_;
  SharedTable table_;
  uint4 piece_;
};

// Sum i of a thread belongs to this output of the tile, and to this token.
__device__ __forceinline__ int OutputOfSum(int i) {
  return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4 + i / 2 % 2 * 8;
}
__device__ __forceinline__ int TokenOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// The step with mma.sync.
template <int kTokens, class Unpacker>
__device__ __forceinline__ void MultiplyStep(LaneWeights<Unpacker> weights, const uint8_t* x_tile,
                                             float (&sums)[kTokens / 2]) {
  using T = typename Unpacker::Value;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
    weights.Unpack(quarter, a);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      uint32_t b[4];
      LoadMatrices(b, x_tile + group * 8 * 128 +
                          XTile<kTokens>::Offset(lane % 8, quarter * 4 + lane / 8));
      Mma<T>(sums + 4 * group, a[0], b[0], b[1]);
      Mma<T>(sums + 4 * group, a[1], b[2], b[3]);
    }
  }
}

}  // namespace quantd::cuda
