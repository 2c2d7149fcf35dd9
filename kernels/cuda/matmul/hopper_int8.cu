// The Hopper matmul for int8 on both sides. The tensor cores read both as they are stored.
#include "kernels/cuda/matmul/hopper_kernel.cuh"

namespace quantd::cuda {
namespace {

template <int kTokens>
struct Int8Operands {
  static constexpr int kDepth = PackedLayout::kDepth;
  static constexpr int kXBytes = kTokens * kDepth;
  static constexpr int kTeams = 1;

  CUtensorMap x_map;
  CUtensorMap w_map;

  QUANTD_HD static int weight_bytes() { return PackedLayout::kRows * kDepth; }

  __device__ __forceinline__ void Anticipate(const BlockWork& /*work*/) const {
    Prefetch(w_map);
    Prefetch(x_map);
  }

  __device__ __forceinline__ void Request(const BlockWork& work, int step, bool /*idle*/,
                                          uint32_t x, uint32_t w, Barrier full) const {
    CopyBox(w, w_map, static_cast<int>(work.tile_n) * PackedLayout::kRows, step * kDepth, full);
    CopyBox(x, x_map, static_cast<int>(work.tile_m) * kTokens, step * kDepth, full);
  }

  struct State {
    uint32_t x;
    // This warpgroup's 64 rows.
    uint32_t w;
  };

  __device__ __forceinline__ static State Prepare(uint32_t x, uint32_t w) {
    return {x, w + __shfl_sync(kAllLanes, threadIdx.x / (4 * kWarp), 0) * 64 * kDepth};
  }

  __device__ __forceinline__ static void Multiply(State state, uint32_t x, uint32_t w,
                                                  int32_t (&sums)[kTokens / 2],
                                                  const auto& released) {
    BeginWgmma();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      WgmmaInt8(sums, SwizzledOperand(state.w + w) + 2 * i, SwizzledOperand(state.x + x) + 2 * i);
    }
    CommitWgmma();
    AwaitWgmma<1>();
    released();
  }
};

}  // namespace

void LaunchHopperInt8(const ops::Int8Layer& layer, const MatmulPlan& plan, Launcher& launcher) {
  const ops::Dense& dense = layer.dense;
  VisitTile(plan.tokens, [&]<int kTokens>() {
    Int8Operands<kTokens> operands{};
    launcher.Note(MapMatrix(layer.x_codes, 1, dense.m, dense.k, kTokens, operands.x_map));
    launcher.Note(
        MapMatrix(layer.w_codes, 1, dense.n, dense.k, PackedLayout::kRows, operands.w_map));
    LaunchHopperKernel<kTokens>(operands, layer, plan, launcher);
  });
}

}  // namespace quantd::cuda
