// The passes that quantize. Highway includes this once for each instruction set.
#if defined(QUANTD_CPU_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_ENCODE_INL_H
#undef QUANTD_CPU_ENCODE_INL_H
#else
#define QUANTD_CPU_ENCODE_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// Values are widened and encoded in runs that stay in the L1 cache.
inline constexpr int64_t kEncodeRun = 2048;
// Values in one thread's piece of a loop: enough to hide the cost of handing it out.
inline constexpr int64_t kGrainValues = 64 * 1024;

// `codes` holds one code in each byte, padded to a multiple of 8.
template <int kBits, bool kHighFirst>
HWY_INLINE void PackCodes(const uint8_t* HWY_RESTRICT codes, int64_t bytes,
                          uint8_t* HWY_RESTRICT out) {
  if constexpr (8 % kBits == 0) {
    constexpr int kPerByte = 8 / kBits;
    for (int64_t i = 0; i < bytes; ++i) {
      uint8_t byte = 0;
      for (int j = 0; j < kPerByte; ++j) {
        byte |= codes[i * kPerByte + j] << (kHighFirst ? 4 - 4 * j : kBits * j);
      }
      out[i] = byte;
    }
  } else {
    for (int64_t octet = 0; octet < bytes / kBits; ++octet) {
      uint64_t word = 0;
      for (int j = 0; j < 8; ++j) word |= uint64_t{codes[octet * 8 + j]} << (kBits * j);
      std::memcpy(out + octet * kBits, &word, kBits);
    }
  }
}

// Quantizes a rectangle of values that share parameters: a span is one row of it.
template <class Encoder, class T>
class SpanEncoder {
 public:
  SpanEncoder(const Encoder& encoder, const T* values, format::Fault* fault)
      : encoder_(encoder), values_(values), fault_(fault) {}

  struct Area {
    int64_t first;
    int64_t length;
    uint8_t* codes;
    bool is_short = false;
    int64_t rows = 1;
    // Between rows, in values and in bytes of codes alike.
    int64_t pitch = 0;
  };

  HWY_INLINE void Encode(int64_t index, const Area& area) {
    RangeFinder finder;
    for (int64_t row = 0; row < area.rows; ++row) {
      for (int64_t at = 0; at < area.length; at += kEncodeRun) {
        const int64_t count = std::min(kEncodeRun, area.length - at);
        WidenArray(values_ + area.first + row * area.pitch + at, count, floats_);
        if constexpr (Encoder::kFilters) {
          for (int64_t i = 0; i < count; ++i) floats_[i] = encoder_.Observe(floats_[i]);
        }
        finder.Add(floats_, count);
      }
    }
    if (!finder.range().finite()) {
      ReportNotFinite(area);
      return;
    }
    const auto params = encoder_.Choose(finder.range(), area.is_short);
    if (!encoder_.Store(index, params)) {
      fault_->Report(format::Fault::Kind::kScaleOverflow, area.first);
    }
    if constexpr (Encoder::kBits > 0) {
      const bool still_widened = area.rows == 1 && area.length <= kEncodeRun && !Encoder::kFilters;
      for (int64_t row = 0; row < area.rows; ++row) {
        for (int64_t at = 0; at < area.length; at += kEncodeRun) {
          const int64_t count = std::min(kEncodeRun, area.length - at);
          const int64_t start = row * area.pitch;
          if (!still_widened) WidenArray(values_ + area.first + start + at, count, floats_);
          EncodeRun(params, count, area.codes + start + at * Encoder::kBits / 8);
        }
      }
    }
  }

 private:
  HWY_INLINE void EncodeRun(const typename Encoder::Params params, int64_t count, uint8_t* out) {
    const Encoder encoder = encoder_;
    for (int64_t i = 0; i < count; ++i) words_[i] = encoder.Encode(floats_[i], params);
    for (int64_t i = count; i % 8 != 0; ++i) words_[i] = encoder.PadCode(params);
    const int64_t padded = format::RoundUp(count, 8);
    // Highway narrows whole vectors; the compiler would leave a short span to scalar code.
    const hn::RebindToSigned<Floats> d;
    const hn::Rebind<uint8_t, Floats> bytes;
    for (int64_t i = 0; i < padded; i += static_cast<int64_t>(hn::Lanes(d))) {
      hn::StoreU(hn::DemoteTo(bytes, hn::LoadU(d, words_ + i)), bytes, codes_ + i);
    }
    PackCodes<Encoder::kBits, Encoder::kHighFirst>(codes_, format::PackedBytes<Encoder>(count),
                                                   out);
  }

  HWY_NOINLINE void ReportNotFinite(const Area& area) const {
    for (int64_t i = 0; i < area.rows * area.length; ++i) {
      const int64_t at = area.first + i / area.length * area.pitch + i % area.length;
      if (!format::IsFinite(format::Widen(values_[at]))) {
        fault_->Report(format::Fault::Kind::kNotFinite, at);
        return;
      }
    }
  }

  Encoder encoder_;
  const T* values_;
  format::Fault* fault_;
  HWY_ALIGN float floats_[kEncodeRun];
  HWY_ALIGN int32_t words_[kEncodeRun] = {};
  HWY_ALIGN uint8_t codes_[kEncodeRun];
};

class EncodePasses : public format::ScratchArena {
 public:
  explicit EncodePasses(const Context& context)
      : ScratchArena(context.scratch), context_(context) {}

  format::Fault* fault() const { return context_.fault; }
  ThreadPool& threads() const { return *context_.threads; }

  template <class F>
  void ForEach(int64_t count, const F& body) const {
    threads().ParallelFor(count, kGrainValues / 8, [&](int64_t begin, int64_t end) HWY_ATTR {
      const F local = body;
      for (int64_t i = begin; i < end; ++i) local(i);
    });
  }

  template <class Encoder, class T>
  void Spans(const Encoder& encoder, const T* values, const format::SpanGrid& grid) const {
    const int64_t grain = format::CeilDiv(kGrainValues, grid.span);
    threads().ParallelFor(grid.count(), grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      SpanEncoder<Encoder, T> worker(encoder, values, fault());
      for (int64_t span = begin; span < end; ++span) {
        const int64_t first = span * grid.span;
        const int64_t length = std::min(grid.span, grid.elements - first);
        worker.Encode(span, {first, length, grid.codes + span * grid.stride, length < grid.span});
      }
    });
  }

  template <class Encoder, class T>
  void Squares(const Encoder& encoder, const T* values, int64_t rows, int64_t cols,
               uint8_t* codes) const {
    constexpr int64_t kSide = format::kSquareSide;
    const int64_t across = format::CeilDiv(cols, kSide);
    const int64_t squares = format::CeilDiv(rows, kSide) * across;
    threads().ParallelFor(squares, 4, [&](int64_t begin, int64_t end) HWY_ATTR {
      SpanEncoder<Encoder, T> worker(encoder, values, fault());
      for (int64_t square = begin; square < end; ++square) {
        const int64_t row = square / across * kSide;
        const int64_t col = square % across * kSide;
        const int64_t first = row * cols + col;
        worker.Encode(square, {first, std::min(kSide, cols - col), codes + first, false,
                               std::min(kSide, rows - row), cols});
      }
    });
  }

 private:
  Context context_;
};

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
