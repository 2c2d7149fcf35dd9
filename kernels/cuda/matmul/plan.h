// Chooses a matmul's kernel and its launch from the problem alone. Nothing here touches a device.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cuda/kernels.h"

namespace quantd::cuda {

// The layout that a PrepackTask writes. The weights [N, K] are cut into chunks of kRows outputs by
// kDepth inputs, padded with zeros, and a row of chunks is contiguous. A chunk holds:
//
//   codes    [8 slabs of 16 rows][bits / 2 pieces][32 lanes][16 bytes]
//   params   [words][8 slabs][8 groups of 4 lanes][the group's 2 rows], one word each
//
// A lane's codes are those of its tensor-core A fragments, in order, and placed within each word
// as its unpacker likes. So a chunk is one linear copy, and no lane needs another's codes.
struct PackedLayout {
  static constexpr int kRows = 128;
  static constexpr int kDepth = 128;

  // 2, 4 or 8, and for two of ggml's types 6: other widths are widened. 0 if the weights cannot be
  // packed.
  int bits = 0;
  // Of each row's parameters in a chunk, up to 4. In most formats a word is a *set*: all that a run
  // of codes needs.
  int words = 0;
  int64_t blocks = 0;
  int64_t steps = 0;
  // Whether the Hopper kernel has its two widest tiles. To save time in the build, few formats do.
  bool wide_tiles = false;
  // Whether a float follows the chunks, by which the sums are multiplied.
  bool has_gain = false;

  // Which of a slab's rows a group of lanes has. In this order, a lane ends up with four adjacent
  // outputs when its warp transposes the sums.
  QUANTD_HD static int RowInSlab(int group, int second) {
    return group / 2 * 4 + second * 2 + group % 2;
  }

  QUANTD_HD int code_bytes() const { return kRows * kDepth * bits / 8; }
  QUANTD_HD int chunk_bytes() const { return code_bytes() + kRows * 4 * words; }
  QUANTD_HD int64_t gain_offset() const { return blocks * steps * chunk_bytes(); }
  int64_t bytes() const { return gain_offset() + (has_gain ? 4 : 0); }
};

// See block_unpackers.cuh.
inline constexpr int kFp4Words = 2;
// NVFP4 is unpacked to its codes times their e4m3 scales, over this.
inline constexpr float kNvfp4Gain = 128;
constexpr int GgmlWords(int span, bool nested, bool offsets) {
  return (nested ? 1 + 32 / span : 2) + (offsets ? (nested ? 1 : 2) : 0);
}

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

PackedLayout PackedLayoutOf(const format::Matrix& weights);

struct MatmulPlan {
  enum class Kernel : uint8_t {
    // Packed weights and a few rows of x: warps that stream on their own.
    kNarrow,
    // Packed weights, or int8 on both sides: TMA, wgmma and clusters.
    kHopper,
    // Packed weights on any other GPU.
    kPacked,
    // Weights as they are stored, in any format and either orientation, through shared memory.
    kGeneral,
    // Where either side is f32, or the two sides' types differ.
    kF32,
  };

  Kernel kernel = Kernel::kF32;
  // Rows of x in one block's tile.
  int tokens = 0;
  // Blocks that share a tile by splitting K; in the narrow kernel, warps. Their sums are added in a
  // fixed order.
  int splits = 1;
  // Depth of the Hopper kernel's pipeline.
  int stages = 0;
  PackedLayout packed;

  // The first two kernels add their sums in shared memory; the others leave them in scratch.
  int64_t partial_sums(const ops::Dense& dense) const {
    return kernel == Kernel::kNarrow || kernel == Kernel::kHopper || splits == 1
               ? 0
               : splits * dense.m * dense.n;
  }
};

// The side of the tile of the kernels that read weights as they are stored.
inline constexpr int kPlainTile = 64;
// The widths of the Hopper kernel's tile.
inline constexpr std::array kHopperTiles = {16, 32, 64, 128, 192, 256};
constexpr bool HasTile(int tokens, bool wide_tiles) { return tokens <= 128 || wide_tiles; }
inline constexpr int kMaxStages = 8;
// The Hopper kernel keeps a copy of an 8-bit codebook for each lane.
inline constexpr int kWideTableBytes = 256 * 32 * 4;

// With few tokens, unpacking sets the pace, and eight warps cannot hide its latencies. So two teams
// of eight take the stages in turn, and add their sums through this much shared memory.
QUANTD_HD constexpr int UnpackingTeams(int tokens) { return tokens <= 64 ? 2 : 1; }
QUANTD_HD constexpr int TeamSumBytes(int teams, int tokens) {
  return (teams - 1) * tokens * PackedLayout::kRows * 4;
}

// A block of the narrow kernel has this many slabs. Each of its warps has two stages, which hold
// the slabs' share of a chunk and then the step's rows of x, padded to spread them over the banks.
inline constexpr int kNarrowSlabs = 2;
inline constexpr int kNarrowWarps = 8;
inline constexpr int kNarrowRowBytes = PackedLayout::kDepth * 2 + 16;
QUANTD_HD int NarrowStageBytes(const PackedLayout& layout, int m) {
  return layout.chunk_bytes() / 8 * kNarrowSlabs + m * kNarrowRowBytes;
}

MatmulPlan PlanMatmul(const Gpu& gpu, const ops::MatmulTask& task);

// The plans among which PlanMatmul chooses, or none if one does not suit the problem or the GPU.
std::optional<MatmulPlan> NarrowPlan(const Gpu& gpu, const ops::MatmulTask& task);
std::optional<MatmulPlan> HopperPlan(const Gpu& gpu, const ops::MatmulTask& task, int tokens,
                                     int splits);

// Runs a given plan, for tests and tuning.
cudaError_t Run(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context);

}  // namespace quantd::cuda
