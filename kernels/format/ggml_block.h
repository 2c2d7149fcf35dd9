// The blocks of ggml's types. One table says where each keeps its numbers.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "quantd/format/ggml_type.h"
#include "quantd/format/numeric.h"

namespace quantd::format {

// Some bits of each of a list of numbers. Consecutive numbers lie in consecutive bytes for `plane`
// bytes, and then take the next bits of the same bytes, until those are full.
struct BitPlanes {
  int offset = 0;
  // 0 if there is no such field.
  int bits = 0;
  int plane = 1;
  // The lowest of a number's bits that it holds.
  int shift = 0;

  QUANTD_HD int plane_log2() const {
#ifdef __CUDA_ARCH__
    return __ffs(plane) - 1;
#else
    return __builtin_ctz(plane);
#endif
  }

  // Where number i lies in a block. Bytes with a sign are offset by 128.
  QUANTD_HD int ByteOf(int i) const {
    return offset + ((i >> plane_log2()) * bits >> 3 << plane_log2()) + (i & (plane - 1));
  }
  QUANTD_HD int BitOf(int i) const { return (i >> plane_log2()) * bits & 7; }
  QUANTD_HD constexpr uint32_t flip() const { return bits == 8 ? 0x80 : 0; }
  QUANTD_HD constexpr uint32_t mask() const { return (1U << bits) - 1; }

  QUANTD_HD uint32_t At(const uint8_t* block, int i) const {
    if (bits == 0) return 0;
    if (bits != 6) return ((block[ByteOf(i)] ^ flip()) >> BitOf(i) & mask()) << shift;
    // See PlaneCodec.
    const uint32_t own = block[offset + i / 8 * 4 + i % 4];
    const uint32_t shared = block[offset + 8 + i % 4];
    return i % 8 < 4 ? own & 63 : (shared >> (i / 8 * 4) & 15) | own >> 6 << 4;
  }
};

struct GgmlLayout {
  // What a code q stands for, before it is scaled.
  enum class Levels : uint8_t { kEven, kIq4, kFp4 };

  int values = 0;
  int bytes = 0;
  // Values in a sub-block, which has one scale and one offset.
  int span = 32;
  // The places of two f16, or -1. In MXFP4 the first is a byte, an exponent.
  int d = 0;
  int dmin = -1;
  BitPlanes codes = {};
  BitPlanes high_codes = {};
  // For even levels, the code of 0. Where that is 128, codes are stored with a sign.
  int zero = 0;
  // The list of the sub-blocks' s, and then of their t, if there is a `dmin`.
  BitPlanes scales = {};
  BitPlanes high_scales = {};
  int scale_zero = 0;
  Levels levels = Levels::kEven;

  QUANTD_HD constexpr int spans() const { return values / span; }
  QUANTD_HD constexpr bool nested() const { return values > span; }
  QUANTD_HD constexpr bool has_offsets() const { return dmin >= 0; }
  QUANTD_HD constexpr int top_code() const { return (1 << (codes.bits + high_codes.bits)) - 1; }
  QUANTD_HD constexpr int top_scale() const { return (1 << (scales.bits + high_scales.bits)) - 1; }
  // llama.cpp's kernels cannot negate -128, so Q8_0 has no code 0.
  QUANTD_HD constexpr int least_code() const { return zero == 128 ? 1 : 0; }
};

constexpr GgmlLayout LayoutOf(GgmlType type) {
  using enum GgmlType;
  using enum GgmlLayout::Levels;
  const int values = InfoOf(type).values;
  const int bytes = InfoOf(type).bytes;
  // clang-format off
  switch (type) {
    //                                  span  d  dmin  codes        high codes      zero scales        high scales
    case kQ4_0:   return {values, bytes, 32,   0, -1, { 2, 4, 16}, {},               8};
    case kQ4_1:   return {values, bytes, 32,   0,  2, { 4, 4, 16}};
    case kQ5_0:   return {values, bytes, 32,   0, -1, { 6, 4, 16}, {  2, 1,  1, 4}, 16};
    case kQ5_1:   return {values, bytes, 32,   0,  2, { 8, 4, 16}, {  4, 1,  1, 4}};
    case kQ8_0:   return {values, bytes, 32,   0, -1, { 2, 8,  1}, {},             128};
    case kQ2_K:   return {values, bytes, 16,  80, 82, {16, 2, 32}, {},               0, {  0, 4, 16}};
    case kQ3_K:   return {values, bytes, 16, 108, -1, {32, 2, 32}, {  0, 1, 32, 2},  4, { 96, 4,  8}, {104, 2, 4, 4}, 32};
    case kQ4_K:   return {values, bytes, 32,   0,  2, {16, 4, 32}, {},               0, {  4, 6}};
    case kQ5_K:   return {values, bytes, 32,   0,  2, {48, 4, 32}, { 16, 1, 32, 4},  0, {  4, 6}};
    case kQ6_K:   return {values, bytes, 16, 208, -1, { 0, 4, 64}, {128, 2, 32, 4}, 32, {192, 8,  1}, {},            128};
    case kIq4_Nl: return {values, bytes, 32,   0, -1, { 2, 4, 16}, {},               0, {},           {},              0, kIq4};
    case kIq4_Xs: return {values, bytes, 32,   0, -1, { 8, 4, 16}, {},               0, {  4, 4,  1}, {  2, 2, 1, 4}, 32, kIq4};
    case kMxfp4:  return {values, bytes, 32,   0, -1, { 1, 4, 16}, {},               0, {},           {},              0, kFp4};
  }
  // clang-format on
  return {};
}

// The value of a 4-bit code whose levels are not even. Each table is 16 signed bytes.
QUANTD_HD constexpr float TableLevel(GgmlLayout::Levels levels, uint32_t code) {
  const bool iq4 = levels == GgmlLayout::Levels::kIq4;
  // -127 -104 -83 -65 -49 -35 -22 -10, and 0 1 2 3 4 6 8 12.
  const uint64_t low = iq4 ? 0xf6eaddcfbfad9881 : 0x0c08060403020100;
  // 1 13 25 38 53 69 89 113, and 0 -1 -2 -3 -4 -6 -8 -12.
  const uint64_t high = iq4 ? 0x7159453526190d01 : 0xf4f8fafcfdfeff00;
  return static_cast<int8_t>((code < 8 ? low : high) >> (code % 8 * 8));
}

// MXFP4's scale, 2^(byte - 128).
QUANTD_HD float HalfPower(uint32_t byte) {
  return BitCast<float>(byte < 2 ? 0x200000U << byte : (byte - 1) << 23);
}

// A block with a byte for each number. A value is Scale(i) * level - Offset(i).
struct GgmlBlock {
  // As they are stored, but widened. In Q4_1 and Q5_1, `dmin` is the stored minimum, negated.
  float d = 0;
  float dmin = 0;
  // Each sub-block's s, and then each one's t.
  uint8_t scales[32];
  uint8_t codes[256];

  QUANTD_HD float Scale(const GgmlLayout& layout, int i) const {
    return layout.nested() ? d * static_cast<float>(scales[i] - layout.scale_zero) : d;
  }
  QUANTD_HD float Offset(const GgmlLayout& layout, int i) const {
    if (!layout.has_offsets()) return 0;
    return layout.nested() ? dmin * static_cast<float>(scales[layout.spans() + i]) : dmin;
  }
};

// Moves `count` numbers between a block's bytes and a byte each. Fields that hold higher bits come
// after the one that holds the lowest. Bytes with a sign are offset by 128.
template <BitPlanes kField, int kCount>
struct PlaneCodec {
  static constexpr int kDepth = kField.bits == 0 ? 1 : 8 / kField.bits;
  static constexpr int kRuns = kField.bits == 0 ? 0 : kCount / (kDepth * kField.plane);
  // Where a plane is wide enough, eight bytes are worked on as one word.
  using Word = std::conditional_t<kField.plane % 8 == 0, uint64_t, uint8_t>;
  static constexpr int kWidth = sizeof(Word);
  static constexpr auto kOnes = static_cast<Word>(0x0101010101010101);
  static constexpr Word kMask = ((1 << kField.bits) - 1) * kOnes;
  static constexpr Word kFlip = (kField.bits == 8 ? 0x80 : 0) * kOnes;

  QUANTD_HD static void Read(const uint8_t* __restrict block, uint8_t* __restrict numbers) {
    for (int run = 0; run < kRuns; ++run) {
      for (int layer = 0; layer < kDepth; ++layer) {
        for (int i = 0; i < kField.plane; i += kWidth) {
          uint8_t* at = numbers + (run * kDepth + layer) * kField.plane + i;
          const Word stored = Load(block + kField.offset + run * kField.plane + i) ^ kFlip;
          const Word bits = (stored >> (layer * kField.bits) & kMask) << kField.shift;
          Store(kField.shift == 0 ? bits : Load(at) | bits, at);
        }
      }
    }
  }

  QUANTD_HD static void Write(const uint8_t* __restrict numbers, uint8_t* __restrict block) {
    for (int run = 0; run < kRuns; ++run) {
      for (int i = 0; i < kField.plane; i += kWidth) {
        Word stored = 0;
        for (int layer = 0; layer < kDepth; ++layer) {
          const Word word = Load(numbers + (run * kDepth + layer) * kField.plane + i);
          stored |= (word >> kField.shift & kMask) << (layer * kField.bits);
        }
        Store(stored ^ kFlip, block + kField.offset + run * kField.plane + i);
      }
    }
  }

 private:
  QUANTD_HD static Word Load(const uint8_t* at) {
    Word word;
    memcpy(&word, at, kWidth);
    return word;
  }
  QUANTD_HD static void Store(Word word, uint8_t* at) { memcpy(at, &word, kWidth); }
};

// Q4_K and Q5_K give the first four s and t a byte each. The others' low bits share the last four
// bytes, and their high bits fill the first eight.
template <BitPlanes kField, int kCount>
  requires(kField.bits == 6)
struct PlaneCodec<kField, kCount> {
  QUANTD_HD static void Read(const uint8_t* block, uint8_t* numbers) {
    const uint8_t* bytes = block + kField.offset;
    for (int i = 0; i < 8; ++i) {
      const int at = i / 4 * 8 + i % 4;
      numbers[at] = bytes[i] & 63;
      numbers[at + 4] = (bytes[8 + i % 4] >> (i / 4 * 4) & 15) | bytes[i] >> 6 << 4;
    }
  }

  QUANTD_HD static void Write(const uint8_t* numbers, uint8_t* block) {
    uint8_t* bytes = block + kField.offset;
    for (int i = 0; i < 8; ++i) {
      const int at = i / 4 * 8 + i % 4;
      bytes[i] = numbers[at] | numbers[at + 4] >> 4 << 6;
    }
    for (int i = 0; i < 4; ++i) bytes[8 + i] = (numbers[4 + i] & 15) | numbers[12 + i] << 4;
  }
};

template <GgmlType kType>
struct GgmlCodec {
  static constexpr GgmlLayout kLayout = LayoutOf(kType);
  static constexpr int kScales = kLayout.spans() * (kLayout.has_offsets() ? 2 : 1);
  static constexpr uint16_t kOffsetSign = kLayout.nested() ? 0 : 0x8000;

  QUANTD_HD static void Unpack(const uint8_t* bytes, GgmlBlock& block) {
    block.d = kType == GgmlType::kMxfp4 ? HalfPower(bytes[0]) : Widen(HalfAt(bytes + kLayout.d, 0));
    if constexpr (kLayout.has_offsets())
      block.dmin = Widen(HalfAt(bytes + kLayout.dmin, kOffsetSign));
    PlaneCodec<kLayout.codes, kLayout.values>::Read(bytes, block.codes);
    PlaneCodec<kLayout.high_codes, kLayout.values>::Read(bytes, block.codes);
    PlaneCodec<kLayout.scales, kScales>::Read(bytes, block.scales);
    PlaneCodec<kLayout.high_scales, kScales>::Read(bytes, block.scales);
  }

  QUANTD_HD static void Pack(const GgmlBlock& block, uint8_t* bytes) {
    if constexpr (kType == GgmlType::kMxfp4) {
      const auto bits = BitCast<uint32_t>(block.d);
      bytes[0] = bits < 0x800000 ? bits >> 22 : (bits >> 23) + 1;
    } else {
      PutHalf(block.d, 0, bytes + kLayout.d);
    }
    if constexpr (kLayout.has_offsets()) PutHalf(block.dmin, kOffsetSign, bytes + kLayout.dmin);
    PlaneCodec<kLayout.codes, kLayout.values>::Write(block.codes, bytes);
    PlaneCodec<kLayout.high_codes, kLayout.values>::Write(block.codes, bytes);
    PlaneCodec<kLayout.scales, kScales>::Write(block.scales, bytes);
    PlaneCodec<kLayout.high_scales, kScales>::Write(block.scales, bytes);
  }

 private:
  QUANTD_HD static F16 HalfAt(const uint8_t* at, uint16_t flip) {
    return {static_cast<uint16_t>((at[0] | at[1] << 8) ^ flip)};
  }
  // Not byte by byte: CUDA 13.0's assembler would store the half's value as an integer.
  QUANTD_HD static void PutHalf(float x, uint16_t flip, uint8_t* at) {
    StoreAligned(at, static_cast<uint16_t>(Narrow<F16>(x).bits ^ flip));
  }
};

// Calls `f(GgmlCodec<type>())`. Being constexpr, it serves host code and device code alike.
template <size_t kIndex = 0, class F>
constexpr void VisitGgml(GgmlType type, const F& f) {
  if constexpr (kIndex < kGgmlTypes.size()) {
    constexpr GgmlType kType = kGgmlTypes[kIndex].type;
    type == kType ? f(GgmlCodec<kType>()) : VisitGgml<kIndex + 1>(type, f);
  }
}

QUANTD_HD void UnpackGgml(GgmlType type, const uint8_t* bytes, GgmlBlock& block) {
  VisitGgml(type, [&](auto codec) { codec.Unpack(bytes, block); });
}
QUANTD_HD void PackGgml(GgmlType type, const GgmlBlock& block, uint8_t* bytes) {
  VisitGgml(type, [&](auto codec) { codec.Pack(block, bytes); });
}

}  // namespace quantd::format
