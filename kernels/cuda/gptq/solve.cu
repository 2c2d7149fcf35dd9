// Runs a turn of the method `gptq`, and chooses the scales.
#include "kernels/cuda/gptq/turn.cuh"
#include "kernels/cuda/method_passes.cuh"
#include "kernels/method/draft.h"
#include "kernels/method/search.h"

namespace quantd::cuda {
namespace {

constexpr int kTile = kSweepRows;

// Widens and transposes a tile of the values, and finds each row's peak.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    TransposeKernel(const T* __restrict__ values, int64_t rows, int64_t cols, uint32_t across,
                    const GptqWorkspace space, Fault* fault) {
  constexpr int kStride = kBlockThreads / kTile;
  __shared__ float tile[kTile][kTile + 1];
  const int64_t top = int64_t{blockIdx.x / across} * kTile;
  const int64_t left = int64_t{blockIdx.x % across} * kTile;
  const int minor = threadIdx.x % kTile;
  const int major = threadIdx.x / kTile;
#pragma unroll
  for (int i = 0; i < kTile; i += kStride) {
    const int64_t row = top + major + i;
    tile[major + i][minor] =
        row < rows && left + minor < cols ? format::Widen(values[row * cols + left + minor]) : 0;
  }
  __syncthreads();
  float peak = 0;
#pragma unroll 4
  for (int i = major; i < kTile && left + i < cols; i += kStride) {
    const float x = tile[minor][i];
    if (!format::IsFinite(x))
      fault->Report(Fault::Kind::kNotFinite, (top + minor) * cols + left + i);
    space.values[(left + i) * space.rows + top + minor] = format::IsFinite(x) ? x : 0;
    peak = fmaxf(peak, fabsf(x));
  }
  format::AtomicMax(space.peaks + top + minor, __float_as_uint(peak));
}

// A ForEach body, for each place.
struct WeighColumn {
  GptqWorkspace space;
  int64_t cols;

  __device__ void operator()(int64_t place) const {
    const float pivot = space.findings->indefinite != 0 ? 1 : space.pivots[place];
    const float weight = pivot * space.diagonals[place] / space.diagonals[cols - 1];
    space.weights[space.order[place]] = weight;
  }
};

// A ForEach body, for each of the levels. Neighbours take the same group of their rows.
struct SearchColumns {
  method::EvenGrid grid;
  GptqWorkspace space;
  method::Grouping grouping;
  Fault* fault;

  __device__ void operator()(int64_t place) const {
    const int64_t row = place % grouping.rows;
    const int64_t col = place / grouping.rows * grouping.size;
    const method::Group group{space.values + col * space.rows + row, space.weights + col,
                              grouping.size, space.rows};
    const method::Level level = method::GroupSearch(grid, group).Run();
    if (!grid.Holds(level))
      fault->Report(Fault::Kind::kScaleOverflow, row * grouping.groups * grouping.size + col);
    SetLevel(space.levels, place, level);
  }
};

// A ForEach body, for one step.
struct CopyFindings {
  const method::GptqFindings* from;
  method::GptqFindings* to;

  __device__ void operator()(int64_t /*step*/) const { *to = *from; }
};

void Prepare(const Turn& turn) {
  const method::GptqProblem& problem = turn.task.problem;
  const GptqWorkspace& space = turn.space;
  const int64_t across = format::CeilDiv(problem.cols, kTile);
  turn.launcher.ForEach(problem.cols, WeighColumn{space, problem.cols});
  turn.launcher.ForEach(space.rows, format::Clear<uint32_t>{space.peaks});
  format::VisitFloat(turn.task.out.dtype, [&]<class T>(T /*tag*/) {
    turn.launcher.Launch(TransposeKernel<T>, {space.rows / kTile * across},
                         static_cast<const T*>(turn.task.values), problem.rows, problem.cols,
                         static_cast<uint32_t>(across), space, turn.launcher.fault());
  });
}

method::Solution SolutionIn(const GptqWorkspace& space) {
  return {space.draft, space.levels, space.codes};
}

void ChooseLevels(const Turn& turn, const Context& context, MethodPasses& passes) {
  const ops::GptqTask& task = turn.task;
  const method::GptqProblem& problem = task.problem;
  const GptqWorkspace& space = turn.space;
  Prepare(turn);
  if (method::HasShortBlocks(problem.scheme)) {
    const format::Matrix draft{problem.scheme, task.out.dtype, space.draft};
    passes.Note(Run(std::vector{DraftTask(draft, task.values, space.weights)},
                    {context.gpu, context.stream, space.drafting, context.fault}));
    ReadDraft(problem, SolutionIn(space), task.out, 0, problem.rows, passes);
  } else {
    const method::EvenGrid grid(problem.scheme, task.out.dtype, problem.signed_scales);
    const method::Grouping grouping = method::GroupingOf(problem);
    passes.ForEach(grouping.count(), grouping.size,
                   SearchColumns{grid, space, grouping, context.fault});
  }
}

}  // namespace

cudaError_t Run(const ops::GptqTask& task, const Context& context) {
  using Phase = method::GptqTurn::Phase;
  const method::GptqProblem& problem = task.problem;
  format::ScratchArena arena(task.workspace);
  const GptqWorkspace space(problem, arena);
  MethodPasses passes(context);
  passes.Note(context.blas->Bind(context.stream, space.blas));
  const Turn turn{task, space, passes, *context.blas};
  switch (task.turn.phase) {
    case Phase::kAccumulate:
      Accumulate(turn);
      break;
    case Phase::kFactor:
      if (task.turn.begin == 0 && !problem.accumulates) CheckHessian(turn);
      if (task.turn.begin == 0) Sort(turn);
      Factor(turn);
      break;
    case Phase::kSweep:
      if (task.turn.begin == 0) ChooseLevels(turn, context, passes);
      Sweep(turn);
      break;
    case Phase::kStore:
      StoreSolved(problem, SolutionIn(space), task.out, passes);
      break;
    default:
      return cudaErrorInvalidValue;
  }
  if (task.findings != nullptr) passes.ForEach(1, CopyFindings{space.findings, task.findings});
  return passes.error();
}

}  // namespace quantd::cuda
