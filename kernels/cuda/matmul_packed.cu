// The matmul over packed weights for every GPU from sm_80 on: cp.async and mma.sync.
#include "kernels/cuda/packed_step.cuh"

namespace quantd::cuda {
namespace {

// With 8-bit weights the wide tile has two stages, to fit the 99 KiB of sm_86 and sm_89.
template <class Unpacker, int kTokens>
constexpr int kStages = kTokens == 16 ? 4 : (Unpacker::kBits == 8 ? 2 : 3);

template <class Unpacker, int kTokens>
__global__ void __launch_bounds__(kSlabThreads)
    PackedKernel(const uint8_t* __restrict__ packed, PackedLayout layout, const void* tables,
                 TileGrid grid, const __grid_constant__ FloatSink sink) {
  using X = XTile<kTokens>;
  constexpr int kDepth = kStages<Unpacker, kTokens>;
  extern __shared__ uint4 shared[];
  const format::Dense& dense = sink.finish;
  const BlockWork work = grid.WorkOf(blockIdx.x);
  const int64_t top = int64_t{work.tile_m} * kTokens;
  const int slab = threadIdx.x / kWarp;
  const int chunk_bytes = layout.chunk_bytes();
  const uint32_t ring = SharedAddress(shared);
  const auto offset_of = [&](int step) { return step % kDepth * (X::kBytes + chunk_bytes); };
  const auto request = [&](int step) {
    if (step < work.steps) {
      const uint32_t stage = ring + offset_of(step);
      const uint8_t* chunk =
          packed + (work.tile_n * layout.steps + work.first_step + step) * chunk_bytes;
      for (int at = threadIdx.x * 16; at < chunk_bytes; at += kSlabThreads * 16) {
        CopyAsync(stage + X::kBytes + at, chunk + at);
      }
      const int64_t k = (work.first_step + step) * PackedLayout::kDepth + threadIdx.x % 16 * 8;
      for (int row = threadIdx.x / 16; row < kTokens; row += kSlabThreads / 16) {
        const bool inside = top + row < dense.m && k < dense.k;
        CopyAsync(stage + X::Offset(row, threadIdx.x % 16),
                  static_cast<const uint16_t*>(dense.x) + (inside ? (top + row) * dense.k + k : 0),
                  inside);
      }
    }
    CommitCopies();
  };

#pragma unroll 1
  for (int step = 0; step < kDepth - 1; ++step) request(step);
  const SharedTable table = ShareTable<Unpacker, 1>(tables, kSlabThreads);
  LaneWeights<Unpacker> weights(ring + X::kBytes, slab, layout.sets_log2, table);
  const LaneTokens<kTokens> tokens(ring);
  float sums[kTokens / 2] = {};
  for (int step = 0; step < work.steps; ++step) {
    AwaitCopies<kDepth - 2>();
    __syncthreads();
    request(step + kDepth - 1);
    MultiplyStep(weights, offset_of(step), tokens, offset_of(step), sums);
  }
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    sink.Put(work.split, top + TokenOfSum(i),
             int64_t{work.tile_n} * PackedLayout::kRows + slab * 16 + OutputOfSum(i), sums[i]);
  }
}

}  // namespace

void LaunchPacked(const format::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const PackedLayout& layout = plan.packed;
  const FloatSink sink(task.dense, task.dense, plan, launcher);
  const TileGrid grid(layout.blocks, layout.steps, plan.splits);
  VisitUnpacker(task.weights, layout.bits, [&]<class Unpacker>(Unpacker, const auto&) {
    format::VisitWidth<16, 64>(plan.tokens, [&]<int kTokens>() {
      const int bytes =
          kStages<Unpacker, kTokens> * (XTile<kTokens>::kBytes + layout.chunk_bytes());
      launcher.Launch(PackedKernel<Unpacker, kTokens>,
                      {grid.Blocks(task.dense.m, kTokens), kSlabThreads, bytes},
                      static_cast<const uint8_t*>(task.packed), layout, task.weights.storage.tables,
                      grid, sink);
    });
  });
  sink.AddSplits(launcher);
}

}  // namespace quantd::cuda
