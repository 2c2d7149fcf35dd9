// Eight consecutive values: what one thread loads, decodes or stores at a time.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/format/codec.h"

namespace quantd::cuda {

// Kept as words, so that 16-bit values stay two to a register.
template <class T>
struct alignas(16) Octet {
  static constexpr int kWords = 2 * sizeof(T);
  uint32_t words[kWords];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, format::BF16>) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    } else {
      const __half2 pair = AsPair<T>(words[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

  __device__ __forceinline__ static Octet Narrow(const float (&values)[8]) {
    Octet out;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        out.words[i] = __float_as_uint(values[i]);
      } else {
        out.words[i] = NarrowPair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return out;
  }

  // `address` is a multiple of 16.
  __device__ __forceinline__ static Octet Load(const T* address) {
    return *reinterpret_cast<const Octet*>(address);
  }

  // The first `count` values from any address; the rest are copies of `*filler`.
  __device__ __forceinline__ static Octet Gather(const T* address, int64_t count, const T* filler) {
    if (count >= 8 && reinterpret_cast<uintptr_t>(address) % 16 == 0) return Load(address);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = format::Widen(*(i < count ? address + i : filler));
    return Narrow(values);
  }
};

template <class Codes>
__device__ __forceinline__ uint32_t CodeOf(const Codes& codes, uint64_t octet, int i) {
  return static_cast<uint32_t>(octet >> (i * codes.bits)) & ((1U << codes.bits) - 1);
}

// Eight codes that share their parameters, rounded to T.
template <class T, class Decoder>
__device__ __forceinline__ Octet<T> DecodeCodes(const Decoder& decoder, uint64_t octet,
                                                const typename Decoder::Params& params) {
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = decoder.Value(CodeOf(decoder.codes, octet, i), params);
  return Octet<T>::Narrow(values);
}

// Decodes eight values of a row, from a column that is a multiple of 8, and rounds them to T.
// Those outside the matrix are 0.
template <class T, class Decoder>
__device__ __forceinline__ Octet<T> DecodeOctet(const Decoder& decoder, int64_t rows, int64_t cols,
                                                int64_t row, int64_t col) {
  if (row < rows && col + 8 <= cols && decoder.SpanLeft(row, col) >= 8) {
    return DecodeCodes<T>(decoder, decoder.codes.Octet(row, col), decoder.ParamsAt(row, col));
  }
  float values[8] = {};
  if (row < rows) {
    // Rare, so kept small: a rolled loop, which shifts the array to keep it in registers.
#pragma unroll 1
    for (int64_t at = col; at < col + 8; ++at) {
#pragma unroll
      for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
      values[7] =
          at < cols ? decoder.Value(decoder.codes.At(row, at), decoder.ParamsAt(row, at)) : 0.0F;
    }
  }
  return Octet<T>::Narrow(values);
}

}  // namespace quantd::cuda
