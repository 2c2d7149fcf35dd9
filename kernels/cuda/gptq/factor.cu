// Cholesky's factorization, of the damped Hessian and of the probe side by side.
//
// Each block of columns is brought up to date just before it is factored. The tensor cores do that,
// on entries that are split in two, since 11 bits would not do: a few columns can have thousands of
// times the others' power, and nearly follow from each other.
#include "kernels/cuda/gptq/turn.cuh"
#include "kernels/method/hessian_rules.h"

namespace quantd::cuda {
namespace {

// The threads form a square. Each has every kSide-th row and column, in registers.
constexpr int kSide = 16;
constexpr int kAcross = kFactorBlock / kSide;
// Every block factors the square on the diagonal, and takes so many of the rows below it along.
constexpr int kBelow = 64;
constexpr int kDown = kAcross + kBelow / kSide;

using Column = format::Vector<float, kDown>;

// Eliminates the columns of which each thread has its kStep-th.
template <int kStep>
__device__ __forceinline__ void Eliminate(float (&entries)[kDown][kAcross],
                                          float (&pivots)[kAcross], Column (&shared)[2][kSide]) {
  const int down = threadIdx.x % kSide;
  const int across = threadIdx.x / kSide;
#pragma unroll 2
  for (int k = 0; k < kSide; ++k) {
    Column(&column)[kSide] = shared[k % 2];
    if (across == k) {
#pragma unroll
      for (int i = kStep; i < kDown; ++i) column[down].at[i] = entries[i][kStep];
    }
    __syncthreads();
    const float pivot = column[k].at[kStep];
    Column mine = column[down];
    Column others = column[across];
    if (across == k) pivots[kStep] = pivot;
    if (down <= k) mine.at[kStep] = 0;
    if (across <= k) others.at[kStep] = 0;
    const float inverse = -Reciprocal(pivot);
#pragma unroll
    for (int j = kStep; j < kAcross; ++j) {
      const float share = others.at[j] * inverse;
#pragma unroll
      for (int i = j; i < kDown; ++i) entries[i][j] = fmaf(mine.at[i], share, entries[i][j]);
    }
  }
  if constexpr (kStep + 1 < kAcross) Eliminate<kStep + 1>(entries, pivots, shared);
}

__global__ void __launch_bounds__(kSide* kSide, 2)
    FactorKernel(const GptqWorkspace space, int first, int blocks) {
  __shared__ Column shared[2][kSide];
  const int places = static_cast<int>(space.places);
  const int probe = blockIdx.x / blocks;
  const int block = blockIdx.x % blocks;
  const int top = first + threadIdx.x % kSide;
  const int left = first + threadIdx.x / kSide;
  // In the last launch there are no rows below, and the square's own stand in for them.
  const bool last = first + kFactorBlock == places;
  const int below = top + (last ? 0 : kFactorBlock + block * kBelow);
  const auto row_of = [&](int i) {
    return i < kAcross ? top + i * kSide : below + (i - kAcross) * kSide;
  };
  const float* diagonal = space.diagonals + probe * places;
  const auto* products =
      reinterpret_cast<const float2*>(space.products) + probe * 2 * kFactorBlock * places;

  float gains[kDown];
#pragma unroll
  for (int i = 0; i < kDown; ++i) gains[i] = rsqrtf(diagonal[row_of(i)]);
  float entries[kDown][kAcross];
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    const int col = left + j * kSide;
    const float* given = space.matrix + int64_t{col} * places;
    const float2* taken = products + 2 * (col - first) * places;
    const float gain = rsqrtf(diagonal[col]);
#pragma unroll
    for (int i = j; i < kDown; ++i) {
      const int row = row_of(i);
      const float entry = __ldg(given + row) * gain * gains[i];
      const float2 high = __ldg(taken + row);
      const float2 low = __ldg(taken + places + row);
      const float sum = first > 0 ? high.x + (high.y + low.x + low.y) : 0;
      entries[i][j] = fmaf(sum, -1 / (kFactorGain * kFactorGain), row > col ? entry : 1);
    }
  }

  float pivots[kAcross] = {};
  Eliminate<0>(entries, pivots, shared);

  auto* factor = reinterpret_cast<__half2*>(space.factors) + int64_t{probe} * places * places;
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    const int col = left + j * kSide;
    const float gain = kFactorGain / sqrtf(pivots[j]);
#pragma unroll
    for (int i = j; i < kDown; ++i) {
      const float entry = entries[i][j] * gain;
      const __half high = __float2half_rn(entry);
      if (i < kAcross ? block == 0 : !last)
        factor[int64_t{col} * places + row_of(i)] =
            __half2{high, __float2half_rn(entry - __half2float(high))};
    }
    if (block != 0 || top != first) continue;
    space.pivots[probe * places + col] = pivots[j];
    // No pivot of a damped Gram matrix is below the damping. This is also false for NaN.
    const bool sound = probe != 0 ? pivots[j] > method::kLeastPivot
                                  : pivots[j] * diagonal[col] > method::kDamping / 2;
    if (!sound) (probe != 0 ? space.findings->singular : space.findings->indefinite) = 1;
  }
}

// If H has no factor, nothing is coupled.
template <bool kPolishes>
struct CouplePatch {
  GptqWorkspace space;

  __device__ float At(int64_t j, int64_t k) const {
    if constexpr (kPolishes) {
      const float entry = space.matrix[min(j, k) * space.places + max(j, k)];
      return j == k ? 0 : entry * Reciprocal(space.diagonals[k]);
    } else {
      const float2 entry =
          __half22float2(reinterpret_cast<const __half2*>(space.factors)[k * space.places + j]);
      const float gain = sqrtf(space.diagonals[j]) / kFactorGain;
      return j <= k ? 0 : (entry.x + entry.y) * gain * rsqrtf(space.pivots[k] * space.diagonals[k]);
    }
  }

  __device__ void operator()(int64_t j, int64_t left) const {
    if (!kPolishes && j / kPanel < left / kPanel) return;
    const bool coupled = space.findings->indefinite == 0;
    const bool near = j / kPanel == left / kPanel;
    format::Vector<format::F16, 8> outer;
    format::Vector<format::F16, 8> inner;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float coupling = At(j, left + i);
      const bool fresh = near && j > left + i;
      outer.at[i] = format::Narrow<format::F16>(coupled && !fresh ? coupling : 0);
      inner.at[i] = format::Narrow<format::F16>(coupled && fresh ? coupling : 0);
    }
    format::StoreAligned(space.couplings + j * space.places + left, outer);
    if (near) format::StoreAligned(space.inner + j * kPanel + left % kPanel, inner);
  }
};

}  // namespace

void Factor(const Turn& turn) {
  const GptqWorkspace& space = turn.space;
  const int64_t pitch = 2 * space.places;
  const int count = turn.task.problem.few_tokens() ? 1 : 2;
  for (int64_t first = turn.task.turn.begin; first < turn.task.turn.end; first += kFactorBlock) {
    const format::F16* rows = space.factors + 2 * first;
    if (first > 0) {
      turn.Multiply({DType::kF16,
                     first,
                     {rows, pitch - 2 * first, pitch},
                     {rows, 2 * kFactorBlock, pitch},
                     space.products + 2 * first,
                     pitch,
                     false,
                     count,
                     pitch * space.places});
    }
    const int64_t blocks = std::max<int64_t>((space.places - first - kFactorBlock) / kBelow, 1);
    turn.launcher.Launch(FactorKernel, {count * blocks, kSide * kSide}, space,
                         static_cast<int>(first), static_cast<int>(blocks));
  }
}

void Couple(const Turn& turn, int64_t sweep) {
  if (sweep == 0) ForEachPatch(turn, CouplePatch<false>{turn.space});
  if (sweep == 1) ForEachPatch(turn, CouplePatch<true>{turn.space});
}

}  // namespace quantd::cuda
