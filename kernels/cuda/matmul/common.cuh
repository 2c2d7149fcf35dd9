// What the matmul kernels share, and the launcher of each.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/matmul/plan.h"
#include "kernels/ops/int8_layer.h"

namespace quantd::cuda {

// A block's tile, and its share of the steps along K. Blocks of one tile are consecutive, and tiles
// run along N first, so that the blocks in flight share their rows of x in L2.
struct BlockWork {
  int split;
  uint32_t tile_n;
  uint32_t tile_m;
  int64_t first_step;
  int steps;
};

struct TileGrid {
  uint32_t tiles_n;
  int splits;
  // Every split has this many steps, and the first `longer` have one more.
  int steps;
  int longer;

  TileGrid(int64_t tiles, int64_t all_steps, int split_count)
      : tiles_n(static_cast<uint32_t>(tiles)),
        splits(split_count),
        steps(static_cast<int>(all_steps / split_count)),
        longer(static_cast<int>(all_steps % split_count)) {}

  int64_t Blocks(int64_t m, int tokens) const {
    return format::CeilDiv(m, tokens) * tiles_n * splits;
  }

  __device__ __forceinline__ BlockWork WorkOf(uint32_t block) const {
    const uint32_t tile = block / splits;
    const int split = static_cast<int>(block - tile * splits);
    return {split, tile % tiles_n, tile / tiles_n, int64_t{split} * steps + min(split, longer),
            steps + (split < longer ? 1 : 0)};
  }
};

// A kernel reads the bias and the gain last of all, when nothing else would hide the wait for them.
__device__ __forceinline__ void PrefetchBias(const ops::Dense& dense, int64_t col) {
  if (dense.gain != nullptr) Prefetch(dense.gain);
  if (dense.bias == nullptr || col >= dense.n) return;
  Prefetch(static_cast<const uint16_t*>(dense.bias) +
           col * (dense.bias_dtype == DType::kF32 ? 2 : 1));
}

// Takes a block's sums. With one split they go to `finish`; with more they go to scratch, and this
// is then the ForEach body that adds them in order.
template <class Sum, class Finish>
struct SumSink {
  Finish finish;
  Sum* partial;
  int64_t m;
  int64_t n;
  int splits;

  SumSink(const Finish& last, const ops::Dense& dense, const MatmulPlan& plan, Launcher& launcher)
      : finish(last),
        partial(launcher.Scratch<Sum>(plan.partial_sums(dense))),
        m(dense.m),
        n(dense.n),
        splits(plan.splits) {}

  __device__ __noinline__ void Put(int split, int64_t row, int64_t col, Sum sum) const {
    if (row >= m || col >= n) return;
    if (splits == 1) {
      finish(row, col, sum);
    } else {
      partial[(split * m + row) * n + col] = sum;
    }
  }

  __device__ void operator()(int64_t i) const {
    std::conditional_t<std::is_integral_v<Sum>, int64_t, float> total = 0;
    for (int split = 0; split < splits; ++split) total += partial[split * m * n + i];
    finish(i / n, i % n, total);
  }

  void AddSplits(Launcher& launcher) const {
    if (splits > 1) launcher.ForEach(m * n, *this);
  }
};

using FloatSink = SumSink<float, ops::Dense>;

template <class T>
void LaunchHopper(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher);
void LaunchHopperInt8(const ops::Int8Layer& layer, const MatmulPlan& plan, Launcher& launcher);
void LaunchNarrow(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher);
void LaunchPacked(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher);
void LaunchGeneral(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher);
void LaunchF32(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher);
cudaError_t RunInt8(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context);

}  // namespace quantd::cuda
