// The element types, and conversions that give the same bits on the host and on the device.
//
// Every float operator in this layer is one IEEE operation: the build turns contraction off for
// both compilers, and fusing is always spelled `fmaf`. Host branches are plain selects, so that
// loops over them vectorize.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "quantd/format/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define QUANTD_HD __host__ __device__ __forceinline__
#else
#define QUANTD_HD inline __attribute__((always_inline))
#endif

namespace quantd::format {

struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, F16>    ? DType::kF16
                                  : std::is_same_v<T, BF16> ? DType::kBF16
                                                            : DType::kF32;

// Calls `f` with a value of the C++ type that stands for a float `dtype`.
template <class F>
void VisitFloat(DType dtype, const F& f) {
  if (dtype == DType::kF16) {
    f(F16{});
  } else if (dtype == DType::kBF16) {
    f(BF16{});
  } else {
    f(float{});
  }
}

template <class To, class From>
QUANTD_HD To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Whole-vector access. The address must be aligned for V.
template <class V>
QUANTD_HD V LoadAligned(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const V*>(address);
#else
  V value;
  memcpy(&value, address, sizeof(V));
  return value;
#endif
}

template <class V>
QUANTD_HD void StoreAligned(void* address, const V& value) {
#ifdef __CUDA_ARCH__
  *static_cast<V*>(address) = value;
#else
  memcpy(address, &value, sizeof(V));
#endif
}

// N values that move as 16-byte accesses, or as one narrower access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <class T>
QUANTD_HD constexpr T Min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
QUANTD_HD constexpr T Max(T a, T b) {
  return a > b ? a : b;
}
QUANTD_HD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
QUANTD_HD constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// NaN becomes `lo`.
QUANTD_HD float Clamp(float x, float lo, float hi) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(x, lo), hi);
#else
  return Min(Max(x, lo), hi);
#endif
}

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kExponentBits = 0x7f800000U;

QUANTD_HD bool IsFinite(float x) { return fabsf(x) <= 0x1.fffffep127F; }
QUANTD_HD bool IsNan(float x) { return (BitCast<uint32_t>(x) & ~kSignBit) > kExponentBits; }

// Adding 1.5 * 2^23 leaves no fraction bits, so the addition itself rounds halves to even.
inline constexpr float kIntegerShifter = 0x1.8p23F;

// The nearest integer, halves to even, for |x| below 2^22.
QUANTD_HD int32_t NearestInt(float x) { return BitCast<int32_t>(x + kIntegerShifter) - 0x4b400000; }

// The nearest integer, halves to even, for any x.
QUANTD_HD float Nearest(float x) {
#ifdef __CUDA_ARCH__
  return rintf(x);
#else
  const float magnitude = fabsf(x);
  return copysignf(magnitude < 0x1p23F ? (magnitude + 0x1p23F) - 0x1p23F : magnitude, x);
#endif
}

// A code as a float, without the device's slow conversion unit.
QUANTD_HD float CodeValue(uint32_t code) { return BitCast<float>(code | 0x4b000000U) - 0x1p23F; }

// Rounds a magnitude below 2^17 to the grid of a small float type, halves to even.
template <int kMantissa, int kMinExponent>
QUANTD_HD float RoundToGrid(float magnitude) {
  const int32_t exponent = Min(Max(BitCast<int32_t>(magnitude) >> 23, 127 + kMinExponent), 144);
  const auto shifter = BitCast<float>((exponent + 23 - kMantissa) << 23);
  return (magnitude + shifter) - shifter;
}

QUANTD_HD float Widen(float x) { return x; }
QUANTD_HD float Widen(BF16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }
QUANTD_HD float Widen(F16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t shifted = (x.bits & 0x7fffU) << 13;
  const uint32_t magnitude = shifted >= (0x7c00U << 13)
                                 ? shifted | kExponentBits
                                 : BitCast<uint32_t>(BitCast<float>(shifted) * 0x1p112F);
  return BitCast<float>(magnitude | (x.bits & 0x8000U) << 16);
#endif
}

// Converts to T, nearest-even. A NaN becomes the one NaN that the device produces.
template <class T>
QUANTD_HD T Narrow(float x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, F16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, BF16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else {
    return x;
  }
#else
  const auto bits = BitCast<uint32_t>(x);
  if constexpr (std::is_same_v<T, F16>) {
    const float rounded = RoundToGrid<10, -14>(fabsf(x));
    const int32_t normal = Min((BitCast<int32_t>(rounded) >> 13) - (112 << 10), 0x7c00);
    const int32_t magnitude = rounded < 0x1p-14F ? NearestInt(rounded * 0x1p24F) : normal;
    return {static_cast<uint16_t>(IsNan(x) ? 0x7fff : magnitude | (bits & kSignBit) >> 16)};
  } else if constexpr (std::is_same_v<T, BF16>) {
    return {static_cast<uint16_t>(IsNan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    return BitCast<float>(IsNan(x) ? ~kSignBit : bits);
  }
#endif
}

// `x` rounded to T and widened again.
template <class T>
QUANTD_HD float RoundTo(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
#ifndef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, F16>) {
      const float rounded = RoundToGrid<10, -14>(fabsf(x));
      return copysignf(rounded > 65504.0F ? INFINITY : rounded, x);
    }
#endif
    return Widen(Narrow<T>(x));
  }
}

// Access to a float array whose type is known only at run time.
QUANTD_HD float LoadAs(DType dtype, const void* array, int64_t i) {
  if (dtype == DType::kF16) return Widen(static_cast<const F16*>(array)[i]);
  if (dtype == DType::kBF16) return Widen(static_cast<const BF16*>(array)[i]);
  return static_cast<const float*>(array)[i];
}

QUANTD_HD void StoreAs(DType dtype, void* array, int64_t i, float x) {
  if (dtype == DType::kF16) {
    static_cast<F16*>(array)[i] = Narrow<F16>(x);
  } else if (dtype == DType::kBF16) {
    static_cast<BF16*>(array)[i] = Narrow<BF16>(x);
  } else {
    static_cast<float*>(array)[i] = Narrow<float>(x);
  }
}

QUANTD_HD float RoundAs(DType dtype, float x) {
  if (dtype == DType::kF16) return RoundTo<F16>(x);
  return dtype == DType::kBF16 ? RoundTo<BF16>(x) : x;
}

// FP8 e4m3 (the "fn" kind): saturates at 448, rounds to nearest-even, keeps the sign of zero.
QUANTD_HD uint32_t EncodeE4M3(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(x));
  return pair;
#else
  const float rounded = RoundToGrid<3, -6>(Min(fabsf(x), 448.0F));
  const int32_t magnitude = rounded < 0x1p-6F ? NearestInt(rounded * 0x1p9F)
                                              : (BitCast<int32_t>(rounded) >> 20) - (120 << 3);
  return magnitude | (BitCast<uint32_t>(x) & kSignBit) >> 24;
#endif
}

QUANTD_HD float DecodeE4M3(uint32_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(code)));
  return Widen(F16{static_cast<uint16_t>(pair)});
#else
  const uint32_t low = code & 0x7f;
  const float magnitude =
      low < 8 ? CodeValue(low) * 0x1p-9F : BitCast<float>((low + (120 << 3)) << 20);
  return low == 0x7f ? NAN : BitCast<float>(BitCast<uint32_t>(magnitude) | (code & 0x80) << 24);
#endif
}

}  // namespace quantd::format
