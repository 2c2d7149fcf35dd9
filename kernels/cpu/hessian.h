// The phases of the method `gptq` that work on the Hessian alone. See method/gptq_plan.h.
#pragma once

#include "kernels/cpu/blas.h"
#include "kernels/cpu/gptq_workspace.h"
#include "kernels/cpu/kernels.h"

namespace quantd::cpu {

class Hessian {
 public:
  Hessian(const ops::GptqTask& task, const GptqWorkspace& space, const Context& context)
      : task_(task),
        space_(space),
        context_(context),
        cols_(task.problem.cols),
        matrix_{space.matrix, cols_} {}

  // Each does the task's turn. The batch must have been widened.
  void Accumulate(int64_t tokens) const;
  void Check() const;
  void Order() const;
  void Permute() const;
  void Factor() const;
  // Sets the columns' weights, once it is factored.
  void Weigh() const;

  // The whole square of H that starts at place `first` of the diagonal.
  void CopySquare(int64_t first, int64_t size, Panel out) const;

 private:
  // As it was given or summed.
  float Entry(int64_t row, int64_t col) const;
  bool probing() const { return task_.turn.phase == method::GptqTurn::Phase::kProbe; }
  // False if a pivot is too small: H is singular, or if this is no probe, indefinite.
  bool FactorSquare(int64_t first, int64_t size, Panel square) const;

  const ops::GptqTask& task_;
  const GptqWorkspace& space_;
  const Context& context_;
  int64_t cols_;
  Panel matrix_;
};

}  // namespace quantd::cpu
