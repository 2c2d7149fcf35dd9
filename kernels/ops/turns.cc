#include "kernels/ops/turns.h"

#include "kernels/ops/definitions/quantize.h"

namespace quantd::ops {

using Phase = method::GptqTurn::Phase;

Turns::Turns(const Operation& operation, const Sizer& sizer) {
  const auto* gptq = std::get_if<GptqMethod>(&MethodOf(operation));
  if (gptq == nullptr) return;
  const method::GptqProblem problem(*gptq, Subject(operation));
  gptq_ = {std::get<QuantizeOp>(operation), problem, sizer.PlanGptq(problem)};
}

const Turns::Solve& Turns::solve() const {
  if (!gptq_) throw std::logic_error("the operation has no turns");
  return *gptq_;
}

std::optional<int64_t> Turns::BatchOf(int64_t turn) const {
  const method::GptqTurn chosen = solve().plan.At(turn);
  return chosen.phase == Phase::kAccumulate ? std::optional(chosen.round) : std::nullopt;
}

Watched Turns::WatchedBy(int64_t turn) const {
  if (const std::optional<int64_t> batch = BatchOf(turn)) {
    return {"activations", *batch * BatchUnits() * method::kBatchTokens * solve().problem.cols,
            "is NaN, infinite or beyond 2^40"};
  }
  const Phase phase = solve().plan.At(turn).phase;
  return {phase == Phase::kCheckHessian || phase == Phase::kFactor ? "hessian" : "values"};
}

Task Turns::TaskOf(int64_t turn, const Bindings& at, void* note) const {
  const QuantizedInfo& info = solve().op.info;
  GptqTask task = GptqTaskOf(solve().op, {info.scheme, info.tensor.dtype, {}}, at);
  task.turn = solve().plan.At(turn);
  if (turn + 1 == count()) task.findings = static_cast<method::GptqFindings*>(note);
  return task;
}

std::vector<std::string> Turns::Warnings(const uint8_t* note) const {
  return method::WarningsOf(solve().problem, format::LoadAligned<method::GptqFindings>(note));
}

}  // namespace quantd::ops
