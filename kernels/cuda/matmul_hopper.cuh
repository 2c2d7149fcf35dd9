// The Hopper matmul over packed weights, which are unpacked in registers.
#pragma once

#include "kernels/cuda/hopper_kernel.cuh"

namespace quantd::cuda {

template <class Unpacker, int kTokens>
struct PackedOperands {
  using X = XTile<kTokens>;
  static constexpr int kXBytes = X::kBytes;
  // For so few tokens wgmma has nothing to give, and would hold each stage longer.
  static constexpr bool kAsync = kTokens > 16;
  static constexpr int kTeams = UnpackingTeams(kTokens);

  CUtensorMap x_map;
  const uint8_t* packed;
  const void* tables;
  PackedLayout layout;

  QUANTD_HD int weight_bytes() const { return layout.chunk_bytes(); }

  __device__ __forceinline__ void Request(const BlockWork& work, int step, bool idle, uint32_t x,
                                          uint32_t w, Barrier full) const {
    const int top = idle ? -kTokens : static_cast<int>(work.tile_m) * kTokens;
    CopyBulk(w, packed + (work.tile_n * layout.steps + step) * weight_bytes(), weight_bytes(),
             full);
    CopyBox(x, x_map, top, step * PackedLayout::kDepth, full);
    CopyBox(x + X::kPanelBytes, x_map, top, step * PackedLayout::kDepth + 64, full);
  }

  struct State {
    LaneWeights<Unpacker> weights;
    LaneTokens<kTokens> tokens;
    uint32_t x;
  };

  __device__ __forceinline__ State Prepare(uint32_t x, uint32_t w) const {
    const SharedTable table =
        ShareTable<Unpacker, Unpacker::kBits == 8 ? kWarp : 1>(tables, kTeams * kSlabThreads);
    if constexpr (Unpacker::kUsesTable) SyncFirst<kTeams * kSlabThreads>();
    return {LaneWeights<Unpacker>(w, threadIdx.x / kWarp % kSlabs, layout.sets_log2, table),
            LaneTokens<kTokens>(x), x};
  }

  // With wgmma, a quarter is unpacked while the one before it multiplies.
  __device__ __forceinline__ static void Multiply(State& state, uint32_t x, uint32_t w,
                                                  float (&sums)[kTokens / 2],
                                                  const auto& released) {
    if constexpr (kAsync) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        uint32_t a[2][4];
        state.weights.Unpack(w, quarter, a);
        const uint64_t b =
            SwizzledOperand(state.x + x) + (quarter / 2 * X::kPanelBytes + quarter % 2 * 64) / 16;
        BeginWgmma();
        Wgmma<typename Unpacker::Value>(sums, a[0], b);
        Wgmma<typename Unpacker::Value>(sums, a[1], b + 2);
        CommitWgmma();
        AwaitWgmma<1>();
        if (quarter == 0) released();
      }
    } else {
      MultiplyStep(state.weights, w, state.tokens, x, sums);
    }
  }
};

template <class T>
void LaunchHopper(const format::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const format::Dense& dense = task.dense;
  CUtensorMap x_map{};
  launcher.Note(MapMatrix(dense.x, 2, dense.m, dense.k, plan.tokens, x_map));
  VisitUnpacker<T>(task.weights, plan.packed.bits, [&]<class Unpacker>(Unpacker, const auto&) {
    format::VisitWidth<16, 32, 64, 128, 256>(plan.tokens, [&]<int kTokens>() {
      if constexpr (kTokens < 256 || Unpacker::kBits == 4) {
        const PackedOperands<Unpacker, kTokens> operands{x_map,
                                                         static_cast<const uint8_t*>(task.packed),
                                                         task.weights.storage.tables, plan.packed};
        LaunchHopperKernel<kTokens>(operands, dense, plan, launcher);
      } else {
        launcher.Note(cudaErrorInvalidConfiguration);
      }
    });
  });
}

}  // namespace quantd::cuda
