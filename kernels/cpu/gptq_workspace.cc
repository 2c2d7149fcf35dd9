#include "kernels/cpu/gptq_workspace.h"

#include <algorithm>

#include "kernels/cpu/kernels.h"

namespace quantd::cpu {

GptqWorkspace::GptqWorkspace(const method::GptqProblem& problem, format::ScratchArena& arena)
    : matrix(arena.Scratch<float>(problem.cols * problem.cols)),
      diagonal(arena.Scratch<float>(problem.cols)),
      undamped(arena.Scratch<float>(problem.cols)),
      order(arena.Scratch<int32_t>(problem.cols)),
      weights(arena.Scratch<float>(problem.cols)),
      batch(arena.Scratch<float>(
          problem.accumulates ? std::min(problem.tokens, method::kBatchTokens) * problem.cols : 0)),
      errors(arena.Scratch<float>(problem.rows * problem.cols)),
      codes(arena.Scratch<uint8_t>(problem.rows * problem.cols)),
      levels(problem.rows * problem.groups(), arena),
      norm(arena.Scratch<double>(1)),
      findings(arena.Scratch<method::GptqFindings>(1)),
      draft(DraftOf(problem, arena)) {}

method::GptqPlan Sizer::PlanGptq(const method::GptqProblem& problem) const {
  using Phase = method::GptqTurn::Phase;
  // A fifth of a second on two cores.
  constexpr int64_t kTurnCost = 20'000'000'000;
  format::ScratchArena arena;
  const GptqWorkspace sized(problem, arena);
  method::GptqPlan plan(arena.used(), 1);
  // `cost` is in floating-point operations, for each of `length`.
  const auto add = [&](Phase phase, int64_t rounds, int64_t length, int64_t cost) {
    const int64_t blocks = std::max<int64_t>(kTurnCost / cost / kGptqBlock, 1);
    plan.Add(phase, rounds, length, blocks * kGptqBlock);
  };
  const int64_t n = problem.rows;
  const int64_t k = problem.cols;
  if (problem.accumulates) {
    add(Phase::kAccumulate, problem.Rounds(1), k, 2 * method::kBatchTokens * k);
  } else {
    add(Phase::kCheckHessian, 1, k, 500 * k);
  }
  add(Phase::kWiden, 1, n, 100 * k);
  plan.Add(Phase::kOrder);
  add(Phase::kPermute, 1, k, 500 * k);
  if (!problem.few_tokens()) add(Phase::kProbe, 1, k, k * k);
  add(Phase::kFactor, 1, k, k * k);
  add(Phase::kSearch, 1, n, 2000 * k);
  add(Phase::kSweep, method::kGptqSweeps, format::RoundUp(k, kGptqBlock), 2 * n * k);
  return plan;
}

}  // namespace quantd::cpu
