// One step of a matmul over packed weights, from shared memory.
//
// The kernels compute the transposed tile, W x^T: the weights are the tensor cores' A operand,
// which can come from registers, and the few rows of x are the narrow B operand. A warp owns one
// or more slabs of 16 outputs.
#pragma once

#include "kernels/cuda/matmul/tile_grid.cuh"
#include "kernels/cuda/matmul/unpackers.cuh"

namespace quantd::cuda {

inline constexpr int kSlabs = PackedLayout::kRows / 16;
inline constexpr int kSlabThreads = kSlabs * kWarp;

// A step's rows of x, as TMA's 128-byte swizzle lays them out: two panels of [tokens][128 bytes],
// with the 16-byte vectors of row r permuted by xor with r % 8.
template <int kTokens>
struct XTile {
  static constexpr int kPanelBytes = kTokens * 128;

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

// What a lane keeps of a slab's parameters.
template <class Unpacker>
struct SlabState : std::type_identity<typename Unpacker::Set[2]> {};
template <BlockUnpacker Unpacker>
struct SlabState<Unpacker> : std::type_identity<uint32_t[2][Unpacker::kWords]> {};
template <FragmentUnpacker Unpacker>
struct SlabState<Unpacker> : std::type_identity<typename Unpacker::Params> {};

// Unpacks a lane's share of kOwn slabs of a chunk, or of a piece of a chunk with kCount slabs. It
// goes in quarters: two fragments, or 32 values of K.
template <class Unpacker, int kOwn = 1, int kCount = kSlabs>
class LaneWeights {
 public:
  // `first` is the shared address of the first stage's chunk.
  __device__ __forceinline__ LaneWeights(uint32_t first, int slab, int words, SharedTable table)
      : codes_(Keep(first + slab * kSlabBytes + threadIdx.x % kWarp * 16)),
        count_(words),
        table_(table) {
    first += kCount * kSlabBytes;
#pragma unroll
    for (int i = 0; i < kAddresses; ++i) {
      if constexpr (FragmentUnpacker<Unpacker>) {
        params_[i] = Keep(first + Unpacker::LaneOffset(slab + i, words));
      } else {
        params_[i] = Keep(first + i * words / kAddresses * kCount * 64 + OffsetAlong(slab));
      }
    }
  }

  // Call with quarters 0 to 3, in order, from an unrolled loop. The chunk lies `offset` bytes after
  // the first, and the slab `further` after the constructor's. Each term has two fragments.
  __device__ __forceinline__ void Unpack(uint32_t offset, int quarter,
                                         uint32_t (&fragments)[2 * Unpacker::kTerms][4],
                                         int further = 0) {
    constexpr int kInQuarter = Unpacker::kBits / 2;
    constexpr int kPairs = 16 / Unpacker::kBits;
    auto& words = words_[further];
#pragma unroll
    for (int piece = (quarter * kInQuarter + 3) / 4; 4 * piece < (quarter + 1) * kInQuarter;
         ++piece) {
      LoadShared(reinterpret_cast<uint32_t (&)[4]>(words[4 * piece]),
                 codes_ + offset + further * kSlabBytes + piece * kWarp * 16);
    }
    const uint32_t* codes = words + quarter * kInQuarter;
    auto& sets = sets_[further];
    if constexpr (FragmentUnpacker<Unpacker>) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i % 4 == 0)
          Unpacker::Load(sets, params_[further] + offset, 2 * quarter + i / 4, count_);
        const auto pair = Unpacker::Unpack(codes[i / kPairs], i % kPairs, i, sets, table_);
#pragma unroll
        for (int term = 0; term < Unpacker::kTerms; ++term)
          fragments[2 * term + i / 4][i % 4] = reinterpret_cast<const uint32_t*>(&pair)[term];
      }
    } else if constexpr (BlockUnpacker<Unpacker>) {
#pragma unroll
      for (int i = 0; i < Unpacker::kWords && quarter == 0; ++i) {
        uint32_t params[2];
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
      if (quarter * kAddresses % 4 == 0) {
        uint32_t params[2];
        LoadShared(params, params_[quarter * kAddresses / 4] + offset + further * 64);
        sets[0] = Unpacker::Prepare(params[0], table_);
        sets[1] = Unpacker::Prepare(params[1], table_);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        fragments[i / 4][i % 4] =
            Unpacker::Unpack(codes[i / kPairs], i % kPairs, sets[i % 2], table_);
    }
  }

  // Those of the last quarter that was unpacked.
  __device__ __forceinline__ const auto& ParamsOf(int further) const { return sets_[further]; }

 private:
  // Of parameters: one for each slab, for the one set of words, or for each set that there can be.
  static constexpr int kAddresses =
      FragmentUnpacker<Unpacker> ? kOwn : (BlockUnpacker<Unpacker> ? 1 : Unpacker::kSets);
  static constexpr int kSlabBytes = 16 * PackedLayout::kDepth * Unpacker::kBits / 8;

  uint32_t codes_;
  uint32_t params_[kAddresses];
  // Of the layout's words.
  int count_;
  typename Unpacker::Table table_;
  typename SlabState<Unpacker>::type sets_[kOwn];
  uint32_t words_[kOwn][2 * Unpacker::kBits];
};

// Starts to copy a chunk to shared memory, with a block of kSlabThreads.
__device__ __forceinline__ void RequestChunk(const Multiplication& job, int64_t number,
                                             uint32_t to) {
  const int bytes = job.layout.chunk_bytes();
  for (int at = threadIdx.x * 16; at < bytes; at += kSlabThreads * 16)
    CopyAsync(to + at, job.packed + number * bytes + at);
}

// One chunk, at the start of dynamic shared memory, of which each warp has a slab.
template <class Unpacker>
__device__ __forceinline__ LaneWeights<Unpacker> LoadChunk(const Multiplication& job,
                                                           int64_t number) {
  extern __shared__ uint4 shared[];
  const SharedTable table = ShareTable<Unpacker, 1>(job.tables, kSlabThreads, [&] {
    RequestChunk(job, number, SharedAddress(shared));
    CommitCopies();
  });
  AwaitCopies<0>();
  __syncthreads();
  return {SharedAddress(shared), static_cast<int>(threadIdx.x / kWarp), job.layout.words, table};
}

}  // namespace quantd::cuda
