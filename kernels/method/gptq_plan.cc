#include "kernels/method/gptq_plan.h"

#include <algorithm>

#include "kernels/method/inputs.h"

namespace quantd::method {
namespace {

using format::CeilDiv;
using Phase = GptqTurn::Phase;

// A fifth of a second on two cores.
constexpr int64_t kTurnCost = 20'000'000'000;

}  // namespace

GptqProblem::GptqProblem(const GptqMethod& method, const QuantizedInfo& info)
    : rows(Rows(info.tensor.shape)),
      cols(Cols(info.tensor.shape)),
      group(GroupOf(info.scheme, cols)),
      accumulates(method.activations.has_value()),
      data_dtype(InputOf(method).value_or(Part()).tensor.dtype),
      tokens(method.activations ? Rows(method.activations->shape) : method.tokens.value_or(-1)),
      signed_scales(method.signed_scales.value_or(false)) {
  if (!HasShortBlocks(info.scheme)) return;
  std::ranges::transform(format::Describe(info).parts, draft_bytes.begin(), &Part::bytes);
}

std::vector<std::string> WarningsOf(const GptqProblem& problem, const GptqFindings& findings) {
  std::vector<std::string> warnings;
  if (problem.few_tokens()) {
    warnings.push_back("gptq: " + std::to_string(problem.tokens) + " tokens are too few for " +
                       std::to_string(problem.cols) +
                       " columns, so the result is closer to that of search");
  }
  if (findings.dead > 0) {
    warnings.push_back("gptq: " + std::to_string(findings.dead) + " of the " +
                       std::to_string(problem.cols) +
                       " columns are dead: their input is always 0, so they are only rounded");
  }
  if (findings.indefinite != 0) {
    warnings.emplace_back(
        "gptq: the Hessian is not positive semidefinite, so only its diagonal was used");
  } else if (findings.singular != 0) {
    warnings.emplace_back(
        "gptq: the Hessian is singular, and was damped: some inputs follow from the others");
  }
  return warnings;
}

GptqSchedule::GptqSchedule(const GptqProblem& problem) {
  const int64_t n = problem.rows;
  const int64_t k = problem.cols;
  if (problem.accumulates) {
    // With no tokens, one round clears the sums.
    Add(Phase::kAccumulate, std::max<int64_t>(CeilDiv(problem.tokens, kBatchTokens), 1), k,
        2 * kBatchTokens * k);
  } else {
    Add(Phase::kCheckHessian, 1, k, 500 * k);
  }
  Add(Phase::kWiden, 1, n, 100 * k);
  Add(Phase::kOrder, 1, 1, 1);
  Add(Phase::kPermute, 1, k, 500 * k);
  if (!problem.few_tokens()) Add(Phase::kProbe, 1, k, k * k);
  Add(Phase::kFactor, 1, k, k * k);
  Add(Phase::kSearch, 1, n, 2000 * k);
  Add(Phase::kSweep, kGptqSweeps, format::RoundUp(k, kGptqBlock), 2 * n * k);
}

void GptqSchedule::Add(Phase phase, int64_t rounds, int64_t length, int64_t cost) {
  const int64_t blocks = std::max<int64_t>(kTurnCost / cost / kGptqBlock, 1);
  stretches_.push_back({phase, rounds, length, blocks * kGptqBlock});
}

int64_t GptqSchedule::Stretch::turns_in_round() const { return CeilDiv(length, step); }

int64_t GptqSchedule::count() const {
  int64_t turns = 0;
  for (const Stretch& stretch : stretches_) turns += stretch.rounds * stretch.turns_in_round();
  return turns;
}

GptqTurn GptqSchedule::At(int64_t turn) const {
  for (const Stretch& stretch : stretches_) {
    const int64_t each = stretch.turns_in_round();
    if (turn < stretch.rounds * each) {
      const int64_t begin = turn % each * stretch.step;
      return {stretch.phase, turn / each, begin, std::min(begin + stretch.step, stretch.length)};
    }
    turn -= stretch.rounds * each;
  }
  return {};
}

GptqWorkspace::GptqWorkspace(const GptqProblem& problem, format::ScratchArena& arena)
    : matrix(arena.Scratch<float>(problem.cols * problem.cols)),
      diagonal(arena.Scratch<float>(problem.cols)),
      undamped(arena.Scratch<float>(problem.cols)),
      order(arena.Scratch<int32_t>(problem.cols)),
      weights(arena.Scratch<float>(problem.cols)),
      batch(arena.Scratch<float>(
          problem.accumulates ? std::min(problem.tokens, kBatchTokens) * problem.cols : 0)),
      errors(arena.Scratch<float>(problem.rows * problem.cols)),
      codes(arena.Scratch<uint8_t>(problem.rows * problem.cols)),
      levels(problem.rows * problem.groups(), arena),
      norm(arena.Scratch<double>(1)),
      findings(arena.Scratch<GptqFindings>(1)),
      draft{problem.rows, problem.cols} {
  for (size_t i = 0; i < problem.draft_bytes.size(); ++i) {
    draft.parts.at(i) = arena.Scratch<uint8_t>(problem.draft_bytes.at(i));
  }
}

float Trust(const GptqProblem& problem) {
  if (problem.tokens < 0) return 1;
  const auto tokens = static_cast<float>(problem.tokens);
  return tokens / (tokens + static_cast<float>(problem.cols));
}

}  // namespace quantd::method
