// The Hopper matmul for int8 on both sides. The tensor cores read both as they are stored.
#include "kernels/cuda/matmul/hopper_kernel.cuh"

namespace quantd::cuda {
namespace {

struct Int8Operands {
  using Sum = int32_t;
  static constexpr int kDepth = PackedLayout::kDepth;
  static constexpr int kXBytes = 1;
  static constexpr int kTeams = 1;

  CUtensorMap w_map;

  QUANTD_HD static int WeightBytes(const Multiplication& /*job*/) {
    return PackedLayout::kRows * kDepth;
  }

  __device__ __forceinline__ void Anticipate(const Multiplication& /*job*/, const BlockWork& work,
                                             int steps) const {
    for (int step = 0; step < min(work.steps, steps); ++step) {
      PrefetchBox(w_map, static_cast<int>(work.tile_n) * PackedLayout::kRows,
                  (work.first_step + step) * kDepth);
    }
  }

  __device__ __forceinline__ void Request(const Multiplication& /*job*/, const BlockWork& work,
                                          int step, uint32_t w, Barrier full) const {
    CopyBox(w, w_map, static_cast<int>(work.tile_n) * PackedLayout::kRows, step * kDepth, full);
  }

  // The state is the address of this warpgroup's 64 rows.
  __device__ __forceinline__ static uint32_t Prepare(const Multiplication& /*job*/, uint32_t w) {
    return w + __shfl_sync(kAllLanes, threadIdx.x / (4 * kWarp), 0) * 64 * kDepth;
  }

  template <int kCount>
  __device__ __forceinline__ static void Multiply(uint32_t rows, uint32_t x, uint32_t w,
                                                  int32_t (&sums)[kCount], const auto& released) {
    BeginWgmma();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      WgmmaInt8(sums, SwizzledOperand(rows + w) + 2 * i, SwizzledOperand(x) + 2 * i);
    CommitWgmma();
    AwaitWgmma<1>();
    released();
  }
};

template <int kTokens>
struct Int8Tile : Int8Operands {
  static constexpr bool kManyRegisters = kTokens > 176;
};

}  // namespace

void LaunchHopperInt8(const Multiplication& job, const MatmulPlan& plan, Launcher& launcher) {
  Int8Operands operands{};
  launcher.Note(
      MapMatrix(job.packed, 1, job.dense.n, job.dense.k, PackedLayout::kRows, operands.w_map));
  VisitTile<kHopperTiles>(plan.tokens, [&]<int kTokens>() {
    if constexpr (HasInt8Tile(kTokens))
      LaunchHopperKernel<kTokens>(Int8Tile<kTokens>{operands}, job, plan, launcher);
  });
}

}  // namespace quantd::cuda
