// Turns packed codes into tensor-core operands, two values to a register.
//
// An *unpacker* is a format's decode function in paired arithmetic. It gives exactly the values
// that Dequantize does, and a test holds every one to that. It has:
//
//   kBits, BitOf(i, half)        the width of a code, and where each of a word's i-th pair lies;
//                                even pairs are of a lane's first row, and odd ones of its second
//   Pack(decoder's Params)       the parameters as one word
//   kSets                        the most sets of parameters that a chunk may have
//   Table                        what a lane keeps of the codebook, made from a SharedTable
//   Set, Prepare(word, table)    what it keeps of one row's parameters
//   Unpack(word, i, set, table)  the i-th pair of codes in `word`, decoded
#pragma once

#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {

template <class T>
__device__ __forceinline__ Pair<T> Lows(uint32_t word) {
  const Pair<T> pair = AsPair<T>(word);
  return {pair.x, pair.x};
}
template <class T>
__device__ __forceinline__ Pair<T> Highs(uint32_t word) {
  const Pair<T> pair = AsPair<T>(word);
  return {pair.y, pair.y};
}

// See block_unpackers.cuh.
template <class Unpacker>
concept BlockUnpacker = requires { Unpacker::kWords; };
// See fragment_unpackers.cuh.
template <class Unpacker>
concept FragmentUnpacker = requires { typename Unpacker::Params; };

// With a pair's codes 16 bits apart, one mask leaves each in its half of the register.
__device__ constexpr int PairBitOf(int bits, int i, int half) { return i * bits + half * 16; }
// Each half of a word is of one row, as PlanesUnpacker needs.
__device__ constexpr int TableBitOf(int bits, int i, int half) {
  return i % 2 * 16 + (i / 2 * 2 + half) * bits;
}

// A decoder's parameters start with it.
template <class Params>
__device__ __forceinline__ float ScaleOf(const Params& params) {
  return *reinterpret_cast<const float*>(&params);
}

// Where a lane finds a codebook's entries in shared memory: at `base + (code << shift)`.
struct SharedTable {
  const uint8_t* base;
  int shift;

  __device__ __forceinline__ float operator[](uint32_t code) const {
    return *reinterpret_cast<const float*>(base + (code << shift));
  }
};

// The defaults.
template <class T, int kWidth, int kMostSets = 4>
struct UnpackerOf {
  using Value = T;
  using Table = SharedTable;
  using Set = uint32_t;
  static constexpr int kBits = kWidth;
  static constexpr int kSets = kMostSets;
  static constexpr int kTerms = 1;
  static constexpr bool kUsesTable = false;
  static constexpr bool kAllTiles = kWidth == 4;

  __device__ static constexpr int BitOf(int i, int half) { return PairBitOf(kBits, i, half); }
  __device__ __forceinline__ static Set Prepare(uint32_t params, SharedTable /*table*/) {
    return params;
  }
};

}  // namespace quantd::cuda
