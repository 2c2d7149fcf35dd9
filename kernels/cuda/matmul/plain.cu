// The matmul for weights that no other kernel reads: multiply-adds in f32, through any decoder.
#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/sorted.cuh"
#include "kernels/format/visit.h"
#include "kernels/ops/fp8_rows.h"

namespace quantd::cuda {
namespace {

constexpr int kDepth = 32;
static_assert(kPlainTile * kDepth == 8 * kBlockThreads, "each thread stages one octet of a step");
using Tile = float[kDepth][kPlainTile + 4];
using Four = format::Vector<float, 4>;

// What is the same for every decoder is compiled once.
__device__ __noinline__ void StageRows(const Multiplication& job, const BlockWork& work, int64_t k,
                                       const int32_t* order, Tile& tile) {
  const ops::Dense& dense = job.dense;
#pragma unroll 4
  for (int i = threadIdx.x; i < kPlainTile * kDepth; i += kBlockThreads) {
    const int64_t row = work.top + i / kDepth;
    const int64_t col = k + i % kDepth;
    float x = 0;
    if (i / kDepth < work.rows && col < dense.k) {
      x = format::LoadAs(dense.x_dtype, dense.x,
                         row * dense.k + (order != nullptr ? order[col] : col));
      if (job.row_gains != nullptr)
        x = format::DecodeE4M3(ops::Fp8Row{job.row_gains[row]}.Encode(x));
    }
    tile[i % kDepth][i / kDepth] = x;
  }
}

// Each thread keeps 4x4 sums. With `across`, the weights' rows run along N.
template <class T, class Decoder>
__global__ void __launch_bounds__(kBlockThreads)
    PlainKernel(const Decoder decoder, bool across, const int32_t* order, const TileGrid grid,
                const PlainScope scope, const __grid_constant__ PartialSums<float> partial) {
  __shared__ alignas(16) Tile x_tile;
  __shared__ alignas(16) Tile w_tile;
  const ops::Dense& dense = partial.job.dense;
  const int thread = threadIdx.x;
  const int stage_n = across ? thread % 8 * 8 : thread / 4;
  const int stage_k = across ? thread / 8 : thread % 4 * 8;
  if (scope.only_if != nullptr) SeeEndedKernels();
  const bool idle = scope.only_if != nullptr && *scope.only_if == 0;
  // The next kernel waits only for this one, so a block stays even then.
  if (!idle || blockIdx.x == 0) AwaitEarlierKernels();
  if (idle) return;

  for (uint32_t number = blockIdx.x; number < grid.Jobs(); number += gridDim.x) {
    const BlockWork work = grid.WorkOf(number);
    if (work.offset != scope.number * grid.groups.stride) continue;
    const int64_t left = int64_t{work.tile_n} * kPlainTile;
    Four sums[4] = {};
    for (int step = 0; step < work.steps; ++step) {
      const int64_t k = (int64_t{work.first_step} + step) * kDepth;
      const Octet<T> w = DecodeOctet<T>(
          decoder, across ? dense.k : dense.n, across ? dense.n : dense.k,
          across ? k + stage_k : left + stage_n, across ? left + stage_n : k + stage_k);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        w_tile[stage_k + (across ? 0 : i)][stage_n + (across ? i : 0)] = w[i];
      StageRows(partial.job, work, k, order, x_tile);
      __syncthreads();
      if (thread / 16 * 4 >= work.rows) continue;
#pragma unroll 4
      for (int j = 0; j < kDepth; ++j) {
        const auto a = format::LoadAligned<Four>(&x_tile[j][thread / 16 * 4]);
        const auto b = format::LoadAligned<Four>(&w_tile[j][thread % 16 * 4]);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          sums[i / 4].at[i % 4] = fmaf(a.at[i / 4], b.at[i % 4], sums[i / 4].at[i % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = thread / 16 * 4 + i;
      const int64_t col = left + thread % 16 * 4;
      if (row < work.rows && col < dense.n) partial.Put(work, row, col, sums[i]);
    }
  }
}

format::Matrix SetOf(format::Matrix weights, int64_t offset) {
  for (void*& part : weights.storage.parts) part = format::At(static_cast<uint8_t*>(part), offset);
  return weights;
}

}  // namespace

void LaunchPlain(const Multiplication& job, const format::Matrix& weights, bool transpose,
                 int splits, const PlainScope& scope, Launcher& launcher) {
  const PartialSums<float> partial(job, splits, launcher);
  const TileGrid grid(job, kPlainTile, kPlainTile, kDepth, splits);
  if (grid.MostJobs() > INT32_MAX) launcher.Note(cudaErrorInvalidConfiguration);
  // Few blocks, so that a launch with nothing to do costs little.
  const int64_t blocks = std::min(grid.MostJobs(), int64_t{4} * launcher.gpu().multiprocessors);
  const int64_t offset = scope.number * job.groups.stride;
  const uint8_t* packed = job.layout.ordered ? job.packed + offset : nullptr;
  const int32_t* order = job.layout.ordered && transpose ? job.layout.order(packed) : nullptr;
  const auto launch = [&]<class Decoder, class T>(const Decoder& decoder, T) {
    launcher.Launch(PlainKernel<T, Decoder>, {.blocks = blocks, .overlaps = true}, decoder,
                    !transpose, order, grid, scope, partial);
  };
  if (job.layout.ordered) {
    format::VisitFloat(weights.dtype,
                       [&]<class T>(T tag) { launch(SortedWeights<T>{packed, job.layout}, tag); });
  } else {
    format::VisitDecoder(SetOf(weights, offset), launch);
  }
  partial.AddUp(launcher);
}

}  // namespace quantd::cuda
