// The layout that a PrepackTask writes. Nothing here touches a device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/format/storage.h"

namespace quantd::cuda {

// The weights, seen as [N, K], are cut into chunks of kRows outputs by kDepth inputs, and a row of
// chunks is contiguous. A chunk holds:
//
//   codes    [8 slabs of 16 rows][bits / 2 pieces][32 lanes][16 bytes]
//   params   [words][8 slabs][8 groups of 4 lanes][the group's 2 rows], one word each
//
// A lane's codes are those of its tensor-core A fragments, in order, and placed within each word
// as its unpacker likes. So a chunk is one linear copy, and no lane needs another's codes.
//
// Weights that are stored `across`, as [K, N], have parameters for each input. Their params are
// [words][8 fragments][4 lanes][the lane's 4 inputs].
struct PackedLayout {
  static constexpr int kRows = 128;
  static constexpr int kDepth = 128;

  // Which family of unpackers reads it.
  enum class Form : uint8_t {
    // The format's own arithmetic.
    kOwn,
    // table[code] * scale + offset in f32, which most formats can be brought to.
    kLevels,
    // A 4-bit table whose blocks run on from one row into the next.
    kCut,
    // No codes, but the 16-bit values themselves.
    kValues,
  };

  // What follows the chunks. After it come any table, ranges, order and homes.
  struct Trailer {
    // With `has_gain`, what the sums are multiplied by.
    float gain;
    // With `ordered`, set if the groups differ in size, so that codes lie beside other groups'
    // sets.
    uint32_t uneven;
    // With `has_gain`, any `global_scale`, from which the values can be had exactly.
    float global;
    uint32_t unused;
  };

  // 2, 4, 8 or 16, and for two of ggml's types 6: other widths are widened. 0 if the weights cannot
  // be packed.
  int bits = 0;
  // Of each row's parameters in a chunk. In most formats a word is a *set*: all that a run of codes
  // needs.
  int words = 0;
  int64_t blocks = 0;
  int64_t steps = 0;
  Form form = Form::kOwn;
  bool across = false;
  // Whether a set of kLevels has a second word, its offset.
  bool has_offsets = false;
  // Whether the kernels have all their tiles. To save time in the build, few formats do.
  bool all_tiles = false;
  bool has_gain = false;
  // Whether each output's largest magnitude is kept, with which bf16 can be scaled to fit f16.
  bool has_ranges = false;
  // Whether the codes' inputs are sorted by `g_idx`. The sets lie as they would without it.
  bool ordered = false;
  // Whether f32 weights have levels that are exact in bf16, and one set for each 32 inputs or more.
  bool short_levels = false;
  // How many values a lane looks codes up in: 0, 16 or 256.
  int table_entries = 0;

  // Which of a slab's rows a group of lanes has. In this order, a lane ends up with four adjacent
  // outputs when its warp transposes the sums.
  QUANTD_HD static int RowInSlab(int group, int second) {
    return group / 2 * 4 + second * 2 + group % 2;
  }

  // Whether the format's main unpacker reads it, which every kernel has.
  QUANTD_HD bool usual() const { return form == Form::kOwn && !across; }
  QUANTD_HD int code_bytes() const { return kRows * kDepth * bits / 8; }
  QUANTD_HD int chunk_bytes() const { return code_bytes() + kRows * 4 * words; }
  QUANTD_HD int64_t trailer_offset() const { return blocks * steps * chunk_bytes(); }
  QUANTD_HD int64_t table_offset() const { return trailer_offset() + int64_t{sizeof(Trailer)}; }
  QUANTD_HD int64_t ranges_offset() const {
    return table_offset() + (form == Form::kLevels ? 4 << bits : 0);
  }
  QUANTD_HD int64_t order_offset() const {
    return ranges_offset() + (has_ranges ? 4 * blocks * kRows : 0);
  }
  // Each position's column, or -1.
  template <class Byte>
  QUANTD_HD auto* order(Byte* packed) const {
    using Column = std::conditional_t<std::is_const_v<Byte>, const int32_t, int32_t>;
    return reinterpret_cast<Column*>(packed + order_offset());
  }
  // For each position, one that has its group's set.
  template <class Byte>
  QUANTD_HD auto* homes(Byte* packed) const {
    return order(packed) + steps * kDepth;
  }
  int64_t bytes() const {
    return bits == 0 ? 0 : order_offset() + (ordered ? 2 * 4 * steps * kDepth : 0);
  }
};

// See block_unpackers.cuh.
inline constexpr int kFp4Words = 2;
// NVFP4 is unpacked to its codes times their e4m3 scales, over this.
inline constexpr float kNvfp4Gain = 128;
constexpr int GgmlWords(int span, bool nested, bool offsets) {
  return (nested ? 1 + 32 / span : 2) + (offsets ? (nested ? 1 : 2) : 0);
}
// See fragment_unpackers.cuh.
inline constexpr int kCutWords = 6;

// Which unpacker a type with even levels has. Some share one that is wider than they are.
struct GgmlForm {
  int bits;
  int span;
  bool nested;
  bool offsets;
};
constexpr GgmlForm FormOf(GgmlType type) {
  using enum GgmlType;
  if (type == kQ4_0) return {4, 32, false, false};
  if (type == kQ2_K || type == kQ3_K) return {4, 16, true, true};
  if (type == kQ4_K || type == kQ5_K) return {type == kQ4_K ? 4 : 6, 32, true, true};
  return type == kQ6_K ? GgmlForm{6, 16, true, false} : GgmlForm{8, 32, false, true};
}

PackedLayout PackedLayoutOf(const format::Matrix& weights, bool transpose);

// The int8 kernels read rows that start on 16 bytes. Where they do not, a PrepackTask pads them.
inline int64_t Int8Pitch(int64_t k) { return format::RoundUp(k, 16); }

}  // namespace quantd::cuda
