// The vocabulary in which each format states its arithmetic, once, for every backend.
//
// A format is `Format<S> : S`, for a scheme S of scheme.h, in a file of its own in schemes/:
//
//   Layout LayoutOf(tensor)            its parts and units; throws for a tensor that cannot have it
//   Quantize(values, storage, passes)  its own rule for choosing codes; none if it is only read
//   Decoder<T>(storage)                or else Dequantize(storage, values, passes), and no matmul
//
// and, where it needs them:
//
//   Validate(), ValidateWritable(tensor)                  checks of the parameters
//   kCheckedPart, ValidateContent(tensor, offset, bytes)  for a part that kernels use as indices
//   Tables()                           plain data, of which Storage::tables then has a copy
//
// Quantize and Dequantize call a backend's *passes*, which run in order:
//
//   Scratch<U>(n)                      n uninitialized values that last until the task ends
//   ForEach(n, f)                      f(i) for each i below n, in any order
//   Spans(encoder, values, grid)       reduces each span to a Range, then encodes and packs it
//   Squares(encoder, values, rows, cols, codes)   the same for squares, one byte to a code
//   Decode(decoder, rows, cols, out)   writes every decoded value
//   fault()                            where to report bad input
//
// A backend may also have Nest, which does the work of several passes in no more scratch.
//
// An *encoder* derives from EncoderDefaults and has:
//
//   kBits                              width of a code; 0 only measures
//   Params Choose(Range, bool short_span)
//   bool Store(span, Params)           writes the parameters; false if they overflow their type
//   uint32_t Encode(float, Params)
//
// A *decoder* has:
//
//   codes                              At(row, col), and Octet(row, col) for 8 codes, low first
//   Params ParamsAt(row, col)
//   int64_t SpanLeft(row, col)         how many values from here on share those parameters
//   bool Regular(multiple, cols)       whether parameters change only at multiples of `multiple`
//   float Value(code, Params)          the value, before its last rounding to the tensor's type
//   kUnpacking                         see Unpacking; Packable(), if it has that, can deny it
#pragma once

#include <cstdint>

#include "kernels/format/fault.h"
#include "kernels/format/rounding.h"
#include "kernels/format/storage.h"

namespace quantd::format {

template <class S>
struct Format;

// The side of a square in the Squares pass.
inline constexpr int64_t kSquareSide = 128;

// The arithmetic by which a GPU's fastest matmuls turn a code and one word of parameters into a
// value. Each has an unpacker in kernels/cuda/matmul. With kNone, the values are packed.
enum class Unpacking : uint8_t {
  kNone,
  // code * scale + bias, rounded to the tensor's type at each step.
  kScaleAndBias,
  // code * scale + shift, both f16, rounded once.
  kScaleAndShift,
  // (code - zero) * scale, for 4 bits.
  kScaleAndZero,
  // table[code] * absmax.
  kScaledTable,
  // e4m3(code) * scale.
  kScaledE4M3,
  // e2m1(code) * scale.
  kScaledE2M1,
  // One of several, by the type's layout.
  kGgml,
};

// The extremes of a span. -0 orders below +0, so that no order of reduction changes a bit, and a
// NaN among the values makes one of the two a NaN.
struct Range {
  float lo = 0;
  float hi = 0;

  QUANTD_HD bool finite() const { return IsFinite(lo) && IsFinite(hi); }
  QUANTD_HD float amax() const { return Max(fabsf(lo), fabsf(hi)); }
};

// `elements` contiguous values cut into spans, of which the last may be short.
struct SpanGrid {
  int64_t elements = 0;
  int64_t span = 1;
  uint8_t* codes = nullptr;
  // Bytes from one span's codes to the next's.
  int64_t stride = 0;

  QUANTD_HD int64_t count() const { return CeilDiv(elements, span); }
};

struct EncoderDefaults {
  // Whether the first of two 4-bit codes takes the high nibble.
  static constexpr bool kHighFirst = false;
  // A span's codes are padded to a multiple of kPadBits with the code PadCode().
  static constexpr int kPadBits = 8;
  // Whether the range is taken over Observe(x) and not over x.
  static constexpr bool kFilters = false;
  // The values that a GPU's thread takes of a short span. At any width, 32 codes are whole words.
  static constexpr int kRun = 32;
  // Whether spans are always whole, densely packed, and a power of two from kRun to 128 long.
  static constexpr bool kShortSpansOnly = false;
  // Whether spans often are. The others are rows, for which one kernel is enough.
  static constexpr bool kShortSpans = false;

  template <class Params>
  QUANTD_HD static uint32_t PadCode(const Params& /*params*/) {
    return 0;
  }
};

template <class Encoder>
QUANTD_HD int64_t PackedBytes(int64_t codes) {
  return RoundUp(codes * Encoder::kBits, Encoder::kPadBits) / 8;
}

// Calls `f.operator()<bits>()`, where `bits` is one of kWidths.
template <int... kWidths, class F>
void VisitWidth(int bits, const F& f) {
  ((bits == kWidths ? f.template operator()<kWidths>() : void()), ...);
}

template <class U>
QUANTD_HD U SwapNibbles(U word) {
  constexpr auto kLow = static_cast<U>(0x0f0f0f0f0f0f0f0fULL);
  return static_cast<U>((word & kLow) << 4 | (word >> 4 & kLow));
}

// Codes in a little-endian bit stream. Rows need not start on a byte.
struct CodeStream {
  const uint8_t* base = nullptr;
  int64_t row_bits = 0;
  int bits = 8;
  bool high_first = false;

  QUANTD_HD uint32_t At(int64_t row, int64_t col) const {
    const int64_t position = row * row_bits + col * bits;
    const int shift = static_cast<int>(position & 7) ^ (high_first ? 4 : 0);
    uint32_t window = base[position >> 3];
    if (shift + bits > 8) window |= uint32_t{base[(position >> 3) + 1]} << 8;
    return window >> shift & ((1U << bits) - 1);
  }

#ifdef __CUDACC__
  // Reads whole aligned words, and only those that hold a wanted bit. Bits above the eighth code
  // are unspecified.
  __device__ __forceinline__ uint64_t Octet(int64_t row, int64_t col) const {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(base) & 3);
    const int64_t position = row * row_bits + col * bits + skew * 8;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(base - skew) + (position >> 5);
    const int shift = static_cast<int>(position & 31);
    const int end = shift + 8 * bits;
    uint32_t first = __ldg(words);
    uint32_t second = end > 32 ? __ldg(words + 1) : 0;
    const uint32_t third = end > 64 ? __ldg(words + 2) : 0;
    if (high_first) {
      first = SwapNibbles(first);
      second = SwapNibbles(second);
    }
    return uint64_t{__funnelshift_r(second, third, shift)} << 32 |
           __funnelshift_r(first, second, shift);
  }
#endif
};

// A ForEach body that clears an array.
template <class U>
struct Clear {
  U* array;
  QUANTD_HD void operator()(int64_t i) const { array[i] = 0; }
};

// Passes that run nothing, for sizing scratch.
struct DryPasses : ScratchArena {
  static void ForEach(const auto&... /*unused*/) {}
  static void Spans(const auto&... /*unused*/) {}
  static void Squares(const auto&... /*unused*/) {}
  static void Widen(const auto&... /*unused*/) {}
  static Fault* fault() { return nullptr; }
};

}  // namespace quantd::format
