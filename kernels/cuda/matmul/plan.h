// Chooses a matmul's kernel and its launch from the problem and the GPU's properties.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/matmul/layout.h"

namespace quantd::cuda {

// How x reaches the tensor cores.
struct Feed {
  DType dtype = DType::kF32;
  // Rows that add up to one row of x, exactly or to 23 bits. Each is a *token*.
  int terms = 1;
  // Whether a first kernel has to write them.
  bool staged = false;
  // Whether it also puts them in the weights' order.
  bool sorted = false;
};

// A last wave of tiles may leave blocks idle. Those then take the last steps of each of its tiles,
// the *tail*, from the block that has its *head*.
struct Cut {
  // The blocks that run at once, and the tiles of the last wave.
  int wave = 0;
  int tiles = 0;
  // Of a tail.
  int steps = 0;

  // The most that one block takes.
  int tails() const { return static_cast<int>(format::CeilDiv(tiles, wave - tiles)); }
};

struct MatmulPlan {
  enum class Kernel : uint8_t {
    // Packed weights and a few tokens: warps that stream on their own.
    kNarrow,
    // Packed weights, or int8 on both sides: TMA, wgmma and clusters.
    kHopper,
    // The same on any other GPU.
    kPortable,
    // Weights that were packed for the other orientation.
    kBackward,
    // Weights that cannot be packed, without tensor cores.
    kPlain,
  };

  Kernel kernel = Kernel::kPlain;
  // Of one block's tile.
  int tokens = 0;
  // In a block of the portable kernel: the rows of chunks that share one copy of x.
  int chunks = 1;
  // Blocks that share a tile by splitting K. Their sums are added in a fixed order.
  int splits = 1;
  // Depth of the pipeline.
  int stages = 0;
  int shared_bytes = 0;
  Feed feed = {};
  PackedLayout packed = {};
  // In a block of the portable kernel: sets of four warps, each with its own stages and half of K.
  int teams = 1;
  // Whether the sums of FP8 products run on over several steps.
  bool folds = false;
  Cut cut = {};

  // Of x, in a tile.
  int rows() const { return tokens / feed.terms; }
  // The first two kernels add their sums in shared memory; the others leave them in scratch.
  int64_t partial_sums(const ops::Dense& dense) const {
    return kernel == Kernel::kNarrow || kernel == Kernel::kHopper || splits == 1
               ? 0
               : splits * dense.m * format::RoundUp(dense.n, 4);
  }
  int64_t Tiles(const ops::Dense& dense) const {
    return format::CeilDiv(dense.m, rows()) *
           format::CeilDiv(dense.n, int64_t{PackedLayout::kRows} * chunks);
  }
  // Of one step.
  int WeightBytes() const {
    return chunks * (feed.dtype == DType::kI8 ? PackedLayout::kRows * PackedLayout::kDepth
                                              : packed.chunk_bytes());
  }
  int StageBytes() const {
    return WeightBytes() + tokens * PackedLayout::kDepth * static_cast<int>(SizeOf(feed.dtype));
  }
  // How many of its blocks fit a multiprocessor.
  int Resident(const Gpu& gpu) const;
  std::string Name() const;
};

// The tokens of the backward kernel's tile, and the side of the plain kernel's.
inline constexpr int kBackwardTile = 16;
inline constexpr int kPlainTile = 64;
// Of the Hopper kernel: for a team, and for a block.
inline constexpr int kTeamStages = 8;
inline constexpr int kMaxStages = 2 * kTeamStages;

// The widths of the Hopper kernel's tile, and which of them are built.
inline constexpr std::array kHopperTiles = {16, 32, 48, 64, 96, 128, 144, 176, 208, 256};
constexpr bool HasTile(int tokens, bool all_tiles, int bits) {
  // The widest that leaves room for three stages.
  const int widest = bits <= 4 ? 256 : (bits <= 8 ? 208 : 128);
  return all_tiles || tokens == 16 || tokens == 32 || tokens == 64 || tokens == 128 ||
         tokens == widest;
}
// A tensor core cuts its sums toward zero each time, however little it adds. So where registers
// allow, the lesser terms of f32 weights have sums of their own.
QUANTD_HD constexpr bool SumsLesserTerms(int tokens, int terms) {
  return terms > 1 && tokens <= 48;
}
// For bf16 weights that are turned to f16.
constexpr bool HasConvertingTile(int tokens, bool all_tiles) {
  return tokens == 128 || (all_tiles && (tokens == 64 || tokens == 256));
}
constexpr bool HasFp8Tile(int tokens) { return tokens >= 64 && tokens != 208; }
inline constexpr int kWidestFoldingTile = 176;
constexpr bool HasInt8Tile(int tokens) { return tokens != 48 && tokens != 208; }

// The portable kernel's. Factored weights are those with PackedLayout::short_levels.
inline constexpr std::array kPortableTiles = {8, 16, 32, 48, 64, 128};
constexpr bool HasPortableTile(int tokens, int chunks, bool all_tiles, bool int8, bool factored) {
  if (factored) return chunks == 1 && tokens <= 48;
  if (tokens * chunks == 128) return all_tiles && !int8;
  return chunks == 1 && (tokens == 16 || tokens == 64 || (tokens > 16 && (all_tiles || int8)));
}
// How many blocks of one team its registers allow on a multiprocessor.
QUANTD_HD constexpr int PortableBlocks(int tokens, int chunks, bool factored) {
  return tokens * chunks > (factored ? 16 : 64) ? 2 : 3;
}
// It keeps to what the smallest supported GPU allows a block.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// A row of a tile of sums in shared memory. The padding spreads a warp's writes over the banks.
QUANTD_HD constexpr int SumPitch(int chunks) { return chunks * PackedLayout::kRows + 4; }

// With few tokens, unpacking sets the pace, and eight warps cannot hide its latencies. So two teams
// of eight take the stages in turn, and add their sums through this much shared memory.
QUANTD_HD constexpr int UnpackingTeams(int tokens) { return tokens <= 64 ? 2 : 1; }
QUANTD_HD constexpr int TeamSumBytes(int teams, int tokens) {
  return (teams - 1) * tokens * PackedLayout::kRows * 4;
}
// Before the Hopper kernel's stages, which start on 1024 bytes: two for each, and one for splits.
inline constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;
// After its last step, *slots* take the place of the stages. One holds a warp's sums, with this
// many words for a token. Each warp that writes y has one for each other split, or else just one.
inline constexpr int kSlotPitch = 20;
QUANTD_HD constexpr int SlotsOfWarp(int splits) { return splits > 1 ? splits - 1 : 1; }

// A block of the narrow kernel has this many slabs. Each of its warps has two stages, which hold
// the slabs' share of a chunk and then the step's tokens, padded to spread them over the banks.
inline constexpr int kNarrowSlabs = 2;
inline constexpr int kNarrowWarps = 8;
inline constexpr int kNarrowRowBytes = PackedLayout::kDepth * 2 + 16;
QUANTD_HD int NarrowStageBytes(const PackedLayout& layout, int tokens) {
  return layout.chunk_bytes() / 8 * kNarrowSlabs + tokens * kNarrowRowBytes;
}

// Rows of x that go through one of many like sets of weights, and fit one tile.
struct alignas(16) Group {
  int64_t top;
  int32_t rows;
  int32_t number;
};

// They lie in device memory, and the host knows only how many there can be.
struct Groups {
  // What the launch ahead of the matmul does, which tells how long to wait for it.
  enum class Ahead : uint8_t { kWritesX, kWritesGroups, kMultipliesSameX };

  Group* list = nullptr;
  int32_t* count = nullptr;
  int64_t most = 0;
  // From each set's packed bytes and bias to the next one's.
  int64_t stride = 0;
  Ahead ahead = Ahead::kWritesX;
};

// The rows of x come in so many runs of about equal length, each with weights of its own.
using Runs = int64_t;

MatmulPlan PlanMatmul(const Gpu& gpu, const ops::MatmulTask& task);
// `task` is one run. Groups take no narrow kernel, no order, and no sums in scratch.
MatmulPlan PlanGrouped(const Gpu& gpu, const ops::MatmulTask& task, Runs runs);
// All that suit the problem and the GPU, for tests and tuning.
std::vector<MatmulPlan> AllPlans(const Gpu& gpu, const ops::MatmulTask& task);

// An estimate, in clocks. `task` is one of `runs` alike.
double CostOf(const Gpu& gpu, const ops::MatmulTask& task, const MatmulPlan& plan, Runs runs);

// Which kernels of a plan to launch. A benchmark times the first apart.
enum class Phase : uint8_t { kAll, kStaging, kProduct };

int64_t ScratchBytes(const ops::MatmulTask& task, const MatmulPlan& plan);
cudaError_t Run(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context,
                Phase phase = Phase::kAll);

}  // namespace quantd::cuda
