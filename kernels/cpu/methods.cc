// The methods `search` and `gptq`, and ggml's rules, which search too.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "methods.cc"
#include <hwy/foreach_target.h>  // Must come before the headers that it re-includes.

#include "kernels/cpu/encode_inl.h"
#include "kernels/cpu/ggml.h"
#include "kernels/cpu/sweep_inl.h"
#include "kernels/method/draft.h"
#include "kernels/method/search.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {
namespace {

class MethodPasses : public EncodePasses {
 public:
  using EncodePasses::EncodePasses;
  using EncodePasses::ForEach;

  template <class F>
  void ForEach(int64_t count, int64_t values, const F& body) const {
    const int64_t grain = format::CeilDiv(kGrainValues / 8, values);
    threads().ParallelFor(count, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      const F local = body;
      for (int64_t i = begin; i < end; ++i) local(i);
    });
  }

  void Widen(DType dtype, const void* in, int64_t count, float* out) const {
    Widen(dtype, in, 0, count, out, method::kAnyFinite);
  }

  // Reports what is beyond the limit too.
  void Widen(DType dtype, const void* in, int64_t first, int64_t end, float* out,
             float limit) const {
    threads().ParallelFor(end - first, kGrainValues, [&](int64_t from, int64_t to) HWY_ATTR {
      format::VisitFloat(dtype, [&]<class T>(T /*tag*/) HWY_ATTR {
        WidenArray(static_cast<const T*>(in) + first + from, to - from, out + first + from);
      });
      RangeFinder finder;
      finder.Add(out + first + from, to - from);
      if (finder.range().finite() && finder.range().amax() <= limit) return;
      for (int64_t i = first + from; i < first + to; ++i) {
        if (std::abs(out[i]) <= limit) continue;
        fault()->Report(format::Fault::Kind::kNotFinite, i);
        out[i] = 0;
      }
    });
  }
};

void Search(const ops::SearchTask& task, const Context& context) {
  MethodPasses passes(context);
  method::Search(task.values, task.importance, task.signed_scales, task.out, passes);
}

void Ggml(const ops::GgmlTask& task, const Context& context) {
  MethodPasses passes(context);
  const method::GgmlProblem problem =
      method::PoseGgml(task.values, task.importance, task.searches, task.out, passes);
  if (problem.elements > 0)
    EncodeGgml(problem, task.out.storage.part<uint8_t>(0), passes.threads());
}

// Searches the turn's rows, into the draft.
void Draft(const ops::GptqTask& task, const GptqWorkspace& space, const Context& context) {
  const int64_t cols = task.problem.cols;
  const int64_t first = task.turn.begin * cols;
  const int64_t count = task.turn.end * cols - first;
  auto* codes = space.draft.part<uint8_t>(0);
  if (const std::optional<GgmlType> type = GgmlTypeOf(task.out.scheme)) {
    EncodeGgml({*type, method::SearchRuleOf(*type), space.errors + first, count, cols,
                space.weights, context.fault, first},
               codes + first / InfoOf(*type).values * InfoOf(*type).bytes, *context.threads);
  }
  method::VisitMicro(task.out.scheme, [&](const auto& format) HWY_ATTR {
    alignas(format::kAlignment) std::array<uint8_t, format::kAlignment> scratch;
    MethodPasses passes({context.threads, scratch.data(), context.fault});
    const format::MicroScales scales = format.Scales(task.out.dtype, space.draft);
    if (first == 0) format.SetGlobal(space.errors, task.problem.rows * cols, scales, passes);
    passes.ForEach(count / scales.group(), scales.group(),
                   method::SearchMicroGroups{
                       scales, space.errors, {space.weights, cols}, codes, first / scales.group()});
  });
}

void Gptq(const ops::GptqTask& task, const Context& context) {
  using Phase = method::GptqTurn::Phase;
  const method::GptqProblem& problem = task.problem;
  const method::GptqTurn& turn = task.turn;
  format::ScratchArena arena(task.workspace);
  const GptqWorkspace space(problem, arena);
  const Hessian hessian(task, space, context);
  const method::Solution solution{space.draft, space.levels, space.codes};
  const method::Grouping grouping = method::GroupingOf(problem);
  MethodPasses passes(context);
  switch (turn.phase) {
    case Phase::kAccumulate: {
      const int64_t tokens =
          std::min(method::kBatchTokens, problem.tokens - turn.round * method::kBatchTokens);
      if (turn.begin == 0) {
        passes.Widen(problem.data_dtype, task.data, 0, tokens * problem.cols, space.batch,
                     method::kMostActivation);
      }
      hessian.Accumulate(tokens);
      break;
    }
    case Phase::kCheckHessian:
      hessian.Check();
      break;
    case Phase::kWiden:
      passes.Widen(task.out.dtype, task.values, turn.begin * problem.cols, turn.end * problem.cols,
                   space.errors, method::kAnyFinite);
      break;
    case Phase::kOrder:
      hessian.Order();
      break;
    case Phase::kPermute:
      hessian.Permute();
      break;
    case Phase::kProbe:
    case Phase::kFactor:
      hessian.Factor();
      break;
    case Phase::kSearch:
      if (turn.begin == 0) hessian.Weigh();
      if (method::HasShortBlocks(task.out.scheme)) {
        Draft(task, space, context);
        ReadDraft(problem, solution, task.out, turn.begin, turn.end, passes);
        break;
      }
      passes.ForEach((turn.end - turn.begin) * grouping.groups, grouping.size,
                     method::SearchGroups<method::EvenGrid>{
                         {task.out.scheme, task.out.dtype, problem.signed_scales},
                         space.errors,
                         {space.weights, problem.cols},
                         grouping,
                         space.levels,
                         context.fault,
                         turn.begin * grouping.groups});
      break;
    case Phase::kSweep:
      method::VisitGrid(task.out, problem.signed_scales,
                        [&](const auto& grid) HWY_ATTR { Sweep(grid, task, space, context); });
      break;
    case Phase::kStore:
      StoreSolved(problem, solution, task.out, passes);
      break;
  }
  if (task.findings != nullptr) *task.findings = *space.findings;
}

}  // namespace
}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(Search);
HWY_EXPORT(Ggml);
HWY_EXPORT(Gptq);

void Run(const ops::GgmlTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Ggml)(task, context);
}

void Run(const ops::SearchTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Search)(task, context);
}

void Run(const ops::GptqTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Gptq)(task, context);
}

}  // namespace quantd::cpu
#endif
