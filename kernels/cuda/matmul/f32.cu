// The matmul in full f32. The tensor cores would round f32 operands to 11 bits.
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {
namespace {

constexpr int kDepth = 32;
static_assert(kPlainTile * kDepth == 8 * kBlockThreads, "each thread stages one octet of a step");

// Each thread keeps 4x4 sums. With `across`, the weights' rows run along N.
template <class T, class Decoder>
__global__ void __launch_bounds__(kBlockThreads)
    F32Kernel(const Decoder decoder, bool across, TileGrid grid,
              const __grid_constant__ FloatSink sink) {
  __shared__ alignas(16) float x_tile[kDepth][kPlainTile + 4];
  __shared__ alignas(16) float w_tile[kDepth][kPlainTile + 4];
  const ops::Dense& dense = sink.finish;
  const BlockWork work = grid.WorkOf(blockIdx.x);
  const int64_t top = int64_t{work.tile_m} * kPlainTile;
  const int64_t left = int64_t{work.tile_n} * kPlainTile;
  const int thread = threadIdx.x;
  const int stage_n = across ? thread % 8 * 8 : thread / 4;
  const int stage_k = across ? thread / 8 : thread % 4 * 8;

  float sums[4][4] = {};
  for (int step = 0; step < work.steps; ++step) {
    const int64_t k = (work.first_step + step) * kDepth;
    const Octet<T> w = DecodeOctet<T>(
        decoder, across ? dense.k : dense.n, across ? dense.n : dense.k,
        across ? k + stage_k : left + stage_n, across ? left + stage_n : k + stage_k);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      w_tile[stage_k + (across ? 0 : i)][stage_n + (across ? i : 0)] = w[i];
#pragma unroll 2
    for (int i = thread; i < kPlainTile * kDepth; i += kBlockThreads) {
      const int64_t row = top + i / kDepth;
      const int64_t col = k + i % kDepth;
      x_tile[i % kDepth][i / kDepth] =
          row < dense.m && col < dense.k
              ? format::LoadAs(dense.x_dtype, dense.x, row * dense.k + col)
              : 0.0F;
    }
    __syncthreads();
    if (top + thread / 16 * 4 >= dense.m) continue;
#pragma unroll 4
    for (int j = 0; j < kDepth; ++j) {
      const auto a = format::LoadAligned<format::Vector<float, 4>>(&x_tile[j][thread / 16 * 4]);
      const auto b = format::LoadAligned<format::Vector<float, 4>>(&w_tile[j][thread % 16 * 4]);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] = fmaf(a.at[i / 4], b.at[i % 4], sums[i / 4][i % 4]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    sink.Put(work.split, top + thread / 16 * 4 + i / 4, left + thread % 16 * 4 + i % 4,
             sums[i / 4][i % 4]);
  }
}

}  // namespace

void LaunchF32(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const ops::Dense& dense = task.dense;
  const FloatSink sink(dense, dense, plan, launcher);
  const TileGrid grid(format::CeilDiv(dense.n, kPlainTile), format::CeilDiv(dense.k, kDepth),
                      plan.splits);
  format::VisitDecoder(task.weights, [&]<class Decoder, class T>(const Decoder& decoder, T) {
    launcher.Launch(F32Kernel<T, Decoder>, {grid.Blocks(dense.m, kPlainTile)}, decoder,
                    !task.transpose, grid, sink);
  });
  sink.AddSplits(launcher);
}

}  // namespace quantd::cuda
