// The Hopper matmul, for any kind of operands.
//
// Each team of eight warps multiplies stages of a ring, which its feeder, one thread, fills with
// TMA. Where there are few tiles, the blocks that split K form a cluster, so nothing but y is
// written to device memory. Where there are many, a block takes one after another, and loads the
// next while it writes the last.
//
// *Operands* are a kernel parameter that knows what a stage holds:
//
//   kXBytes, weight_bytes()            its two halves; the first is a multiple of 1024
//   kTeams                             1, or 2 teams that take the stages in turn
//   Anticipate(work)                   starts to fetch what the first copies will wait for
//   Request(work, step, idle, x, w, full)
//                                      starts the copies; if `idle`, of an x that is all zeros
//   Prepare(x, w)                      given the first stage, returns a multiplying thread's state
//   Multiply(state, x, w, sums, released)
//                                      takes offsets from the first stage, and returns with wgmma
//                                      still running, having called `released` once the step
//                                      before no longer reads its stage
#pragma once

#include "kernels/cuda/matmul/hopper_epilogue.cuh"

namespace quantd::cuda {

// The widest tile needs more registers than nine equal warps can have. It gets a whole third
// warpgroup, which can give its registers up.
template <int kTokens, int kTeams>
inline constexpr int kHopperThreads = kTeams * kSlabThreads + (kTokens == 256 ? 4 : kTeams) * kWarp;

inline constexpr int kBarrierBytes = 2 * kMaxStages * 8;

struct HopperSchedule {
  TileGrid grid;
  // Tiles times splits. With fewer blocks than that, `direct` must be set.
  uint32_t jobs;
  int stages;
  bool direct;
};

// Gives the first team the sums of both.
template <class Sum, int kCount>
__device__ __forceinline__ void AddTeams(Sum (&sums)[kCount], int team, Sum* second) {
  static_assert(sizeof(sums) * kSlabThreads == TeamSumBytes(2, 2 * kCount));
  second += threadIdx.x % kSlabThreads;
  if (team == 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) second[i * kSlabThreads] = sums[i];
  }
  SyncFirst<2 * kSlabThreads>();
  if (team == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += second[i * kSlabThreads];
  }
  SyncFirst<2 * kSlabThreads>();
}

template <int kTokens, class Operands, class Finish>
__global__ void __launch_bounds__((kHopperThreads<kTokens, Operands::kTeams>), 1)
    HopperKernel(const __grid_constant__ Operands operands,
                 const __grid_constant__ Epilogue<Finish> epilogue, const HopperSchedule schedule) {
  using Sum = typename Epilogue<Finish>::Sum;
  constexpr int kTeams = Operands::kTeams;
  extern __shared__ uint4 shared[];
  // The swizzle is a function of the address, and repeats every 1024 bytes. The barriers lie just
  // before the ring. The shuffles keep these in uniform registers.
  const uint32_t start = SharedAddress(shared);
  const uint32_t x_ring = __shfl_sync(kAllLanes, (start + kBarrierBytes + 1023) & ~1023U, 0);
  const int w_bytes = __shfl_sync(kAllLanes, operands.weight_bytes(), 0);
  const int stages = schedule.stages;
  const uint32_t w_ring = x_ring + stages * Operands::kXBytes;
  const auto sums_at = [&](uint32_t address) {
    return reinterpret_cast<Sum*>(reinterpret_cast<uint8_t*>(shared) + (address - start));
  };
  const auto full = [&](int stage) { return Barrier{x_ring - kBarrierBytes + stage * 8}; };
  const auto empty = [&](int stage) { return full(kMaxStages + stage); };

  // The shuffle tells the assembler that a warp takes one branch as a whole, which wgmma needs.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  // A barrier is set up by a whole warp's data path, so each stage gets a warp of its own.
  static_assert(kMaxStages <= kSlabs);
  if (threadIdx.x == kTeams * kSlabThreads) {
    operands.Anticipate(schedule.grid.WorkOf(blockIdx.x));
  } else if (warp < stages && threadIdx.x % kWarp == 0) {
    full(warp).Init(1);
    empty(warp).Init(kSlabThreads);
    Barrier::Publish();
  }
  __syncthreads();

  const int team = warp / kSlabs;
  if (team == kTeams) {
    if constexpr (kTokens == 256) ShrinkRegisters<40>();
    const int fed = warp % kSlabs;
    if (fed >= kTeams || !Elected()) return;
    RingCursor at{fed};
    for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x) {
      const BlockWork work = schedule.grid.WorkOf(job);
#pragma unroll 1
      for (int step = fed; step - fed < work.steps; step += kTeams, at.Advance(stages, kTeams)) {
        // On the first lap this does not wait: a new barrier counts as having ended an odd phase.
        empty(at.stage).Await(at.lap ^ 1);
        full(at.stage).ArriveExpecting(Operands::kXBytes + w_bytes);
        // An odd step out is paired with one that adds nothing.
        operands.Request(work, static_cast<int>(work.first_step) + min(step, work.steps - 1),
                         step >= work.steps, x_ring + at.stage * Operands::kXBytes,
                         w_ring + at.stage * w_bytes, full(at.stage));
      }
    }
    return;
  }
  if constexpr (kTokens == 256) GrowRegisters<232>();

  if (warp == 0) epilogue.Anticipate(schedule.grid.WorkOf(blockIdx.x));
  RingCursor at{team};
  auto state = operands.Prepare(x_ring, w_ring);
  for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x) {
    const BlockWork work = schedule.grid.WorkOf(job);
    int held = -1;
    // Every thread arrives for itself. One for each warp is no faster, and racecheck cannot follow
    // it.
    const auto release = [&] {
      if (held >= 0) empty(held).Arrive();
    };
    Sum sums[kTokens / 2] = {};
    Pin(sums);
    // With a path that skips the loop, the assembler would serialize every wgmma. So every job has
    // the same number of stages for each team; see the feeder.
    int steps_left = (work.steps + kTeams - 1) / kTeams;
    do {
      full(at.stage).Await(at.lap);
      operands.Multiply(state, at.stage * Operands::kXBytes, at.stage * w_bytes, sums, release);
      held = at.stage;
      at.Advance(stages, kTeams);
    } while (--steps_left > 0);
    AwaitWgmma<0>();
    Pin(sums);
    release();
    if constexpr (kTeams == 2) {
      AddTeams(sums, team, sums_at(w_ring + stages * w_bytes));
      if (team != 0) continue;
    }

    const int64_t top = int64_t{work.tile_m} * kTokens;
    const int64_t left = int64_t{work.tile_n} * PackedLayout::kRows;
    if (schedule.direct) {
      epilogue.WriteDirect(sums, top, left);
    } else {
      epilogue.WriteShared(sums, sums_at(x_ring), top, left, work.split, schedule.grid.splits);
    }
  }
}

// Calls `f<kTokens>()` for the one of kHopperTiles that is `tokens`.
template <class F>
void VisitTile(int tokens, const F& f) {
  [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    format::VisitWidth<kHopperTiles[kAt]...>(tokens, f);
  }(std::make_index_sequence<kHopperTiles.size()>());
}

template <int kTokens, class Operands, class Finish>
void LaunchHopperKernel(const Operands& operands, const Finish& finish, const MatmulPlan& plan,
                        Launcher& launcher) {
  const Epilogue<Finish> epilogue{finish};
  const ops::Dense& dense = epilogue.dense();
  const TileGrid grid(format::CeilDiv(dense.n, PackedLayout::kRows),
                      format::CeilDiv(dense.k, PackedLayout::kDepth), plan.splits);
  const int64_t jobs = grid.Blocks(dense.m, kTokens);
  const bool direct = plan.splits == 1 && epilogue.vectors() && jobs <= INT32_MAX;
  const int64_t resident = launcher.gpu().multiprocessors;
  const int ring = plan.stages * (Operands::kXBytes + operands.weight_bytes()) +
                   TeamSumBytes(Operands::kTeams, kTokens);
  launcher.Launch(
      HopperKernel<kTokens, Operands, Finish>,
      {direct ? std::min(jobs, resident) : jobs, kHopperThreads<kTokens, Operands::kTeams>,
       std::max(ring, kTokens * kSumPitch * 4) + kBarrierBytes + 1024, plan.splits},
      operands, epilogue, HopperSchedule{grid, static_cast<uint32_t>(jobs), plan.stages, direct});
}

}  // namespace quantd::cuda
