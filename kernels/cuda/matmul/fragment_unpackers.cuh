// The unpackers of every layout but the usual one. Their parameters can change within a fragment.
//
// Each has, in the place of Set and Prepare:
//
//   LaneOffset(slab, words)                   of a lane's first parameters, from the chunk's
//   Params, Load(params, at, fragment, words) what it keeps of them, for each of 8 fragments in
//   turn Unpack(word, i, at, params, table)        the i-th pair of `word`, which is register `at`
//   of the
//                                             quarter's 8; or with kTerms of 3, those terms
#pragma once

#include "kernels/cuda/matmul/arithmetic_unpackers.cuh"
#include "kernels/cuda/matmul/lookup_unpackers.cuh"

namespace quantd::cuda {

inline constexpr int kWordBytes = 4 * PackedLayout::kRows;

// For parameters that belong to outputs, and for those that belong to inputs.
__device__ __forceinline__ int OffsetAlong(int slab) {
  return slab * 64 + threadIdx.x % kWarp / 4 * 8;
}
__device__ __forceinline__ int OffsetAcross(int slab, int words, int set_words) {
  return slab * (words / set_words) / 8 * set_words * kWordBytes + threadIdx.x % 4 * 16;
}

template <class Base>
struct WithFewTiles : Base {
  static constexpr bool kAllTiles = false;
};

// `affine` and `int4`, stored across. Two inputs' words come as a pair of scales, and a pair of
// biases or zero points.
template <class T, int kBits, bool kZeros>
struct AcrossUnpacker : WithFewTiles<UnpackerOf<T, kBits>> {
  using Params = uint32_t[4];

  __device__ __forceinline__ static int LaneOffset(int slab, int words) {
    return OffsetAcross(slab, words, 1);
  }
  __device__ __forceinline__ static void Load(Params& params, uint32_t at, int fragment,
                                              int /*words*/) {
    LoadShared(params, at + fragment * 64);
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, int at,
                                                    const Params& params, SharedTable /*table*/) {
    const Pair<T> scales = AsPair<T>(params[at & 2]);
    const uint32_t second = params[(at & 2) + 1];
    if constexpr (kZeros) return AsWord(__hmul2_rn(CodePair<T, kBits>(word, i, second), scales));
    return AsWord(__hadd2_rn(__hmul2_rn(CodePair<T, kBits>(word, i), scales), AsPair<T>(second)));
  }
};

// Three values of bf16 that add up to one of f32, for each of a pair.
struct Terms {
  uint32_t at[3];

  __device__ __forceinline__ Terms(float low, float high) {
#pragma unroll
    for (uint32_t& term : at) {
      term = Permute(__float_as_uint(low), __float_as_uint(high), 0x7632);
      low -= __uint_as_float(__float_as_uint(low) & 0xffff0000U);
      high -= __uint_as_float(__float_as_uint(high) & 0xffff0000U);
    }
  }
};

// PackedLayout::Form::kLevels.
template <class T, int kBits, bool kAcross, bool kOffsets>
struct LevelsUnpacker : WithFewTiles<TableUnpacker<T, kBits>> {
  static constexpr bool kWide = std::is_same_v<T, float>;
  using Value = std::conditional_t<kWide, format::BF16, T>;
  static constexpr int kTerms = kWide ? 3 : 1;
  static constexpr bool kAllTiles = kWide && kBits == 4 && !kAcross;
  static constexpr int kSetWords = kOffsets ? 2 : 1;
  // Scales and then offsets: of the lane's four inputs, or of its two outputs.
  using Params = uint32_t[kSetWords][kAcross ? 4 : 2];

  __device__ __forceinline__ static int LaneOffset(int slab, int words) {
    return kAcross ? OffsetAcross(slab, words, kSetWords) : OffsetAlong(slab);
  }
  __device__ __forceinline__ static void Load(Params& params, uint32_t at, int fragment,
                                              int words) {
    at += kAcross ? fragment * 64 : (fragment * words >> (2 + kSetWords)) * kSetWords * kWordBytes;
#pragma unroll
    for (int i = 0; i < kSetWords; ++i) LoadShared(params[i], at + i * kWordBytes);
  }
  __device__ __forceinline__ static float2 Floats(uint32_t word, int i, int at,
                                                  const Params& params, SharedTable table) {
    const auto value = [&](int half) {
      const int own = kAcross ? (at & 2) + half : at % 2;
      const float scaled =
          TableUnpacker<T, kBits>::Level(word, i, half, table) * __uint_as_float(params[0][own]);
      return kOffsets ? scaled + __uint_as_float(params[kSetWords - 1][own]) : scaled;
    };
    return {value(0), value(1)};
  }
  __device__ __forceinline__ static auto Unpack(uint32_t word, int i, int at, const Params& params,
                                                SharedTable table) {
    const float2 pair = Floats(word, i, at, params, table);
    if constexpr (kWide) {
      return Terms(pair.x, pair.y);
    } else {
      return NarrowPair<T>(pair.x, pair.y);
    }
  }
};

// PackedLayout::short_levels. It leaves the scales and offsets to the kernel.
template <int kBits>
struct ShortLevelsUnpacker : LevelsUnpacker<float, kBits, false, true> {
  static constexpr int kTerms = 1;

  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, int /*at*/,
                                                    const uint32_t (& /*params*/)[2][2],
                                                    SharedTable table) {
    const auto level = [&](int half) {
      return __float_as_uint(TableUnpacker<float, kBits>::Level(word, i, half, table));
    };
    return Permute(level(0), level(1), 0x7632);
  }
};

// PackedLayout::Form::kCut. A block is at least a quarter long, so a quarter has at most two. The
// words are the scales at the starts of five quarters, and then a byte for each of the first four
// with the columns that its first block still has.
template <class T>
struct CutUnpacker : WithFewTiles<TableUnpacker<T, 4>> {
  struct Params {
    uint32_t before[2];
    uint32_t after[2];
    uint32_t cuts[2];
    int left[2];
  };

  __device__ __forceinline__ static int LaneOffset(int slab, int /*words*/) {
    return OffsetAlong(slab);
  }
  __device__ __forceinline__ static void Load(Params& params, uint32_t at, int fragment,
                                              int /*words*/) {
    if (fragment % 2 != 0) return;
    if (fragment == 0) {
      LoadShared(params.after, at);
      LoadShared(params.cuts, at + (kCutWords - 1) * kWordBytes);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      params.before[row] = params.after[row];
      params.left[row] = Permute(params.cuts[row], 0, 0x4440 + fragment / 2) - threadIdx.x % 4 * 2;
    }
    LoadShared(params.after, at + (fragment / 2 + 1) * kWordBytes);
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, int at,
                                                    const Params& params, SharedTable table) {
    const int row = at % 2;
    return TableUnpacker<T, 4>::Unpack(
        word, i, at / 2 * 8 < params.left[row] ? params.before[row] : params.after[row], table);
  }
};

// PackedLayout::Form::kValues.
template <class T>
struct ValuesUnpacker : UnpackerOf<T, 16> {
  struct Params {};

  __device__ __forceinline__ static int LaneOffset(int /*slab*/, int /*words*/) { return 0; }
  __device__ __forceinline__ static void Load(Params& /*params*/, uint32_t /*at*/, int /*fragment*/,
                                              int /*words*/) {}
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int /*i*/, int /*at*/,
                                                    Params /*params*/, SharedTable /*table*/) {
    return word;
  }
};

}  // namespace quantd::cuda
