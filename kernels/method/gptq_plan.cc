#include "kernels/method/gptq_plan.h"

#include <algorithm>

#include "kernels/method/inputs.h"

namespace quantd::method {

GptqProblem::GptqProblem(const GptqMethod& method, const QuantizedInfo& info)
    : scheme(info.scheme),
      rows(Rows(info.tensor.shape)),
      cols(Cols(info.tensor.shape)),
      group(GroupOf(info.scheme, cols)),
      accumulates(method.activations.has_value()),
      data_dtype(InputOf(method).value_or(Part()).tensor.dtype),
      tokens(method.activations ? Rows(method.activations->shape) : method.tokens.value_or(-1)),
      signed_scales(method.signed_scales.value_or(true)) {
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

void GptqPlan::Add(GptqTurn::Phase phase, int64_t rounds, int64_t length, int64_t step) {
  stretches_.push_back({phase, rounds, length, step});
}

int64_t GptqPlan::Stretch::turns_in_round() const { return format::CeilDiv(length, step); }

int64_t GptqPlan::count() const {
  int64_t turns = 0;
  for (const Stretch& stretch : stretches_) turns += stretch.rounds * stretch.turns_in_round();
  return turns;
}

GptqTurn GptqPlan::At(int64_t turn) const {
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

format::Storage DraftOf(const GptqProblem& problem, format::ScratchArena& arena) {
  format::Storage draft{problem.rows, problem.cols};
  for (size_t i = 0; i < problem.draft_bytes.size(); ++i) {
    draft.parts.at(i) = arena.Scratch<uint8_t>(problem.draft_bytes.at(i));
  }
  return draft;
}

float Trust(const GptqProblem& problem) {
  if (problem.tokens < 0) return 1;
  const auto tokens = static_cast<float>(problem.tokens);
  return tokens / (tokens + static_cast<float>(problem.cols));
}

}  // namespace quantd::method
