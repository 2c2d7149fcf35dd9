// The sweeps. Each rounds every value plus its *pull*: the others' errors times their couplings.
//
// A product gives the pulls from outside a panel. Within it, a thread takes one row through steps
// of 16 places, and the tensor cores pass the errors of each step on to the later ones.
#include <mma.h>

#include "kernels/cuda/gptq/turn.cuh"
#include "kernels/method/draft.h"

namespace quantd::cuda {
namespace {

constexpr int kStep = 16;
constexpr int kSteps = kPanel / kStep;
// The paddings spread rows over the banks.
constexpr int kErrorPitch = kSweepRows + 8;
constexpr int kPullPitch = kSweepRows + 4;

struct alignas(32) SweepShared {
  __half errors[kPanel][kErrorPitch];
  // Of a step and of the next: the couplings from each place in the panel.
  __half couplings[2][kPanel][kStep];
  float pulls[kStep][kPullPitch];
  // Those within the step, once for each warp.
  float near[kSweepRows / kWarp][kStep][kStep];
  // Where each place's rows start, in the values and in the levels.
  int64_t value_starts[kPanel];
  int64_t level_starts[kPanel];
};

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

// What a thread reads from device memory for a step, while it works on the one before.
struct StepInputs {
  float values[kStep];
  float pulls[kStep];
  method::Level levels[kStep];
};

// Leaves in `shared.pulls` what the panel's earlier steps ask of the warp's rows.
__device__ __forceinline__ void PullFromEarlier(SweepShared& shared, int step) {
  namespace wmma = nvcuda::wmma;
  const int left = threadIdx.x / kWarp * kWarp;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[2];
  for (auto& sum : sums) wmma::fill_fragment(sum, 0);
#pragma unroll 4
  for (int j = (step + 1) * kStep; j < kPanel; j += kStep) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::col_major> couplings;
    wmma::load_matrix_sync(couplings, shared.couplings[step % 2][j], kStep);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major> errors;
      wmma::load_matrix_sync(errors, &shared.errors[j][left + 16 * half], kErrorPitch);
      wmma::mma_sync(sums[half], couplings, errors, sums[half]);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    wmma::store_matrix_sync(&shared.pulls[0][left + 16 * half], sums[half], kPullPitch,
                            wmma::mem_row_major);
  }
}

template <class Grid>
__global__ void __launch_bounds__(kSweepRows)
    SweepKernel(const __grid_constant__ Grid grid, const __grid_constant__ Panel panel) {
  extern __shared__ __align__(32) uint8_t sweep_bytes[];
  auto& shared = *reinterpret_cast<SweepShared*>(sweep_bytes);
  const GptqWorkspace& space = panel.space;
  const int64_t row = GlobalThread();
  const int64_t real_row = min(row, panel.rows - 1);
  for (int i = threadIdx.x; i < kPanel; i += kSweepRows) {
    const int col = space.order[panel.first + i];
    shared.value_starts[i] = col * space.rows;
    shared.level_starts[i] = col / panel.group * panel.rows;
  }
  // A power of two, that brings the row's errors into the middle of f16's range.
  const float unit =
      fmaxf(__uint_as_float(space.peaks[row] & format::kExponentBits), 0x1p-100F) * 0x1p-8F;
  const float gain = 1 / unit;
  __syncthreads();

  const auto request = [&](int step) {
    for (int i = 2 * step * kStep + threadIdx.x; i < 2 * kPanel; i += kSweepRows) {
      CopyAsync(SharedAddress(&shared.couplings[step % 2][i / 2][i % 2 * 8]),
                space.inner + (panel.first + i / 2) * kPanel + step * kStep + i % 2 * 8);
    }
    CommitCopies();
    StepInputs in;
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const int k = step * kStep + i;
      const int64_t at = shared.level_starts[k] + real_row;
      in.values[i] = __ldg(space.values + shared.value_starts[k] + row);
      in.pulls[i] = panel.pulled ? __ldg(space.pulls + k * space.rows + row) : 0;
      in.levels[i] = {__ldg(space.levels.scales + at), __ldg(space.levels.zeros + at),
                      __ldg(space.levels.biases + at)};
    }
    return in;
  };

  StepInputs next = request(kSteps - 1);
#pragma unroll 1
  for (int step = kSteps - 1; step >= 0; --step) {
    StepInputs in = next;
    AwaitCopies<0>();
    __syncthreads();
    if (step > 0) next = request(step - 1);
    float (&near)[kStep][kStep] = shared.near[threadIdx.x / kWarp];
#pragma unroll
    for (int i = threadIdx.x % kWarp; i < kStep * kStep; i += kWarp)
      near[i / kStep][i % kStep] = shared.couplings[step % 2][step * kStep + i / kStep][i % kStep];
    PullFromEarlier(shared, step);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStep; ++i) in.pulls[i] += shared.pulls[i][threadIdx.x];

    float codes[kStep];
#pragma unroll
    for (int i = kStep - 1; i >= 0; --i) {
      const int k = step * kStep + i;
      const method::Level level = in.levels[i];
      const float inverse = fabsf(level.scale) > 0x1p-126F ? Reciprocal(level.scale) : 0;
      codes[i] = grid.Code(fmaf(in.pulls[i], unit, in.values[i]), level, inverse);
      const float error = (in.values[i] - grid.Value(codes[i], level)) * gain;
#pragma unroll
      for (int later = 0; later < i; ++later)
        in.pulls[later] = fmaf(near[i][later], error, in.pulls[later]);
      const __half kept = __float2half_rn(format::Clamp(error, -65504, 65504));
      shared.errors[k][threadIdx.x] = kept;
      space.errors[(panel.first + k) * space.rows + row] = {__half_as_ushort(kept)};
    }
    if (!panel.final || row >= panel.rows) continue;
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const int place = panel.first + step * kStep + i;
      if (place < panel.cols)
        space.codes[space.order[place] * panel.rows + row] = grid.Stored(codes[i]);
    }
  }
}

}  // namespace

void Sweep(const Turn& turn) {
  const GptqWorkspace& space = turn.space;
  const method::GptqProblem& problem = turn.task.problem;
  const int64_t round = turn.task.turn.round;
  for (int64_t back = turn.task.turn.begin; back < turn.task.turn.end; back += kPanel) {
    const int64_t first = space.places - kPanel - back;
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
                           {space.rows / kSweepRows, kSweepRows, sizeof(SweepShared)}, grid, panel);
    });
  }
}

}  // namespace quantd::cuda
