// What a matmul keeps in scratch, apart from partial sums. The same code sizes it.
#pragma once

#include "kernels/cuda/matmul/plan.h"
#include "kernels/ops/int8_layer.h"

namespace quantd::cuda {

struct StagingScratch {
  // Values between tokens.
  int64_t pitch;
  // Null for the plain kernel, which reads the caller's x.
  uint8_t* tokens;
  // Null unless the rows are scaled.
  float* gains;

  StagingScratch(const ops::Dense& dense, const Feed& feed, bool fp8_rows,
                 format::ScratchArena& arena)
      : pitch(format::RoundUp(dense.k, 16)),
        tokens(feed.dtype == DType::kF32
                   ? nullptr
                   : arena.Scratch<uint8_t>(dense.m * feed.terms * pitch * SizeOf(feed.dtype))),
        gains(fp8_rows || (feed.dtype == DType::kF16 && dense.x_dtype != DType::kF16)
                  ? arena.Scratch<float>(dense.m)
                  : nullptr) {}
};

// A backward product's sums, in the order of the weights' inputs. Null if they have none.
inline float* SortedSums(const ops::MatmulTask& task, const MatmulPlan& plan,
                         format::ScratchArena& arena) {
  return task.backward && plan.packed.ordered ? arena.Scratch<float>(task.dense.m * task.dense.n)
                                              : nullptr;
}

// Where the head and the tail of each cut tile meet.
struct CutScratch {
  int tile_words;
  uint64_t* states;
  uint32_t* sums;

  CutScratch(const MatmulPlan& plan, format::ScratchArena& arena)
      : tile_words(plan.teams * plan.tokens * plan.chunks * PackedLayout::kRows),
        states(arena.Scratch<uint64_t>(plan.cut.tiles)),
        sums(arena.Scratch<uint32_t>(int64_t{plan.cut.tiles} * tile_words)) {}
};

// One bit for each of so many columns of x says whether it has an outlier.
using OutlierFlags = uint16_t;
inline constexpr int kFlaggedColumns = 16;

// Each is null unless the layer needs it. ops::HalvesOf takes its own after these.
struct Int8Scratch {
  int8_t* codes = nullptr;
  float* stats = nullptr;
  OutlierFlags* flags = nullptr;

  Int8Scratch(const ops::MatmulTask& task, format::ScratchArena& arena) {
    const ops::Dense& dense = task.dense;
    const bool quantizes = dense.x_dtype != DType::kI8;
    if (quantizes || Int8Pitch(dense.k) != dense.k)
      codes = arena.Scratch<int8_t>(dense.m * Int8Pitch(dense.k));
    if (quantizes) stats = arena.Scratch<float>(dense.m);
    if (ops::ThresholdOf(task) > 0)
      flags = arena.Scratch<OutlierFlags>(format::CeilDiv(dense.k, kFlaggedColumns));
  }
};

}  // namespace quantd::cuda
