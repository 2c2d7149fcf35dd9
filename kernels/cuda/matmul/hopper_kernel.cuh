// The Hopper matmul, for any kind of operands.
//
// Each team of eight warps multiplies stages of a ring, which its feeder, one thread, fills with
// TMA. Where there are few tiles, the blocks that split K form a cluster, and add their sums in
// shared memory. Where there are many, a block takes one after another, and loads the
// next while it writes the last.
//
// *Operands* are a kernel parameter that knows the weights' half of a stage:
//
//   Sum, kXBytes                       the sums' type; and the size of a value of x
//   kTeams                             1, or 2 teams that take the stages in turn
//   kManyRegisters                     whether a thread needs more than 168
//   WeightBytes(job)                   of one stage
//   Anticipate(job, work, steps)       starts to fetch what the first copies will wait for
//   Request(job, work, step, w, full)  starts the copy
//   Prepare(job, w)                    given the first stage, returns a multiplying thread's state
//   Begin(state, job, work)            if it has that, comes before a tile's first step
//   Multiply(state, x, w, sums, released)
//                                      takes x's address and the offset from the first stage. It
//                                      may return with wgmma still running, having called
//                                      `released` once the step before no longer reads its stage
//   Fold(state, sums)                  if it has that, follows every kFoldedSteps, and the last
#pragma once

#include "kernels/cuda/matmul/hopper_epilogue.cuh"
#include "kernels/cuda/matmul/hopper_sums.cuh"
#include "kernels/cuda/matmul/wgmma.cuh"

namespace quantd::cuda {

// Nine equal warps can have 168 registers each, and eighteen 96. For more, the feeders get a whole
// warpgroup, which can give its registers up.
template <class Operands>
inline constexpr bool kTradesRegisters = Operands::kManyRegisters || Operands::kTeams == 2;
template <class Operands>
inline constexpr int kHopperThreads =
    Operands::kTeams * kSlabThreads + (kTradesRegisters<Operands> ? 4 : 1) * kWarp;

// Their weights are fetched while earlier kernels end. More would hold up the first copies.
inline constexpr int kAnticipatedSteps = 4;

struct HopperSchedule {
  CUtensorMap x_map;
  TileGrid grid;
  Meeting meeting;
  int stages;
  // Of the tokens that are copied to a stage. TMA is slow to fill rows outside x with zeros.
  int x_bytes;
  // Whether y is written from registers. With fewer blocks than jobs, it must be.
  bool direct;
  // Whether two teams each take jobs of their own, so that one multiplies while the other writes.
  bool apart;
};

template <int kTokens, class Operands>
__global__ void __launch_bounds__(kHopperThreads<Operands>, 1)
    HopperKernel(const __grid_constant__ HopperSchedule schedule,
                 const __grid_constant__ Operands operands,
                 const __grid_constant__ Multiplication job) {
  using Sum = typename Operands::Sum;
  constexpr int kTeams = Operands::kTeams;
  constexpr int kPanelBytes = XTile<kTokens>::kPanelBytes;
  constexpr int kXBytes = Operands::kXBytes * kPanelBytes;
  extern __shared__ uint4 shared[];
  const TileGrid& grid = schedule.grid;
  // The swizzle is a function of the address, and repeats every 1024 bytes. The barriers lie just
  // before the ring. The shuffles keep these in uniform registers.
  const uint32_t start = SharedAddress(shared);
  const uint32_t x_ring = __shfl_sync(kAllLanes, (start + kBarrierBytes + 1023) & ~1023U, 0);
  const int w_bytes = __shfl_sync(kAllLanes, Operands::WeightBytes(job), 0);
  const int stages = schedule.stages;
  const uint32_t w_ring = x_ring + stages * kXBytes;
  const auto sums_at = [&](uint32_t address) {
    return reinterpret_cast<Sum*>(reinterpret_cast<uint8_t*>(shared) + (address - start));
  };
  const auto full = [&](int stage) { return Barrier{x_ring - kBarrierBytes + stage * 8}; };
  const auto empty = [&](int stage) { return full(kMaxStages + stage); };
  const Barrier received = empty(kMaxStages);

  // The shuffle tells the assembler that a warp takes one branch as a whole, which wgmma needs.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  // A barrier is set up by a whole warp's data path, so each stage gets a warp of its own.
  static_assert(kTeamStages <= kSlabs);
  if (threadIdx.x == kTeams * kSlabThreads) {
    Prefetch(schedule.x_map);
    if (grid.groups.ahead == Groups::Ahead::kWritesGroups) {
      AwaitEarlierKernels();
    } else if (grid.groups.list != nullptr) {
      SeeEndedKernels();
    }
    if (blockIdx.x < grid.Jobs())
      operands.Anticipate(job, grid.WorkOf(blockIdx.x), kAnticipatedSteps);
  } else if (warp < stages && threadIdx.x % kWarp == 0) {
    if (warp == stages - 1 && grid.splits.value > 1) {
      received.Init(1);
      received.ArriveExpecting(
          SlabExchange<Sum, kTokens>::IncomingBytes(grid, grid.SplitOf(blockIdx.x)));
    }
    full(warp).Init(1);
    empty(warp).Init(kSlabThreads);
    Barrier::Publish();
  }
  __syncthreads();
  // Each thread waits as late as it can.
  const auto await = [&] {
    if (grid.groups.ahead != Groups::Ahead::kMultipliesSameX) AwaitEarlierKernels();
  };
  const uint32_t jobs = __shfl_sync(kAllLanes, grid.Jobs(), 0);

  // How many teams share a job, and the jobs from one of a team's to its next.
  const int sharing = kTeams == 2 && !schedule.apart ? 2 : 1;
  const uint32_t stride = gridDim.x * (kTeams / sharing);
  const auto first_job = [&](int team) {
    return blockIdx.x + (sharing == 1 ? team : 0) * gridDim.x;
  };
  const int team = warp / kSlabs;
  if (team == kTeams) {
    if constexpr (kTradesRegisters<Operands>) ShrinkRegisters<kTeams == 2 ? 32 : 40>();
    const int fed = warp % kSlabs;
    if (fed >= kTeams || !Elected()) return;
    RingCursor at{fed};
    const int first_step = sharing == 1 ? 0 : fed;
    for (uint32_t number = first_job(fed); number < jobs; number = grid.After(number, stride)) {
      const BlockWork work = grid.WorkOf(number);
      const int top = static_cast<int>(work.top) * job.terms;
      await();
#pragma unroll 1
      for (int step = first_step; step - first_step < work.steps;
           step += sharing, at.Advance(stages, kTeams)) {
        // On the first lap this does not wait: a new barrier counts as having ended an odd phase.
        empty(at.stage).Await(at.lap ^ 1);
        full(at.stage).ArriveExpecting(schedule.x_bytes + w_bytes);
        // An odd step out is paired with one whose x lies outside the matrix, and so is zeros.
        const int real = work.first_step + min(step, work.steps - 1);
        operands.Request(job, work, real, w_ring + at.stage * w_bytes, full(at.stage));
#pragma unroll
        for (int panel = 0; panel < Operands::kXBytes; ++panel) {
          CopyBox(x_ring + at.stage * kXBytes + panel * kPanelBytes, schedule.x_map,
                  step < work.steps ? top : -kTokens, real * PackedLayout::kDepth + panel * 64,
                  full(at.stage));
        }
      }
    }
    // The next kernel waits only for this one.
    AwaitEarlierKernels();
    return;
  }
  if constexpr (kTradesRegisters<Operands>) GrowRegisters<kTeams == 2 ? 112 : 232>();

  if (warp == 0 && grid.groups.list == nullptr) {
    Epilogue<Sum>{job}.Anticipate(int64_t{grid.WorkOf(blockIdx.x).tile_n} * PackedLayout::kRows +
                                  threadIdx.x * 4);
  }
  RingCursor at{team};
  await();
  auto state = operands.Prepare(job, w_ring);
  constexpr bool kFolds = requires { &Operands::Fold; };
  for (uint32_t number = first_job(team); number < jobs; number = grid.After(number, stride)) {
    if constexpr (requires { operands.Begin(state, job, BlockWork()); })
      operands.Begin(state, job, grid.WorkOf(number));
    if (grid.groups.list != nullptr) PrefetchNear(grid.GroupOf(number));
    int held = -1;
    // Every thread arrives for itself. One for each warp is no faster, and racecheck cannot follow
    // it.
    const auto release = [&] { empty(held).ArriveIf(held >= 0); };
    Sum sums[kTokens / 2] = {};
    Pin(sums);
    // With a path that skips the loop, the assembler would serialize every wgmma. So every job has
    // the same number of stages for each team; see the feeder.
    int steps_left = (grid.StepsOf(number) + sharing - 1) >> (sharing - 1);
    do {
      int run = steps_left;
      if constexpr (kFolds) run = min(run, Operands::kFoldedSteps);
      steps_left -= run;
      do {
        full(at.stage).Await(at.lap);
        operands.Multiply(state, x_ring + at.stage * kXBytes, at.stage * w_bytes, sums, release);
        held = at.stage;
        at.Advance(stages, kTeams);
      } while (--run > 0);
      AwaitWgmma<0>();
      if constexpr (kFolds) operands.Fold(state, sums);
    } while (kFolds && steps_left > 0);
    Pin(sums);
    release();
    if (sharing == 2) {
      AddTeams(sums, team, sums_at(w_ring + stages * w_bytes));
      if (team != 0) continue;
    }
    // Only now, since the loop has no registers to spare.
    const uint32_t ended = Keep(number);
    if (!AddCut(sums, schedule.meeting, grid, number)) continue;
    const BlockWork work = grid.WorkOf(ended);
    const SlabExchange<Sum, kTokens> exchange(grid, grid.SplitOf(number), sums_at(x_ring));
    if (grid.splits.value > 1 && !exchange.Add(sums, received)) break;
    if (schedule.direct) {
      WriteDirect(job, work, sums);
    } else {
      if (grid.splits.value == 1) SyncFirst<kSlabThreads>();
      WriteShared(job, work, sums, exchange.slot());
    }
  }
}

template <int kTokens, class Operands>
void LaunchHopperKernel(const Operands& operands, const Multiplication& job, const MatmulPlan& plan,
                        Launcher& launcher) {
  const ops::Dense& dense = job.dense;
  HopperSchedule schedule{
      {},
      {job, kTokens, PackedLayout::kRows, PackedLayout::kDepth, plan.splits, plan.cut},
      {plan, launcher},
      plan.stages};
  const int tokens = schedule.grid.tile_rows * job.terms;
  schedule.x_bytes = tokens * PackedLayout::kDepth * Operands::kXBytes;
  launcher.Note(
      MapMatrix(dense.x, Operands::kXBytes, dense.m * job.terms, dense.k, tokens, schedule.x_map));
  const int64_t jobs = schedule.grid.MostJobs();
  schedule.direct = CanWriteDirect<typename Operands::Sum>(job);
  const int64_t resident = launcher.gpu().multiprocessors;
  const bool persists = schedule.direct && plan.splits == 1 && jobs > resident && jobs <= INT32_MAX;
  schedule.apart = persists && plan.cut.tiles == 0 && schedule.grid.steps <= 32;
  launcher.Launch(
      HopperKernel<kTokens, Operands>,
      {persists ? resident : jobs, kHopperThreads<Operands>, plan.shared_bytes, plan.splits, true},
      schedule, operands, job);
}

// The weights' half of the operands, for any packed layout.
struct PackedSource {
  QUANTD_HD static int WeightBytes(const Multiplication& job) { return job.layout.chunk_bytes(); }

  __device__ __forceinline__ static void Anticipate(const Multiplication& job,
                                                    const BlockWork& work, int steps) {
    PrefetchBulk(ChunkOf(job, work, work.tile_n, work.first_step),
                 min(work.steps, steps) * WeightBytes(job));
  }

  __device__ __forceinline__ static void Request(const Multiplication& job, const BlockWork& work,
                                                 int step, uint32_t w, Barrier full) {
    const bool once = job.groups.list != nullptr || work.rows == job.dense.m;
    CopyBulk(w, ChunkOf(job, work, work.tile_n, step), WeightBytes(job), full, once);
  }
};

}  // namespace quantd::cuda
