// Decodes a run of one row. Highway includes this once for each instruction set.
#if defined(QUANTD_CPU_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_DECODE_INL_H
#undef QUANTD_CPU_DECODE_INL_H
#else
#define QUANTD_CPU_DECODE_INL_H
#endif

#include <algorithm>
#include <optional>

#include "kernels/cpu/ggml.h"
#include "kernels/cpu/simd_inl.h"
#include "kernels/format/visit.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

inline constexpr int64_t kDecodeRun = 1024;

// `count` is a multiple of 8.
template <int kBits, bool kHighFirst = false>
HWY_INLINE void UnpackOctets(const uint8_t* HWY_RESTRICT in, int64_t count,
                             uint8_t* HWY_RESTRICT out) {
  constexpr uint8_t kMask = (1U << kBits) - 1;
  if constexpr (8 % kBits == 0) {
    constexpr int kPerByte = 8 / kBits;
    for (int64_t i = 0; i < count / kPerByte; ++i) {
      for (int j = 0; j < kPerByte; ++j) {
        out[i * kPerByte + j] = in[i] >> (kHighFirst ? 4 - 4 * j : kBits * j) & kMask;
      }
    }
  } else {
    for (int64_t octet = 0; octet < count / 8; ++octet) {
      uint64_t word = 0;
      for (int j = 0; j < kBits; ++j) word |= uint64_t{in[octet * kBits + j]} << (8 * j);
      for (int j = 0; j < 8; ++j) out[octet * 8 + j] = word >> (kBits * j) & kMask;
    }
  }
}

// Gives each of `count` codes a byte.
HWY_NOINLINE inline void Unpack(const format::CodeStream& codes, int64_t row, int64_t col,
                                int64_t count, uint8_t* out) {
  const auto position = [&](int64_t i) { return row * codes.row_bits + (col + i) * codes.bits; };
  int64_t i = 0;
  for (; i < count && position(i) % 8 != 0; ++i) out[i] = codes.At(row, col + i);
  const uint8_t* in = codes.base + position(i) / 8;
  const int64_t bulk = (count - i) / 8 * 8;
  if (codes.high_first) {
    UnpackOctets<4, true>(in, bulk, out + i);
  } else {
    format::VisitWidth<2, 3, 4, 5, 6, 8>(
        codes.bits, [&]<int kBits>() HWY_ATTR { UnpackOctets<kBits>(in, bulk, out + i); });
  }
  for (i += bulk; i < count; ++i) out[i] = codes.At(row, col + i);
}

// The codes as a stream, if they are stored as one.
inline std::optional<format::CodeStream> AsStream(const format::CodeStream& codes) { return codes; }
inline std::optional<format::CodeStream> AsStream(const format::Int4Codes& codes) {
  if (codes.packing != format::Int4Packing::kCompressedTensors) return std::nullopt;
  return format::CodeStream{reinterpret_cast<const uint8_t*>(codes.words), codes.pitch * 32, 4};
}

HWY_NOINLINE inline void Unpack(const format::Int4Codes& codes, int64_t row, int64_t col,
                                int64_t count, uint8_t* out) {
  if (const auto stream = AsStream(codes)) {
    Unpack(*stream, row, col, count, out);
    return;
  }
  for (int64_t i = 0; i < count; ++i) out[i] = codes.At(row, col + i);
}

// The compiler would look a table up one value at a time.
HWY_INLINE void DecodeTableStep(const format::BlockwiseDecoder& decoder, const uint8_t* codes,
                                int64_t count, float absmax, float* out) {
  const Floats d;
  const hn::RebindToSigned<Floats> words;
  const hn::Rebind<uint8_t, Floats> bytes;
  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    const auto index = hn::PromoteTo(words, hn::LoadU(bytes, codes + i));
    const auto entries = decoder.codes.bits == 4 ? Lookup16(decoder.values, index)
                                                 : hn::GatherIndex(d, decoder.values, index);
    hn::StoreU(hn::Mul(entries, hn::Set(d, absmax)), d, out + i);
  }
}

// Writes up to kDecodeRun values, not yet rounded to the tensor's type.
template <class Decoder>
HWY_NOINLINE void DecodeRun(const Decoder decoder, int64_t row, int64_t col, int64_t count,
                            float* HWY_RESTRICT out) {
  // A fixed length lets the compiler emit whole vectors with no loop around them.
  constexpr int64_t kStep = 32;
  HWY_ALIGN uint8_t codes[kDecodeRun];
  Unpack(decoder.codes, row, col, count, codes);
  for (int64_t i = 0; i < count;) {
    const auto params = decoder.ParamsAt(row, col + i);
    const int64_t end = i + std::min(count - i, decoder.SpanLeft(row, col + i));
    for (; i + kStep <= end; i += kStep) {
      if constexpr (std::is_same_v<Decoder, format::BlockwiseDecoder>) {
        DecodeTableStep(decoder, codes + i, kStep, params.absmax, out + i);
      } else {
        for (int64_t j = 0; j < kStep; ++j) out[i + j] = decoder.Value(codes[i + j], params);
      }
    }
    if constexpr (std::is_same_v<Decoder, format::MicroDecoder<4>>) {
      for (; i + kStep / 2 <= end; i += kStep / 2) {
        for (int64_t j = 0; j < kStep / 2; ++j) out[i + j] = decoder.Value(codes[i + j], params);
      }
    }
    for (; i < end; ++i) out[i] = decoder.Value(codes[i], params);
  }
}

HWY_INLINE void DecodeRun(const format::GgmlDecoder& decoder, int64_t row, int64_t col,
                          int64_t count, float* out) {
  DecodeGgml(decoder, row, col, count, out);
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
