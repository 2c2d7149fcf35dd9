// The memory that the turns of the method `gptq` share. See method/gptq_plan.h for the method.
//
// A *place* is a column's position in the sorted order. Places and rows are padded, with zeros that
// nothing is coupled to, so that the kernels meet no edges.
#pragma once

#include "kernels/ops/task.h"

namespace quantd::cuda {

// A sweep takes so many places in one launch, after one product with all the others.
inline constexpr int kPanel = 256;
// The rows in one of its blocks.
inline constexpr int kSweepRows = 64;
// The places that are factored in one launch.
inline constexpr int kFactorBlock = 128;
// An entry of a factor is at most 1. It is kept, times this, as the sum of two f16.
inline constexpr float kFactorGain = 0x1p12F;

// How many batches of activations one turn sums.
inline int64_t BatchesInTurn(const method::GptqProblem& problem) {
  return problem.cols <= 16384 ? 4 : 1;
}

// The search that makes a draft, whose columns have these weights.
ops::Task DraftTask(const format::Matrix& draft, const void* values, const float* weights);

struct GptqWorkspace {
  GptqWorkspace(const method::GptqProblem& problem, format::ScratchArena& arena);

  int64_t rows;
  int64_t places;
  // [places, places]. Activations are summed into the lower triangle. From there, or from the
  // caller's Hessian, H goes into the upper one, sorted and normalized.
  float* matrix;
  // By column: the diagonal as it was given or summed.
  float* powers;
  // What H is multiplied by, so that its diagonal has a mean of 1.
  double* norm;
  // The column at each place.
  int32_t* order;
  // These four come twice: for the damped H, and then for the probe. Each is factored with its
  // diagonal scaled to 1.
  float* diagonals;
  float* pivots;
  // [column of L, row of L, high and low].
  format::F16* factors;
  // [a block's column, high and low, row, high and low]: what the earlier columns take from it.
  float* products;
  // [j, k]: what the error at place j adds to the value to be rounded at place k. Where the two are
  // in one panel and j comes first in a sweep, that is in `inner` instead, at [j, k % kPanel]. Both
  // lie where the probe's factor was.
  format::F16* couplings;
  format::F16* inner;
  // By column: what a unit of error costs once the others have made up for it.
  float* weights;
  // [column, row].
  float* values;
  // The bits of each row's largest magnitude.
  uint32_t* peaks;
  // [place, row], in a unit that the row's peak sets.
  format::F16* errors;
  // [place in the panel, row], in the same unit.
  float* pulls;
  // [column, row], and not padded.
  uint8_t* codes;
  method::LevelTable levels;
  method::GptqFindings* findings;
  uint8_t* blas;
  format::Storage draft;
  // Scratch for its search.
  uint8_t* drafting;
};

}  // namespace quantd::cuda
