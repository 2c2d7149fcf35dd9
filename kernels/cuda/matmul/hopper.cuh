// The Hopper matmul over packed weights, which are unpacked in registers.
#pragma once

#include "kernels/cuda/matmul/hopper_kernel.cuh"

namespace quantd::cuda {

template <class Unpacker, int kTokens>
struct PackedOperands {
  using X = XTile<kTokens>;
  static constexpr int kXBytes = X::kBytes;
  // How many quarters go to wgmma at once. The narrowest tile's are too short to hide an unpacking.
  static constexpr int kBatch = kTokens == 16 ? 2 : 1;
  static constexpr int kTeams = UnpackingTeams(kTokens);

  CUtensorMap x_map;
  const uint8_t* packed;
  const void* tables;
  PackedLayout layout;

  QUANTD_HD int weight_bytes() const { return layout.chunk_bytes(); }

  __device__ __forceinline__ const uint8_t* Chunk(const BlockWork& work, int64_t step) const {
    return packed + (work.tile_n * layout.steps + step) * weight_bytes();
  }

  __device__ __forceinline__ void Anticipate(const BlockWork& work) const {
    Prefetch(x_map);
    // With more than two chunks, the first would come later.
    PrefetchBulk(Chunk(work, work.first_step), min(work.steps, 2) * weight_bytes());
  }

  __device__ __forceinline__ void Request(const BlockWork& work, int step, bool idle, uint32_t x,
                                          uint32_t w, Barrier full) const {
    const int top = idle ? -kTokens : static_cast<int>(work.tile_m) * kTokens;
    CopyBulk(w, Chunk(work, step), weight_bytes(), full);
    CopyBox(x, x_map, top, step * PackedLayout::kDepth, full);
    CopyBox(x + X::kPanelBytes, x_map, top, step * PackedLayout::kDepth + 64, full);
  }

  struct State {
    LaneWeights<Unpacker> weights;
    uint32_t x;
  };

  __device__ __forceinline__ State Prepare(uint32_t x, uint32_t w) const {
    const SharedTable table = ShareTable<Unpacker, Unpacker::kBits == 8 ? kWarp : 1>(
        tables, kTeams * kSlabThreads, [] {});
    if constexpr (Unpacker::kUsesTable) SyncFirst<kTeams * kSlabThreads>();
    return {LaneWeights<Unpacker>(w, threadIdx.x / kWarp % kSlabs, layout.words, table), x};
  }

  // A batch is unpacked while the one before it multiplies.
  __device__ __forceinline__ static void Multiply(State& state, uint32_t x, uint32_t w,
                                                  float (&sums)[kTokens / 2],
                                                  const auto& released) {
#pragma unroll
    for (int first = 0; first < 4; first += kBatch) {
      uint32_t a[kBatch][2][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.weights.Unpack(w, first + i, a[i]);
      const uint64_t b =
          SwizzledOperand(state.x + x) + (first / 2 * X::kPanelBytes + first % 2 * 64) / 16;
      BeginWgmma();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i)
        Wgmma<typename Unpacker::Value>(sums, a[i / 2][i % 2], b + 2 * i);
      CommitWgmma();
      AwaitWgmma<1>();
      if (first == 0) released();
    }
  }
};

template <class T>
void LaunchHopper(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const ops::Dense& dense = task.dense;
  CUtensorMap x_map{};
  launcher.Note(MapMatrix(dense.x, 2, dense.m, dense.k, plan.tokens, x_map));
  VisitUnpacker<T>(task.weights, plan.packed.bits, [&]<class Unpacker>(Unpacker, const auto&) {
    VisitTile(plan.tokens, [&]<int kTokens>() {
      if constexpr (HasTile(kTokens, Unpacker::kWideTiles)) {
        VisitFastest<Unpacker, kTokens>(plan.packed, [&]<class Fastest>(Fastest) {
          const PackedOperands<Fastest, kTokens> operands{x_map,
                                                          static_cast<const uint8_t*>(task.packed),
                                                          task.weights.storage.tables, plan.packed};
          LaunchHopperKernel<kTokens>(operands, dense, plan, launcher);
        });
      } else {
        launcher.Note(cudaErrorInvalidConfiguration);
      }
    });
  });
}

}  // namespace quantd::cuda
