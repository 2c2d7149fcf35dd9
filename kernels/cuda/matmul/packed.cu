// The matmul over packed weights for every GPU from sm_80 on: cp.async and mma.sync.
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {
namespace {

// A lane's addresses for ldmatrix in an XTile.
template <int kTokens>
class LaneTokens {
 public:
  // `first` is the shared address of the first stage's tile.
  __device__ __forceinline__ explicit LaneTokens(uint32_t first) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_[i] = Keep(first + XTile<kTokens>::Offset(lane % 8, 4 * i + lane / 8));
  }

  // A quarter's two B fragments for a group of 8 tokens, from the tile `offset` bytes on.
  __device__ __forceinline__ void Load(uint32_t offset, int quarter, int group,
                                       uint32_t (&b)[4]) const {
    LoadMatrices(b, rows_[quarter % 2] + offset + quarter / 2 * XTile<kTokens>::kPanelBytes +
                        group * 8 * 128);
  }

 private:
  uint32_t rows_[2];
};

template <int kTokens, class Unpacker>
__device__ __forceinline__ void MultiplyStep(LaneWeights<Unpacker>& weights, uint32_t w_offset,
                                             const LaneTokens<kTokens>& tokens, uint32_t x_offset,
                                             float (&sums)[kTokens / 2]) {
  using T = typename Unpacker::Value;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
    weights.Unpack(w_offset, quarter, a);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      uint32_t b[4];
      tokens.Load(x_offset, quarter, group, b);
      Mma<T>(sums + 4 * group, a[0], b[0], b[1]);
      Mma<T>(sums + 4 * group, a[1], b[2], b[3]);
    }
  }
}

// With more than 4 bits the wide tile has two stages, to fit the 99 KiB of sm_86 and sm_89.
template <class Unpacker, int kTokens>
constexpr int kStages = kTokens == 16 ? 4 : (Unpacker::kBits > 4 ? 2 : 3);

template <class Unpacker, int kTokens>
__global__ void __launch_bounds__(kSlabThreads)
    PackedKernel(const uint8_t* __restrict__ packed, PackedLayout layout, const void* tables,
                 TileGrid grid, const __grid_constant__ FloatSink sink) {
  using X = XTile<kTokens>;
  constexpr int kDepth = kStages<Unpacker, kTokens>;
  extern __shared__ uint4 shared[];
  const ops::Dense& dense = sink.finish;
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

  const SharedTable table = ShareTable<Unpacker, 1>(tables, kSlabThreads, [&] {
#pragma unroll 1
    for (int step = 0; step < kDepth - 1; ++step) request(step);
  });
  LaneWeights<Unpacker> weights(ring + X::kBytes, slab, layout.words, table);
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

void LaunchPacked(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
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
