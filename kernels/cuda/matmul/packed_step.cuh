// One step of a matmul over packed weights, from shared memory.
//
// The kernels compute the transposed tile, W x^T: the weights are the tensor cores' A operand,
// which can come from registers, and the few rows of x are the narrow B operand. Each of eight
// warps owns a slab of 16 outputs.
#pragma once

#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/matmul/unpackers.cuh"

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

// Copies the values with which `tables` starts to shared memory, kCopies times over so that lanes
// meet in no bank. The first `threads` threads call it, and must pass a barrier before they use the
// result.
//
// Loads end in the order in which they start. So `meanwhile` is the place to start other copies:
// behind them the table would come late, and would keep the first step from overlapping the second.
template <class Unpacker, int kCopies>
__device__ __forceinline__ SharedTable ShareTable(const void* tables, int threads,
                                                  const auto& meanwhile) {
  if constexpr (Unpacker::kUsesTable) {
    static_assert(kCopies == 1 || kCopies == kWarp);
    constexpr int kWords = kCopies << Unpacker::kBits;
    __shared__ float table[kWords];
    const float* values = static_cast<const float*>(tables);
    const float first = __ldg(values + threadIdx.x % kWords / kCopies);
    meanwhile();
    if (threadIdx.x < kWords) table[threadIdx.x] = first;
#pragma unroll 8
    for (int i = threadIdx.x + threads; i < kWords; i += threads)
      table[i] = __ldg(values + i / kCopies);
    return {reinterpret_cast<const uint8_t*>(table + threadIdx.x % kCopies), kCopies == 1 ? 2 : 7};
  } else {
    meanwhile();
    return {};
  }
}

// What a lane keeps of one row's parameters.
template <class Unpacker>
struct RowState : std::type_identity<typename Unpacker::Set> {};
template <BlockUnpacker Unpacker>
struct RowState<Unpacker> : std::type_identity<uint32_t[Unpacker::kWords]> {};

// Unpacks a lane's share of a chunk, or of a piece of a chunk with kCount slabs. It goes in
// quarters: two fragments, or 32 values of K.
template <class Unpacker, int kCount = kSlabs>
class LaneWeights {
 public:
  // `first` is the shared address of the first stage's chunk.
  __device__ __forceinline__ LaneWeights(uint32_t first, int slab, int words, SharedTable table)
      : codes_(Keep(first + slab * kSlabBytes + threadIdx.x % kWarp * 16)), table_(table) {
#pragma unroll
    for (int i = 0; i < kSets; ++i) {
      const int set = BlockUnpacker<Unpacker> ? i : i * words / kSets;
      params_[i] =
          Keep(first + kCount * (kSlabBytes + set * 64) + slab * 64 + threadIdx.x % kWarp / 4 * 8);
    }
  }

  // Call with quarters 0 to 3, in order, from an unrolled loop. The chunk lies `offset` bytes after
  // the first, and the slab `further` after the constructor's.
  __device__ __forceinline__ void Unpack(uint32_t offset, int quarter, uint32_t (&fragments)[2][4],
                                         int further = 0) {
    constexpr int kInQuarter = Unpacker::kBits / 2;
    auto& words = words_[further];
    const int piece = ((quarter + 1) * kInQuarter - 1) / 4;
    if (4 * piece >= quarter * kInQuarter) {
      LoadShared(reinterpret_cast<uint32_t (&)[4]>(words[4 * piece]),
                 codes_ + offset + further * kSlabBytes + piece * kWarp * 16);
    }
    const uint32_t* codes = words + quarter * kInQuarter;
    auto& sets = sets_[further];
    uint32_t params[2];
    if constexpr (BlockUnpacker<Unpacker>) {
#pragma unroll
      for (int i = 0; i < Unpacker::kWords && quarter == 0; ++i) {
        LoadShared(params, params_[0] + offset + (i * kCount + further) * 64);
        sets[0][i] = params[0];
        sets[1][i] = params[1];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments[i / 4][i % 4] =
            Unpacker::Unpack(codes, i, Unpacker::SetOf(sets[i % 2], 2 * quarter + i / 4));
      }
    } else {
      constexpr int kPairs = 16 / Unpacker::kBits;
      if (quarter * kSets % 4 == 0) {
        LoadShared(params, params_[quarter * kSets / 4] + offset + further * 64);
        sets[0] = Unpacker::Prepare(params[0], table_);
        sets[1] = Unpacker::Prepare(params[1], table_);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        fragments[i / 4][i % 4] =
            Unpacker::Unpack(codes[i / kPairs], i % kPairs, sets[i % 2], table_);
    }
  }

 private:
  static constexpr int kSets = BlockUnpacker<Unpacker> ? 1 : Unpacker::kSets;
  static constexpr int kSlabBytes = 16 * PackedLayout::kDepth * Unpacker::kBits / 8;

  uint32_t codes_;
  uint32_t params_[kSets];
  typename Unpacker::Table table_;
  typename RowState<Unpacker>::type sets_[kNarrowSlabs][2];
  uint32_t words_[kNarrowSlabs][2 * Unpacker::kBits];
};

// Sum i of a thread belongs to this output of its slab, and to this token.
__device__ __forceinline__ int OutputOfSum(int i) {
  return PackedLayout::RowInSlab(threadIdx.x % kWarp / 4, i / 2 % 2);
}
__device__ __forceinline__ int TokenOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

}  // namespace quantd::cuda
