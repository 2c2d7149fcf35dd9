// The unpackers that compute each value from its code.
#pragma once

#include "kernels/cuda/matmul/unpacker.cuh"

namespace quantd::cuda {

// A float whose last mantissa bit is worth 1 takes a code by a bitwise or, with no conversion.
// These are 1024 in f16 and 128 in bf16, twice.
template <class T>
inline constexpr uint32_t kCodeCarrier = kIsF16<T> ? 0x64006400U : 0x43004300U;

// The i-th pair of codes in `word`, each less the matching half of `zero`, exactly.
template <class T, int kBits>
__device__ __forceinline__ Pair<T> CodePair(uint32_t word, int i, uint32_t zero = 0) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x00010001U;
  if constexpr (kIsF16<T>) {
    // f16 has room for a whole byte. A code higher up in it gets a smaller carrier, not a shift.
    const int shift = i * kBits % 8;
    const uint32_t carrier = kCodeCarrier<T> - shift * 0x04000400U;
    const uint32_t carried = MaskOr(word >> (i * kBits / 8 * 8), kMask << shift, carrier);
    return __hsub2_rn(AsPair<T>(carried), AsPair<T>(carrier | zero << shift));
  } else if constexpr (kBits < 8) {
    return __hsub2_rn(AsPair<T>(MaskOr(word >> (i * kBits), kMask, kCodeCarrier<T>)),
                      AsPair<T>(kCodeCarrier<T> | zero));
  } else {
    // bf16 has room for 7 bits, and the eighth goes to the subtrahend: 128 + low - (128 or 0).
    const uint32_t bytes = word >> (8 * i);
    const uint32_t high = (bytes & 0x00800080U) * (0x4300U >> 7);
    return __hsub2_rn(AsPair<T>(MaskOr(bytes, 0x007f007fU, kCodeCarrier<T>)),
                      AsPair<T>(high ^ kCodeCarrier<T>));
  }
}

template <class T, int kBits>
struct AffineUnpacker : UnpackerOf<T, kBits> {
  using Code = T;

  __device__ static uint32_t Pack(const auto& params) {
    return NarrowPair<T>(params.scale, params.bias);
  }
  __device__ __forceinline__ static uint32_t Decode(const Pair<T>& codes, uint32_t params,
                                                    bool exact_products = false) {
    if (exact_products) return AsWord(__hfma2(codes, Lows<T>(params), Highs<T>(params)));
    return AsWord(__hadd2_rn(__hmul2_rn(codes, Lows<T>(params)), Highs<T>(params)));
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    return Decode(CodePair<T, kBits>(word, i), params);
  }
};

template <class T>
struct Int4Unpacker : UnpackerOf<T, 4> {
  __device__ static uint32_t Pack(const auto& params) {
    return format::Narrow<T>(params.scale).bits | format::NearestInt(params.zero) << 16;
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    const uint32_t zero = __byte_perm(params, 0, 0x3232);
    return AsWord(__hmul2_rn(CodePair<T, 4>(word, i, zero), Lows<T>(params)));
  }
};

template <class T, int kBits>
struct RowwiseUnpacker : UnpackerOf<T, kBits, 1> {
  using Code = format::F16;

  __device__ static uint32_t Pack(const auto& params) {
    return NarrowPair<Code>(params.scale, params.shift);
  }
  __device__ __forceinline__ static uint32_t Decode(const __half2& codes, uint32_t params,
                                                    bool /*exact_products*/ = false) {
    if constexpr (kIsF16<T>) {
      return AsWord(__hfma2(codes, Lows<Code>(params), Highs<Code>(params)));
    } else {
      const float2 wide = __half22float2(AsPair<Code>(params));
      return NarrowPair<T>(format::AddToOdd(__low2float(codes) * wide.x, wide.y),
                           format::AddToOdd(__high2float(codes) * wide.x, wide.y));
    }
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    return Decode(CodePair<Code, kBits>(word, i), params);
  }
};

template <class T>
struct Fp8Unpacker : UnpackerOf<T, 8, 1> {
  __device__ static uint32_t Pack(const auto& params) {
    return NarrowPair<T>(params.scale, params.scale);
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    const uint32_t codes = __byte_perm(word, 0, i == 0 ? 0x4420 : 0x4431);
    uint32_t values = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(values) : "h"(static_cast<uint16_t>(codes)));
    if constexpr (!kIsF16<T>) {
      const float2 wide = __half22float2(AsPair<format::F16>(values));
      values = NarrowPair<T>(wide.x, wide.y);
    }
#else
    values = NarrowPair<T>(format::DecodeE4M3(codes & 0xff), format::DecodeE4M3(codes >> 8));
#endif
    return AsWord(__hmul2_rn(AsPair<T>(values), AsPair<T>(params)));
  }
};

}  // namespace quantd::cuda
