#include "kernels/cuda/gptq/workspace.h"

#include "kernels/cuda/kernels.h"

namespace quantd::cuda {

using format::F16;

ops::Task DraftTask(const format::Matrix& draft, const void* values, const float* weights) {
  const method::Importance importance{weights, DType::kF32, draft.storage.cols};
  if (GgmlTypeOf(draft.scheme)) return ops::GgmlTask{draft, values, importance, true};
  return ops::SearchTask{draft, values, importance};
}

GptqWorkspace::GptqWorkspace(const method::GptqProblem& problem, format::ScratchArena& arena)
    : rows(format::RoundUp(problem.rows, kSweepRows)),
      places(format::RoundUp(problem.cols, kPanel)),
      matrix(arena.Scratch<float>(places * places)),
      powers(arena.Scratch<float>(problem.cols)),
      norm(arena.Scratch<double>(1)),
      order(arena.Scratch<int32_t>(places)),
      diagonals(arena.Scratch<float>(2 * places)),
      pivots(arena.Scratch<float>(2 * places)),
      factors(arena.Scratch<F16>(4 * places * places)),
      products(arena.Scratch<float>(8 * places * kFactorBlock)),
      couplings(factors == nullptr ? nullptr : factors + 2 * places * places),
      inner(factors == nullptr ? nullptr : couplings + places * places),
      weights(arena.Scratch<float>(problem.cols)),
      values(arena.Scratch<float>(problem.cols * rows)),
      peaks(arena.Scratch<uint32_t>(rows)),
      errors(arena.Scratch<F16>(places * rows)),
      pulls(arena.Scratch<float>(kPanel * rows)),
      codes(arena.Scratch<uint8_t>(problem.cols * problem.rows)),
      levels(problem.rows * problem.groups(), arena),
      findings(arena.Scratch<method::GptqFindings>(1)),
      blas(arena.Scratch<uint8_t>(Blas::kScratchBytes)),
      draft(DraftOf(problem, arena)),
      drafting(
          arena.Scratch<uint8_t>(method::HasShortBlocks(problem.scheme)
                                     ? Sizer({}).ScratchBytes(DraftTask(
                                           {problem.scheme, DType::kF32, draft}, nullptr, nullptr))
                                     : 0)) {}

method::GptqPlan Sizer::PlanGptq(const method::GptqProblem& problem) const {
  using Phase = method::GptqTurn::Phase;
  // In operations of the tensor cores: 20 ms on an H100.
  constexpr int64_t kTurnCost = 10'000'000'000'000;
  format::ScratchArena arena;
  const GptqWorkspace space(problem, arena);
  const int64_t k = space.places;
  const auto places_in_turn = [](int64_t cost) {
    return std::max<int64_t>(kTurnCost / cost / kPanel, 1) * kPanel;
  };
  method::GptqPlan plan(arena.used(), BatchesInTurn(problem));
  if (problem.accumulates) plan.Add(Phase::kAccumulate, problem.Rounds(plan.batches()));
  plan.Add(Phase::kFactor, 1, k, places_in_turn(4 * k * k));
  plan.Add(Phase::kSweep, 1, method::kGptqSweeps * k, places_in_turn(2 * space.rows * k));
  return plan;
}

}  // namespace quantd::cuda
