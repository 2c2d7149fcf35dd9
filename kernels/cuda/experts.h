// The plan of a layer of experts. Its rows are sorted by expert, and each of its matmuls is then
// one launch for all of them.
#pragma once

#include "kernels/cuda/matmul/plan.h"

namespace quantd::cuda {

// A *choice* is one entry of the task's `numbers`. There is a sorted row for each, and those of
// other blocks' experts come last and go unused.
struct ExpertsPlan {
  struct Layer {
    ops::MatmulTask task;
    MatmulPlan plan;
    Groups groups;
  };

  // Each matmul takes its own scratch from what this leaves of `arena`.
  ExpertsPlan(const Gpu& gpu, const ops::ExpertsTask& task, format::ScratchArena& arena);

  int64_t choices;
  // Each choice's sorted row, or -1.
  int32_t* places;
  // Both have the type of x.
  uint8_t* x;
  uint8_t* y;
  std::vector<Layer> layers;
  // Comes before the last layer.
  ops::ActivateTask activate;
};

class Launcher;

// Fills the plan's places, x and groups, and reports a number that is no expert's.
void SortRows(const ops::ExpertsTask& task, const ExpertsPlan& plan, Launcher& launcher);

}  // namespace quantd::cuda
