#include "kernels/cuda/matmul/layout.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/format/visit.h"

namespace quantd::cuda {
namespace {

using format::Unpacking;
using Form = PackedLayout::Form;

// Sorting the inputs takes time in the square of their number.
constexpr int64_t kMostOrdered = 1 << 20;

// The fewest sets, up to `most`, that 128 values of a stored row need; or 0.
template <class Decoder>
int SetsOf(const Decoder& decoder, int64_t cols, int most) {
  for (int sets = 1; sets <= most; sets *= 2) {
    if (decoder.Regular(PackedLayout::kDepth / sets, cols)) return sets;
  }
  return 0;
}
int SetsOf(const format::GgmlDecoder& decoder, int64_t /*cols*/, int /*most*/) {
  return PackedLayout::kDepth / decoder.codes.layout.span;
}

template <class Decoder>
int BitsOf(const Decoder& decoder) {
  return static_cast<int>(std::bit_ceil<unsigned>(decoder.codes.bits));
}
int BitsOf(const format::GgmlDecoder& decoder) {
  return decoder.codes.layout.high_codes.bits + decoder.codes.layout.codes.bits > 4 ? 8 : 4;
}

template <class Decoder>
bool HasUnpacker(const Decoder& decoder) {
  if constexpr (requires { decoder.Packable(); }) return decoder.Packable();
  return Decoder::kUnpacking != Unpacking::kNone;
}

template <class Decoder>
bool HasTable(const Decoder& /*decoder*/) {
  return Decoder::kUnpacking == Unpacking::kScaledTable;
}
bool HasTable(const format::GgmlDecoder& decoder) {
  return decoder.type == GgmlType::kIq4_Nl || decoder.type == GgmlType::kIq4_Xs;
}

// These set all but the layout's size, or give no bits.
template <class Decoder>
PackedLayout Own(const Decoder& decoder, int64_t cols) {
  const int bits = BitsOf(decoder);
  if (const int sets = SetsOf(decoder, cols, 4); sets > 0)
    return {.bits = bits, .words = sets, .all_tiles = bits == 4};
  if (Decoder::kUnpacking == Unpacking::kScaledTable && bits == 4 && cols % 2 == 0)
    return {.bits = bits, .words = kCutWords, .form = Form::kCut};
  return {};
}

PackedLayout Own(const format::MicroDecoder<4>& decoder, int64_t /*cols*/) {
  return {.bits = 4, .words = kFp4Words, .all_tiles = true, .has_gain = decoder.scales.nv};
}

PackedLayout Own(const format::GgmlDecoder& decoder, int64_t /*cols*/) {
  using Levels = format::GgmlLayout::Levels;
  const Levels levels = decoder.codes.layout.levels;
  if (levels != Levels::kEven)
    return {.bits = 4, .words = levels == Levels::kFp4 ? kFp4Words : 4, .all_tiles = true};
  const GgmlForm form = FormOf(decoder.type);
  return {form.bits, GgmlWords(form.span, form.nested, form.offsets)};
}

template <class Decoder>
PackedLayout Levels(const Decoder& decoder, int64_t cols, bool wide) {
  // A code less its zero point needs five bits.
  const int bits =
      Decoder::kUnpacking == Unpacking::kScaleAndZero ? 8 : std::max(BitsOf(decoder), 4);
  bool offsets = wide || bits == 8;
  if constexpr (std::is_same_v<Decoder, format::GgmlDecoder>)
    offsets |= decoder.codes.layout.has_offsets();
  const int sets = SetsOf(decoder, cols, 8);
  if (sets == 0) return {};
  return {.bits = bits,
          .words = sets * (offsets ? 2 : 1),
          .form = Form::kLevels,
          .has_offsets = offsets};
}

template <class Decoder>
PackedLayout Across(const Decoder& decoder, int64_t cols) {
  // Its one rounding is not that of a product and a sum in f32.
  if (Decoder::kUnpacking == Unpacking::kScaleAndShift) return {};
  if (Decoder::kUnpacking != Unpacking::kScaleAndBias &&
      Decoder::kUnpacking != Unpacking::kScaleAndZero) {
    return Levels(decoder, cols, false);
  }
  const int sets = SetsOf(decoder, cols, 8);
  return {.bits = sets == 0 ? 0 : std::max(BitsOf(decoder), 4), .words = sets};
}

template <class T, class Decoder>
PackedLayout Packing(Decoder decoder, int64_t cols, bool transpose) {
  constexpr bool kWide = std::is_same_v<T, float>;
  bool ordered = false;
  if constexpr (requires { decoder.g_idx; }) {
    if (transpose && cols <= kMostOrdered) ordered = std::exchange(decoder.g_idx, nullptr);
  }
  PackedLayout layout;
  if (HasUnpacker(decoder)) {
    layout = kWide ? Levels(decoder, cols, true)
                   : (transpose ? Own(decoder, cols) : Across(decoder, cols));
  }
  if (layout.bits == 0)
    return {.bits = kWide ? 0 : 16, .form = Form::kValues, .across = !transpose};
  layout.across = !transpose;
  layout.ordered = ordered;
  if (kWide && transpose) {
    layout.short_levels = Decoder::kUnpacking != Unpacking::kScaledTable && layout.words <= 8;
    layout.all_tiles = layout.bits == 4;
  }
  layout.has_ranges = layout.usual() && std::is_same_v<T, format::BF16>;
  if (layout.form == Form::kLevels || HasTable(decoder)) layout.table_entries = 1 << layout.bits;
  return layout;
}

}  // namespace

PackedLayout PackedLayoutOf(const format::Matrix& weights, bool transpose) {
  const auto [thin, thick] = std::minmax(weights.storage.rows, weights.storage.cols);
  // The padding would dwarf a thinner matrix, and TMA counts in 32 bits.
  if (thin < 8 || thick > INT32_MAX / 2) return {};
  if (transpose && std::holds_alternative<Int8>(weights.scheme)) return {};
  const int64_t rows = weights.storage.rows;
  const int64_t cols = weights.storage.cols;
  PackedLayout layout;
  format::VisitDecoder(weights, [&]<class T>(const auto& decoder, T /*tag*/) {
    layout = Packing<T>(decoder, cols, transpose);
  });
  layout.blocks = format::CeilDiv(transpose ? rows : cols, PackedLayout::kRows);
  layout.steps = format::CeilDiv(transpose ? cols : rows, PackedLayout::kDepth);
  return layout;
}

}  // namespace quantd::cuda
