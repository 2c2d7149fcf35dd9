// The matmul over packed weights for Hopper.
//
// One thread feeds a ring of stages with TMA. Eight warps unpack each chunk into registers and
// multiply it. Blocks that split K form a cluster and add their sums through each other's shared
// memory, in the order of their ranks, so nothing but y is written to device memory.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/hopper_ptx.cuh"
#include "kernels/cuda/packed_step.cuh"

namespace quantd::cuda {

// The widest tile needs more registers than nine equal warps can have. It gets a whole third
// warpgroup, which can give its registers up.
template <int kTokens>
inline constexpr int kHopperThreads = kSlabThreads + (kTokens == 256 ? 4 : 1) * kWarp;
inline constexpr int kMaxStages = 8;
// A row of the tile of sums. The padding spreads a warp's writes over all banks.
inline constexpr int kSumPitch = PackedLayout::kRows + 4;

struct HopperProblem {
  const uint8_t* packed;
  const void* tables;
  PackedLayout layout;
  TileGrid grid;
  int stages;
  format::Dense dense;
};

// The step with wgmma. A quarter is unpacked while the one before it multiplies, and `released`
// is called once the previous step no longer reads its stage.
template <int kTokens, class Unpacker>
__device__ __forceinline__ void MultiplyStepAsync(LaneWeights<Unpacker> weights,
                                                  const uint8_t* x_tile, float (&sums)[kTokens / 2],
                                                  const auto& released) {
  const uint64_t x = SwizzledOperand(x_tile);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
    weights.Unpack(quarter, a);
    const uint64_t b = x + (quarter / 2 * XTile<kTokens>::kPanelBytes + quarter % 2 * 64) / 16;
    BeginWgmma();
    Wgmma<typename Unpacker::Value>(sums, a[0], b);
    Wgmma<typename Unpacker::Value>(sums, a[1], b + 2);
    CommitWgmma();
    AwaitWgmma<1>();
    if (quarter == 0) released();
  }
}

// Adds the cluster's tiles of sums and writes this block's share of the rows, four outputs to a
// thread.
template <class T>
__device__ __forceinline__ void WriteTile(const format::Dense& dense, float* tile, int rows,
                                       int64_t top, int64_t left, int split, int splits) {
  const auto cluster = cooperative_groups::this_cluster();
  const int offset = threadIdx.x % kWarp * 4;
  const int64_t col = left + offset;
  const bool vectors = dense.y_dtype == format::kDTypeOf<T> && dense.n % 4 == 0;
  if (col >= dense.n) return;
  float bias[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bias[i] = col + i < dense.n ? dense.Biased(col + i, -0.0F) : 0.0F;
#pragma unroll 2
  for (int row = threadIdx.x / kWarp * splits + split; row < rows; row += kSlabs * splits) {
    auto* mine = reinterpret_cast<float4*>(tile + row * kSumPitch + offset);
    float4 sum = splits == 1 ? *mine : *cluster.map_shared_rank(mine, 0);
#pragma unroll 4
    for (int rank = 1; rank < splits; ++rank) {
      const float4 more = *cluster.map_shared_rank(mine, rank);
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    const float y[4] = {sum.x + bias[0], sum.y + bias[1], sum.z + bias[2], sum.w + bias[3]};
    const int64_t at = (top + row) * dense.n + col;
    if (vectors) {
      format::StoreAligned(static_cast<T*>(dense.y) + at,
                           uint2{NarrowPair<T>(y[0], y[1]), NarrowPair<T>(y[2], y[3])});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col + i < dense.n) format::StoreAs(dense.y_dtype, dense.y, at + i, y[i]);
      }
    }
  }
}

template <class Unpacker, int kTokens>
__global__ void __launch_bounds__(kHopperThreads<kTokens>, kTokens <= 64 ? 2 : 1)
    HopperKernel(const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ HopperProblem problem) {
  using X = XTile<kTokens>;
  extern __shared__ uint4 shared[];
  __shared__ Barrier full[kMaxStages];
  __shared__ Barrier empty[kMaxStages];
  // The swizzle is a function of the address, and repeats every 1024 bytes.
  uint8_t* x_tiles = reinterpret_cast<uint8_t*>(shared) + (-SharedAddress(shared) & 1023);
  const int stages = problem.stages;
  uint8_t* chunks = x_tiles + stages * X::kBytes;
  const int chunk_bytes = problem.layout.chunk_bytes();
  const BlockWork work = problem.grid.Mine();
  const int top = static_cast<int>(work.tile_m) * kTokens;
  const bool feeds = threadIdx.x == kSlabThreads;

  const uint8_t* source =
      problem.packed + (work.tile_n * problem.layout.steps + work.first_step) * chunk_bytes;
  const auto request = [&](int step, int stage) {
    const int k = static_cast<int>(work.first_step + step) * PackedLayout::kDepth;
    full[stage].ArriveExpecting(chunk_bytes + X::kBytes);
    CopyBulk(chunks + stage * chunk_bytes, source + int64_t{step} * chunk_bytes, chunk_bytes,
             full[stage]);
    CopyBox(x_tiles + stage * X::kBytes, x_map, top, k, full[stage]);
    CopyBox(x_tiles + stage * X::kBytes + X::kPanelBytes, x_map, top, k + 64, full[stage]);
  };
  if (feeds) {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].Init(1);
      empty[stage].Init(kSlabs);
    }
    Barrier::Publish();
    request(0, 0);
  }
  const SharedTable table = ShareTable<Unpacker, Unpacker::kBits == 8 ? kWarp : 1>(problem.tables);
  __syncthreads();

  RingCursor at;
  // The shuffle tells the assembler that a warp takes one branch as a whole, which wgmma needs.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) >= kSlabs) {
    if constexpr (kTokens == 256) ShrinkRegisters<40>();
    for (int step = 1; feeds && step < work.steps; ++step) {
      at.Advance(stages);
      if (step >= stages) empty[at.stage].Await(at.lap ^ 1);
      request(step, at.stage);
    }
    return;
  }
  if constexpr (kTokens == 256) GrowRegisters<232>();

  const auto release = [&](int stage) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0 && stage >= 0) empty[stage].Arrive();
  };
  float sums[kTokens / 2] = {};
  Pin(sums);
  int previous = -1;
  // With a path that skips the loop, the assembler would serialize every wgmma.
  int steps_left = work.steps;
  do {
    full[at.stage].Await(at.lap);
    const LaneWeights<Unpacker> weights(chunks + at.stage * chunk_bytes, problem.layout.sets_log2,
                                        table);
    // For so few tokens wgmma has nothing to give, and would hold each stage longer.
    if constexpr (kTokens <= 16) {
      MultiplyStep<kTokens>(weights, x_tiles + at.stage * X::kBytes, sums);
      release(at.stage);
    } else {
      MultiplyStepAsync<kTokens>(weights, x_tiles + at.stage * X::kBytes, sums,
                                 [&] { release(previous); });
      previous = at.stage;
    }
    at.Advance(stages);
  } while (--steps_left > 0);
  if constexpr (kTokens > 16) {
    AwaitWgmma<0>();
    Pin(sums);
  }

  // The tile of sums takes the place of the stages, once no warp reads them.
  auto* tile = reinterpret_cast<float*>(x_tiles);
  SyncFirst(kSlabThreads);
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) tile[TokenOfSum(i) * kSumPitch + OutputOfSum(i)] = sums[i];
  const int splits = problem.grid.splits;
  if (splits > 1) {
    cooperative_groups::this_cluster().sync();
  } else {
    SyncFirst(kSlabThreads);
  }
  WriteTile<typename Unpacker::Value>(
      problem.dense, tile, static_cast<int>(min(problem.dense.m - top, int64_t{kTokens})), top,
      int64_t{work.tile_n} * PackedLayout::kRows, work.split, splits);
  // A block's shared memory must outlive its neighbours' reads.
  if (splits > 1) cooperative_groups::this_cluster().sync();
}

template <class T>
void LaunchHopper(const format::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const format::Dense& dense = task.dense;
  const PackedLayout& layout = plan.packed;
  const HopperProblem problem{static_cast<const uint8_t*>(task.packed),
                              task.weights.storage.tables,
                              layout,
                              TileGrid(layout.blocks, layout.steps, plan.splits),
                              plan.stages,
                              dense};
  CUtensorMap x_map{};
  launcher.Note(MapMatrix(dense.x, 2, dense.m, dense.k, plan.tokens, x_map));
  VisitUnpacker<T>(task.weights, layout.bits, [&]<class Unpacker>(Unpacker, const auto&) {
    format::VisitWidth<16, 32, 64, 128, 256>(plan.tokens, [&]<int kTokens>() {
      if constexpr (kTokens < 256 || Unpacker::kBits == 4) {
        const int ring = plan.stages * (XTile<kTokens>::kBytes + layout.chunk_bytes());
        launcher.Launch(HopperKernel<Unpacker, kTokens>,
                        {problem.grid.Blocks(dense.m, kTokens), kHopperThreads<kTokens>,
                         std::max(ring, kTokens * kSumPitch * 4) + 1024, plan.splits},
                        x_map, problem);
      } else {
        launcher.Note(cudaErrorInvalidConfiguration);
      }
    });
  });
}

}  // namespace quantd::cuda
