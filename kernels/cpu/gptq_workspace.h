// The memory that the turns of the method `gptq` share.
#pragma once

#include "kernels/method/gptq_plan.h"

namespace quantd::cpu {

// Turns start at multiples of this.
inline constexpr int64_t kGptqBlock = 128;

struct GptqWorkspace {
  GptqWorkspace(const method::GptqProblem& problem, format::ScratchArena& arena);

  // [K, K]. Activations are summed into the lower triangle. From there, or from the caller's
  // Hessian, H goes into the upper one, sorted and damped. L then takes the lower and the diagonal.
  float* matrix;
  // The diagonal of that H, and the one for the probe.
  float* diagonal;
  float* undamped;
  // The column at each place of the order.
  int32_t* order;
  // By column: what a unit of error costs once the others have made up for it.
  float* weights;
  // One batch of activations.
  float* batch;
  // First the values, [N, K]. From the first sweep on, their errors, in the sweeps' own order.
  float* errors;
  // [column, N].
  uint8_t* codes;
  method::LevelTable levels;
  // What H is multiplied by, so that its diagonal has a mean of 1.
  double* norm;
  method::GptqFindings* findings;
  format::Storage draft;
};

}  // namespace quantd::cpu
