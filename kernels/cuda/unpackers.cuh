// Turns packed codes into tensor-core operands, two values to a register.
//
// An *unpacker* is a format's decode function in paired arithmetic. It gives exactly the values
// that Dequantize does, and a test holds every one to that. It has:
//
//   kBits                              width of a packed code
//   Pack(Params)                       a decoder's parameters as one word
//   Unpack(word, i, params, table)     the i-th pair of codes in `word`, decoded
#pragma once

#include "kernels/cuda/matmul_plan.h"
#include "kernels/cuda/ptx.cuh"

namespace quantd::cuda {

template <class T>
inline constexpr bool kIsF16 = std::is_same_v<T, format::F16>;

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

// Where a lane finds a codebook's entries in shared memory: at `base + (code << shift)`.
struct SharedTable {
  const uint8_t* base;
  int shift;

  __device__ __forceinline__ float operator[](uint32_t code) const {
    return *reinterpret_cast<const float*>(base + (code << shift));
  }
};

template <class T, int kWidth>
struct UnpackerOf {
  using Value = T;
  static constexpr int kBits = kWidth;
  static constexpr bool kUsesTable = false;
};

template <class T, int kBits>
struct AffineUnpacker : UnpackerOf<T, kBits> {
  __device__ static uint32_t Pack(const auto& params) {
    return NarrowPair<T>(params.scale, params.bias);
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    return AsWord(
        __hadd2_rn(__hmul2_rn(CodePair<T, kBits>(word, i), Lows<T>(params)), Highs<T>(params)));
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
struct RowwiseUnpacker : UnpackerOf<T, kBits> {
  using F16 = format::F16;

  __device__ static uint32_t Pack(const auto& params) {
    return NarrowPair<F16>(params.scale, params.shift);
  }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable /*table*/) {
    const __half2 codes = CodePair<F16, kBits>(word, i);
    if constexpr (kIsF16<T>) {
      return AsWord(__hfma2(codes, Lows<F16>(params), Highs<F16>(params)));
    } else {
      const float2 wide = __half22float2(AsPair<F16>(params));
      return NarrowPair<T>(format::AddToOdd(__low2float(codes) * wide.x, wide.y),
                           format::AddToOdd(__high2float(codes) * wide.x, wide.y));
    }
  }
};

template <class T, int kBits>
struct TableUnpacker : UnpackerOf<T, kBits> {
  static constexpr bool kUsesTable = true;

  __device__ static uint32_t Pack(const auto& params) { return __float_as_uint(params.absmax); }
  __device__ __forceinline__ static uint32_t Unpack(uint32_t word, int i, uint32_t params,
                                                    SharedTable table) {
    float values[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = 0x4440 + i * kBits / 8 + 2 * half;
      if constexpr (kBits == 8) {
        values[half] = table[__byte_perm(word, 0, byte)];
      } else {
        // One shift and one mask turn four codes into offsets.
        const uint32_t offsets = (i % 2 == 0 ? word << 2 : word >> 2) & 0x3c3c3c3cU;
        values[half] = SharedTable{table.base, 0}[__byte_perm(offsets, 0, byte)];
      }
    }
    const float absmax = __uint_as_float(params);
    return NarrowPair<T>(values[0] * absmax, values[1] * absmax);
  }
};

template <class T>
struct Fp8Unpacker : UnpackerOf<T, 8> {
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

// Calls `f(unpacker, decoder)` for weights of type T whose PackedLayout has `bits`.
template <class T, class F>
void VisitUnpacker(const format::Matrix& weights, int bits, const F& f) {
  format::VisitDecoder(weights, [&]<class Decoder, class U>(const Decoder& decoder, U /*tag*/) {
    if constexpr (!std::is_same_v<U, T>) {
      return;
    } else if constexpr (std::is_same_v<Decoder, format::AffineDecoder<T>>) {
      format::VisitWidth<2, 4, 8>(bits,
                                  [&]<int kBits>() { f(AffineUnpacker<T, kBits>{}, decoder); });
    } else if constexpr (std::is_same_v<Decoder, format::RowwiseDecoder<T>>) {
      format::VisitWidth<2, 4, 8>(bits,
                                  [&]<int kBits>() { f(RowwiseUnpacker<T, kBits>{}, decoder); });
    } else if constexpr (std::is_same_v<Decoder, format::BlockwiseDecoder>) {
      format::VisitWidth<4, 8>(bits, [&]<int kBits>() { f(TableUnpacker<T, kBits>{}, decoder); });
    } else if constexpr (std::is_same_v<Decoder, format::Int4Decoder<T>>) {
      f(Int4Unpacker<T>{}, decoder);
    } else if constexpr (std::is_same_v<Decoder, format::Fp8Decoder<T>>) {
      f(Fp8Unpacker<T>{}, decoder);
    } else {
      static_assert(std::is_same_v<Decoder, format::Int8Decoder>, "a format lacks its unpacker");
    }
  });
}

template <class F>
void VisitUnpacker(const format::Matrix& weights, int bits, const F& f) {
  VisitUnpacker<format::F16>(weights, bits, f);
  VisitUnpacker<format::BF16>(weights, bits, f);
}

}  // namespace quantd::cuda
