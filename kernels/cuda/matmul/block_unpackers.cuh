// The unpackers of formats with short blocks, whose parameters do not come as a word for each set.
//
// They see a lane's codes by *quarters* of a chunk: 8 pairs, in kBits / 2 words. They have:
//
//   kWords                                   the words of parameters that a row has in each chunk
//   PackWord(decoder, row, left, word)       one of them, for the chunk that starts at `left`
//   Recode(decoder, row, col, code)          the code that Unpack is to see
//   Place(quarter, code, i, half)            adds a code of the i-th pair to the words
//   SetOf(words, fragment)                   the Set for one of the chunk's eight runs of 16 values
//   Unpack(quarter, i, set)                  the i-th pair, decoded
#pragma once

#include "kernels/cuda/matmul/unpacker.cuh"
#include "kernels/format/schemes/ggml.h"
#include "kernels/format/schemes/microscaled.h"

namespace quantd::cuda {

// ggml's types with even levels. Their scales have more bits than T, so this works in f32.
//
// With a scale for each 32 values, the words are each block's d and dmin, or with no offsets two
// blocks' d. Nested, they are d and dmin, a byte for each s, and one word of all the t.
template <class T, int kWidth, int kSpan, bool kNested, bool kOffsets, bool kSignedZeros = false>
struct GgmlUnpacker : UnpackerOf<T, kWidth> {
  static constexpr int kSpans = PackedLayout::kDepth / kSpan;
  static constexpr int kWords = GgmlWords(kSpan, kNested, kOffsets);
  static constexpr int kZero = kWidth > 4 ? 1 << (kWidth - 1) : (kOffsets && kSpan == 32 ? 0 : 8);
  static constexpr bool kAllTiles = false;

  struct Set {
    float scale;
    float offset;
  };

  // At 6 bits, a word has five codes, and a third of the quarter's last.
  static constexpr int kInWord = 32 / kWidth;

  __device__ static void Place(uint32_t* quarter, uint32_t code, int i, int half) {
    const int n = 2 * i + half;
    if (kWidth == 6 && n == 15) {
      for (int word = 0; word < 3; ++word) quarter[word] |= code >> (2 * word) << 30;
    } else {
      quarter[n / kInWord] |= code << (n % kInWord * kWidth);
    }
  }
  __device__ static uint32_t Recode(const format::GgmlDecoder& decoder, int64_t /*row*/,
                                    int64_t /*col*/, uint32_t code) {
    return code - decoder.codes.layout.zero + kZero;
  }

  __device__ static uint32_t PackWord(const format::GgmlDecoder& decoder, int64_t row, int64_t left,
                                      int word) {
    const auto at = [&](int span) {
      const int64_t col = left + span * kSpan;
      return col < decoder.width ? decoder.ScalesAt(row, col) : format::GgmlDecoder::Scales{};
    };
    using format::F16;
    if (!kNested && !kOffsets) return NarrowPair<F16>(at(2 * word).d, at(2 * word + 1).d);
    if (!kNested || word == 0) return NarrowPair<F16>(at(word).d, at(word).dmin);
    const bool offsets = word > kSpans / 4;
    uint32_t packed = 0;
    for (int i = 0; i < (offsets ? kSpans : 4); ++i) {
      packed |= offsets ? at(i).t << (32 / kSpans * i) : (at(4 * word - 4 + i).s & 0xff) << (8 * i);
    }
    return packed;
  }

  __device__ __forceinline__ static Set SetOf(const uint32_t (&words)[kWords], int fragment) {
    const int span = fragment * 16 / kSpan;
    const __half2 halves = AsPair<format::F16>(words[kNested ? 0 : span * kWords / 4]);
    const float low = __low2float(halves);
    const float high = __high2float(halves);
    if constexpr (kNested) {
      // As the codes in Unpack, but the carrier comes off in the multiplication.
      const auto times = [](float factor, uint32_t word, int byte) {
        constexpr float kCarrier = format::kIntegerShifter;
        const int carried =
            __dp4a(static_cast<int>(word), 1 << (8 * byte), __float_as_int(kCarrier));
        if (kSignedZeros) return (__int_as_float(carried) - kCarrier) * factor;
        return fmaf(__int_as_float(carried), factor, -kCarrier * factor);
      };
      const float scale = times(low, words[1 + span / 4], span % 4);
      const uint32_t last = words[kWords - 1];
      return {scale, !kOffsets     ? 0
                     : kSpan == 32 ? times(high, last, span)
                                   : times(high, last >> (span % 2 * 4) & 0x0f0f0f0fU, span / 2)};
    } else {
      return kOffsets ? Set{low, high} : Set{span % 2 == 0 ? low : high, 0};
    }
  }

  __device__ __forceinline__ static uint32_t Unpack(const uint32_t* quarter, int i, Set set) {
    // The product is exact, so fusing changes nothing.
    const auto value = [&](float level) {
      return kOffsets ? fmaf(level, set.scale, -set.offset) : level * set.scale;
    };
    return NarrowPair<T>(value(Level(quarter, 2 * i)), value(Level(quarter, 2 * i + 1)));
  }

 private:
  // A code goes into the mantissa of a power of two, where its last bit is worth 1.
  __device__ __forceinline__ static float Level(const uint32_t* quarter, int n) {
    const bool spread = kWidth == 6 && n == 15;
    const int bit = spread ? 0 : n % kInWord * kWidth;
    const int shift = kWidth == 8 ? 0 : (bit + kWidth <= 23 ? bit : bit - 12);
    const uint32_t carrier = (150 - shift) << 23;
    uint32_t word = quarter[spread ? 2 : n / kInWord];
    if (spread) word = __funnelshift_l(quarter[0], __funnelshift_l(quarter[1], word >> 30, 2), 2);
    uint32_t carried = MaskOr(word >> (bit - shift), ((1 << kWidth) - 1) << shift, carrier);
    if constexpr (kWidth == 8) carried = Permute(word, carrier, 0x7440 + bit / 8);
    return __uint_as_float(carried) - (__uint_as_float(carrier) + kZero);
  }
};

// E2M1. With its bits in the places of T's sign, lowest exponent bits and first mantissa bit, a
// code is its value times 2^-14 in f16, and 2^-126 in bf16.
//
// Each 32 values have two bytes, which are the leading bits of two numbers of type T. In MXFP4 the
// codes are multiplied by both. NVFP4 has one for each 16, and leaves its global scale to the sums.
template <class T, bool kNv>
struct Fp4Unpacker : UnpackerOf<T, 4> {
  static constexpr int kWords = kFp4Words;

  struct Set {
    uint32_t factors;
    bool second;
  };

  // Chosen so that few shifts bring a pair's bits into place. See Codes.
  __device__ static void Place(uint32_t* quarter, uint32_t code, int pair, int half) {
    const int i = pair % 4;
    const uint32_t sign = code >> 3;
    const uint32_t size = code & 7;
    uint32_t bits = 0;
    if constexpr (kIsF16<T>) {
      bits = (i < 2 ? sign << 7 | size << 1 : sign | size << 4) << (i % 2 == 0 ? 8 : 0);
    } else {
      const uint32_t placed = sign << 15 | size << 6;
      bits = i == 0 ? placed
                    : (i == 1 ? placed >> 6
                              : (i == 2 ? placed << 4 : (placed & 0x80c0) >> 2 | (size & 4) << 12));
    }
    quarter[pair / 4] |= __funnelshift_l(bits, bits, 16 * half);
  }
  __device__ __forceinline__ static uint32_t Codes(uint32_t word, int i) {
    if constexpr (kIsF16<T>) {
      const uint32_t bytes = i < 2 ? word : Blend(word >> 3, word << 7, 0x80808080U);
      return bytes << (i % 2 * 8) & 0x8e008e00U;
    } else {
      const uint32_t moved = i == 2 ? __funnelshift_r(word, word, 4) : word << (6 * i);
      return (i == 3 ? Blend(word << 2, word >> 6, 0x01000100U) : moved) & 0x81c081c0U;
    }
  }

  // A byte has no room for a scale's sign, and in bf16 none for 0.
  template <class Decoder>
  __device__ static uint32_t Recode(const Decoder& decoder, int64_t row, int64_t col,
                                    uint32_t code) {
    if constexpr (kNv) {
      const uint32_t scale = decoder.ByteAt(row, col);
      return (code ^ (scale >> 4 & 8)) & ((scale & 0x7f) == 0 ? 8 : 15);
    } else {
      return code;
    }
  }

  template <class Decoder>
  __device__ static uint32_t PackWord(const Decoder& decoder, int64_t row, int64_t left, int word) {
    uint32_t packed = 0;
    for (int i = 0; i < 4; ++i) {
      const int64_t col = left + word * 64 + i % 2 * 32;
      if (col + (kNv ? i / 2 * 16 : 0) < decoder.width)
        packed |= Factor(decoder, row, col, i / 2) << (8 * i);
    }
    return packed;
  }

  __device__ __forceinline__ static Set SetOf(const uint32_t (&words)[kWords], int fragment) {
    constexpr int kShift = kNv && !kIsF16<T> ? 4 : 7;
    const uint32_t word = words[fragment / 4];
    const uint32_t moved = fragment / 2 % 2 == 0 ? word << kShift : word >> (8 - kShift);
    return {MaskOr(moved, 0x00ff00ffU << kShift, kShift == 4 ? 0x70007000U : 0), fragment % 2 != 0};
  }

  __device__ __forceinline__ static uint32_t Unpack(const uint32_t* quarter, int i, Set set) {
    const auto codes = AsPair<T>(Codes(quarter[i / 4], i % 4));
    if constexpr (kNv) {
      return AsWord(__hmul2_rn(codes, set.second ? Highs<T>(set.factors) : Lows<T>(set.factors)));
    } else {
      return AsWord(__hmul2_rn(__hmul2_rn(codes, Lows<T>(set.factors)), Highs<T>(set.factors)));
    }
  }

 private:
  // One of the two bytes of the 32 values from `col` on.
  template <class Decoder>
  __device__ static uint32_t Factor(const Decoder& decoder, int64_t row, int64_t col, int which) {
    if constexpr (kNv) {
      const float scale = format::DecodeE4M3(decoder.ByteAt(row, col + 16 * which) & 0x7f);
      return format::Narrow<format::F16>(scale * kNvfp4Gain).bits >> 7 & 0xff;
    } else {
      // The first factor takes what lies beyond the normal numbers, which the second must be. Its
      // product is exact, so there is one rounding.
      constexpr int kBias = kIsF16<T> ? 15 : 127;
      const int exponent = decoder.ExponentAt(row, col);
      const int second = min(max(exponent, 1 - kBias), kBias);
      const int rest = exponent - second;
      const int field = which == 0 ? 2 * kBias - 1 + min(max(rest, -13), 1)
                                   : (rest < -13 ? 0 : second + kBias + (rest > 1 ? 1 : 0));
      return field << (kIsF16<T> ? 3 : 0);
    }
  }
};

}  // namespace quantd::cuda
