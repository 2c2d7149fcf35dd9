// The sweeps. Each rounds every value plus its *pull*: the others' errors times their couplings.
//
// A product gives the pulls from outside a panel. Within it, a *solver* thread takes one row
// through steps of 16 places. Each value waits for the one before, so the solvers do little else:
// *helper* warps fetch the next step's inputs, and pass the errors of earlier steps on to it.
#include <mma.h>

#include "kernels/cuda/gptq/turn.cuh"
#include "kernels/method/draft.h"

namespace quantd::cuda {
namespace {

constexpr int kStep = 16;
constexpr int kSteps = kPanel / kStep;
constexpr int kHelpers = kSweepRows / 16 * kWarp;
// The solvers pass a step's errors on to the next one themselves. So the helpers need only those
// from this place on.
constexpr int kFar = 2 * kStep;
// The paddings spread rows over the banks.
constexpr int kErrorPitch = kSweepRows + 8;
constexpr int kPullPitch = kSweepRows + 4;

struct StepInputs {
  float pulls[kStep][kPullPitch];
  float values[kStep][kSweepRows];
  // Scales, zeros and biases.
  float levels[3][kStep][kSweepRows];
  // From each of the step's places: to those of the next step, and then to its own.
  float couplings[kStep][2 * kStep];
};

struct alignas(32) SweepShared {
  StepInputs inputs[2];
  __half errors[kPanel - kFar][kErrorPitch];
  // For two steps: the couplings to their places.
  __half couplings[2][kPanel - kFar][kStep];
  // Of each place.
  int cols[kPanel];
  int groups[kPanel];
};
static_assert(sizeof(SweepShared) <= 99 << 10, "what sm_86 and sm_89 have");

struct Panel {
  GptqWorkspace space;
  int64_t rows;
  int cols;
  int group;
  int first;
  // Whether the space has pulls, and whether to write the codes.
  bool pulled;
  bool final;
};

// Notes where a place's inputs lie, and starts them toward L2: a step is too short to wait for
// more.
__device__ __forceinline__ void Locate(const Panel& panel, SweepShared& shared, int k) {
  constexpr int kLine = 128;
  const GptqWorkspace& space = panel.space;
  const int col = shared.cols[k] = space.order[panel.first + k];
  const int group = shared.groups[k] = col / panel.group;
#pragma unroll
  for (int i = 0; i < kSweepRows; i += kLine / sizeof(float)) {
    const int64_t row = int64_t{blockIdx.x} * kSweepRows + i;
    const int64_t at = group * panel.rows + min(row, panel.rows - 1);
    Prefetch(space.values + col * space.rows + row);
    Prefetch(space.levels.scales + at);
    Prefetch(space.levels.zeros + at);
    Prefetch(space.levels.biases + at);
  }
  constexpr int kInLine = kLine / sizeof(format::F16);
  Prefetch(space.inner + (panel.first + k) * kPanel + blockIdx.x * kInLine % kPanel);
}

// Starts to copy a step's values and levels, and the couplings for the step after it.
__device__ __forceinline__ void Request(const Panel& panel, SweepShared& shared, int step) {
  const GptqWorkspace& space = panel.space;
  const int helper = threadIdx.x - kSweepRows;
  const int64_t top = int64_t{blockIdx.x} * kSweepRows;
  StepInputs& in = shared.inputs[step % 2];
  const std::array levels = {space.levels.scales, space.levels.zeros, space.levels.biases};
  const int row = helper % (kSweepRows / 4) * 4;
#pragma unroll
  for (int n = 0; n < kStep * kSweepRows / 4; n += kHelpers) {
    const int i = (n + helper) / (kSweepRows / 4);
    CopyAsync(SharedAddress(&in.values[i][row]),
              space.values + shared.cols[step * kStep + i] * space.rows + top + row);
    const int64_t start = shared.groups[step * kStep + i] * panel.rows;
    if (panel.rows % 4 == 0) {
      const int64_t at = start + min(top + row, panel.rows - 4);
#pragma unroll
      for (int kind = 0; kind < 3; ++kind)
        CopyAsync(SharedAddress(&in.levels[kind][i][row]), levels[kind] + at);
    } else {
#pragma unroll 1
      for (int j = row; j < row + 4; ++j) {
        const int64_t at = start + min(top + j, panel.rows - 1);
#pragma unroll
        for (int kind = 0; kind < 3; ++kind)
          CopyFloatAsync(SharedAddress(&in.levels[kind][i][j]), levels[kind] + at);
      }
    }
  }
  const int next = step - 1;
  for (int j = next * kStep + kFar + helper / 2; j < kPanel && next >= 0; j += kHelpers / 2) {
    CopyAsync(SharedAddress(&shared.couplings[next % 2][j - kFar][helper % 2 * 8]),
              space.inner + (panel.first + j) * kPanel + next * kStep + helper % 2 * 8);
  }
  CommitCopies();
}

// Fills a step's inputs, while the solvers are in the step before it. A warp takes 16 rows.
__device__ __forceinline__ void Help(const Panel& panel, SweepShared& shared, int step) {
  namespace wmma = nvcuda::wmma;
  const GptqWorkspace& space = panel.space;
  const int helper = threadIdx.x - kSweepRows;
  const int left = helper / kWarp * 16;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> outer;
  wmma::fill_fragment(outer, 0);
  if (panel.pulled) {
    const float* pulls = space.pulls + step * kStep * space.rows + blockIdx.x * kSweepRows + left;
    wmma::load_matrix_sync(outer, pulls, space.rows, wmma::mem_row_major);
  }
  static_assert(kHelpers * 4 == 2 * kStep * kStep);
  const auto near = format::LoadAligned<format::Vector<format::F16, 4>>(
      space.inner + (panel.first + step * kStep + helper / 8) * kPanel +
      max((step - 1) * kStep + helper % 8 * 4, 0));
  Request(panel, shared, step);

  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::fill_fragment(sums, 0);
#pragma unroll 2
  for (int j = step * kStep; j < kPanel - kFar; j += kStep) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::col_major> couplings;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major> errors;
    wmma::load_matrix_sync(couplings, shared.couplings[step % 2][j], kStep);
    wmma::load_matrix_sync(errors, &shared.errors[j][left], kErrorPitch);
    wmma::mma_sync(sums, couplings, errors, sums);
  }
#pragma unroll
  for (int i = 0; i < sums.num_elements; ++i) sums.x[i] += outer.x[i];
  StepInputs& in = shared.inputs[step % 2];
  wmma::store_matrix_sync(&in.pulls[0][left], sums, kPullPitch, wmma::mem_row_major);
  format::StoreAligned(
      &in.couplings[helper / 8][helper % 8 * 4],
      float4{Widen(near.at[0]), Widen(near.at[1]), Widen(near.at[2]), Widen(near.at[3])});
  AwaitCopies<0>();
}

// With no branch, across which the assembler would not order the code.
__device__ __forceinline__ void StoreByteIf(bool wanted, uint8_t* global, uint32_t byte) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2; }" ::"r"(wanted ? 1 : 0),
      "l"(global), "r"(byte));
}

// What a solver needs for one place.
struct PlaceInputs {
  float value;
  method::Level level;
  int col;

  __device__ __forceinline__ static PlaceInputs Load(const SweepShared& shared, int step, int i) {
    const StepInputs& in = shared.inputs[step % 2];
    const int row = threadIdx.x;
    return {in.values[i][row],
            {in.levels[0][i][row], in.levels[1][i][row], in.levels[2][i][row]},
            shared.cols[step * kStep + i]};
  }
  __device__ __forceinline__ float inverse() const {
    const bool zero = !(fabsf(level.scale) > 0x1p-126F);
    return Reciprocal(zero ? 1 : level.scale) * (zero ? 0.0F : 1.0F);
  }
};

// `pulls` has the next step's, and then this one's. Errors count in `unit`s, or 1 / `gain`.
template <class Grid>
__device__ __forceinline__ void Solve(const Grid& grid, const Panel& panel, SweepShared& shared,
                                      int step, float unit, float gain, float (&pulls)[2 * kStep]) {
  const GptqWorkspace& space = panel.space;
  const int mine = threadIdx.x;
  const StepInputs& in = shared.inputs[step % 2];
#pragma unroll
  for (int i = 0; i < kStep; ++i) {
    pulls[kStep + i] = pulls[i] + in.pulls[i][mine];
    pulls[i] = 0;
  }
  const int first = panel.first + step * kStep;
  const int64_t row = int64_t{blockIdx.x} * kSweepRows + mine;
  const int stored = panel.final && row < panel.rows ? panel.cols - first : 0;
  format::F16* out = space.errors + (first + kStep - 1) * space.rows + row;
  PlaceInputs now = PlaceInputs::Load(shared, step, kStep - 1);
  PlaceInputs next = PlaceInputs::Load(shared, step, kStep - 2);
  float inverse = now.inverse();
#pragma unroll
  for (int i = kStep - 1; i >= 0; --i, out -= space.rows) {
    const PlaceInputs later = PlaceInputs::Load(shared, step, max(i - 2, 0));
    const auto couplings = format::LoadAligned<format::Vector<float, 2 * kStep>>(in.couplings[i]);
    // Keeps these loads from sinking far into the chain.
    __syncwarp();
    const float code = grid.Code(fmaf(pulls[kStep + i], unit, now.value), now.level, inverse);
    const float error = (now.value - grid.Value(code, now.level)) * gain;
#pragma unroll
    for (int k = kStep + i - 1; k >= 0; --k) pulls[k] = fmaf(couplings.at[k], error, pulls[k]);
    const __half kept = __float2half_rn(format::Clamp(error, -65504, 65504));
    *out = {__half_as_ushort(kept)};
    if (step * kStep >= kFar) shared.errors[step * kStep - kFar + i][mine] = kept;
    StoreByteIf(i < stored, space.codes + now.col * panel.rows + row, grid.Stored(code));
    now = next;
    next = later;
    inverse = now.inverse();
  }
}

template <class Grid>
__global__ void __launch_bounds__(kSweepRows + kHelpers, 2)
    SweepKernel(const __grid_constant__ Grid grid, const __grid_constant__ Panel panel) {
  extern __shared__ __align__(32) uint8_t sweep_bytes[];
  auto& shared = *reinterpret_cast<SweepShared*>(sweep_bytes);
  const uint32_t peak = panel.space.peaks[blockIdx.x * kSweepRows + threadIdx.x % kSweepRows];
  for (int i = threadIdx.x; i < kPanel; i += kSweepRows + kHelpers)
    Locate(panel, shared, kPanel - 1 - i);
  // A power of two, that brings the row's errors into the middle of f16's range.
  const float unit = fmaxf(__uint_as_float(peak & format::kExponentBits), 0x1p-100F) * 0x1p-8F;
  const float gain = 1 / unit;
  float pulls[2 * kStep] = {};
#pragma unroll 1
  for (int step = kSteps; step >= 0; --step) {
    __syncthreads();
    if (threadIdx.x >= kSweepRows) {
      if (step > 0) Help(panel, shared, step - 1);
    } else if (step < kSteps) {
      Solve(grid, panel, shared, step, unit, gain, pulls);
    }
  }
}

}  // namespace

void Sweep(const Turn& turn) {
  const GptqWorkspace& space = turn.space;
  const method::GptqProblem& problem = turn.task.problem;
  for (int64_t done = turn.task.turn.begin; done < turn.task.turn.end; done += kPanel) {
    const int64_t round = done / space.places;
    const int64_t first = space.places - kPanel - done % space.places;
    if (done % space.places == 0) Couple(turn, round);
    // In the first sweep, only the places that it has passed have errors.
    const int64_t from = round == 0 ? first + kPanel : 0;
    if (from < space.places) {
      turn.Multiply({DType::kF16,
                     space.places - from,
                     {space.errors + from * space.rows, space.rows, space.rows},
                     {space.couplings + from * space.places + first, kPanel, space.places},
                     space.pulls,
                     space.rows});
    }
    const Panel panel{space,
                      problem.rows,
                      static_cast<int>(problem.cols),
                      static_cast<int>(problem.group),
                      static_cast<int>(first),
                      from < space.places,
                      round + 1 == method::kGptqSweeps};
    method::VisitGrid(turn.task.out, problem.signed_scales, [&]<class Grid>(const Grid& grid) {
      turn.launcher.Launch(SweepKernel<Grid>,
                           {space.rows / kSweepRows, kSweepRows + kHelpers, sizeof(SweepShared)},
                           grid, panel);
    });
  }
}

}  // namespace quantd::cuda
