// The matmul for every GPU from sm_80 on, for any kind of operands: cp.async and mma.sync.
//
// A block has one or two rows of chunks and four warps. Each warp multiplies all of the tile's
// tokens by two or four slabs, so that one load of x from shared memory serves several. Where tiles
// are few, a block may have a second such *team*, which takes half of its steps.
//
// *Operands* know the weights' half of a stage, for kWarpSlabs:
//
//   Sum, Value, kXBytes                the types of the sums and of x, and the latter's size
//   kTerms                             fragments of weights that add up to one
//   WeightBytes(job)                   of one chunk
//   Request(job, work, block, step, w) starts to copy one
//   Operands(job, w, slab, meanwhile)  given the warp's first chunk. It calls `meanwhile`.
//   Unpack(offset, quarter, a, further)  as LaneWeights
//   kFactored                          whether those fragments lack the scales and offsets that
//                                      ParamsOf(further) then gives
#pragma once

#include "kernels/cuda/matmul/meeting.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {

inline constexpr int kPortableThreads = 4 * kWarp;

__device__ __forceinline__ int ThreadInTeam() { return threadIdx.x % kPortableThreads; }

__device__ __forceinline__ void SyncTeam(int team) {
  asm volatile(
      "{\n.reg .pred second;\nsetp.ne.s32 second, %0, 0;\n@!second bar.sync 1, 128;\n@second "
      "bar.sync 2, 128;\n}" ::"r"(team)
      : "memory");
}

// Adds a quarter's products to a slab's sums. Each term of the weights is two fragments.
template <class Value, int kFragments, int kGroups, class Sum>
__device__ __forceinline__ void AddProducts(const uint32_t (&a)[kFragments][4],
                                            const uint32_t (&b)[kGroups][4], Sum* sums) {
  constexpr bool kSumsLesser = SumsLesserTerms(8 * kGroups, kFragments / 2);
  Sum lesser[4 * kGroups] = {};
#pragma unroll
  for (int i = 0; i < kFragments * kGroups; ++i) {
    const int fragment = i / kGroups;
    const int group = i % kGroups;
    Mma<Value>((kSumsLesser && fragment >= 2 ? lesser : sums) + group * 4, a[fragment],
               b[group][fragment % 2 * 2], b[group][fragment % 2 * 2 + 1]);
  }
#pragma unroll
  for (int i = 0; i < 4 * kGroups && kSumsLesser; ++i) sums[i] += lesser[i];
}

// The same for weights that are level * scale + offset. `totals` are the sums of the quarter's x.
// One x of 1 gives a weight exactly.
template <int kGroups>
__device__ __forceinline__ void AddFactored(const uint32_t (&levels)[2][4],
                                            const uint32_t (&b)[kGroups][4],
                                            const float (&totals)[kGroups][4],
                                            const uint32_t (&params)[2][2], float* sums) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    float part[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      Mma<format::BF16>(part, levels[half], b[group][2 * half], b[group][2 * half + 1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[group * 4 + i] += fmaf(totals[group][i % 2], __uint_as_float(params[1][i / 2]),
                                  part[i] * __uint_as_float(params[0][i / 2]));
    }
  }
}

// Starts to copy kRows rows of kPanels times 128 bytes, from byte `left` on, as XTile lays them
// out. Rows past the `count`-th are left as they are, and what lies past a row's end is zeros.
template <int kRows, int kPanels>
__device__ __forceinline__ void RequestRows(uint32_t tile, const uint8_t* first, int count,
                                            int64_t pitch, int64_t left) {
  constexpr int kVectors = 8 * kPanels;
  constexpr int kAtOnce = kPortableThreads / kVectors;
  const int row = ThreadInTeam() / kVectors;
  const int64_t col = left + threadIdx.x % kVectors * 16;
  const uint8_t* from = first + row * pitch + (col < pitch ? col : 0);
  tile += XTile<kRows>::Offset(row, threadIdx.x % kVectors);
#pragma unroll
  for (int i = 0; i < kRows; i += kAtOnce, from += kAtOnce * pitch) {
    if (i < count - row) CopyAsync(tile + i * 128, from, col < pitch);
  }
}

// For the teams' sums in shared memory. Returns whether they are now the tile's totals.
template <int kTokens, int kChunks, class Sum>
__device__ __forceinline__ bool AddCut(Sum* tile, const Meeting& meeting, const TileGrid& grid) {
  using Four = format::Vector<Sum, 4>;
  constexpr int kFours = kChunks * PackedLayout::kRows / 4;
  constexpr int kOwn = kTokens * kFours / kPortableThreads;
  constexpr int kAtOnce = std::min(kOwn, 16);
  const auto own = [&](int i) -> Four& {
    const int row = (i * blockDim.x + threadIdx.x) / kFours;
    return reinterpret_cast<Four*>(tile + row * SumPitch(kChunks))[threadIdx.x % kFours];
  };
  const auto leave = [&](Four* fours) {
#pragma unroll 4
    for (int i = 0; i < kOwn; ++i) fours[i * blockDim.x + threadIdx.x] = own(i);
  };
  const auto take = [&](const Four* fours) {
#pragma unroll 1
    for (int first = 0; first < kOwn; first += kAtOnce) {
      Four others[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) others[i] = fours[(first + i) * blockDim.x + threadIdx.x];
      // Or each load would be put off until the one before it has been used.
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        AddFour(others[i].at, Four(own(first + i)));
        own(first + i) = others[i];
      }
    }
    __syncthreads();
  };
  return meeting.Join<Sum>(grid, blockIdx.x, blockDim.x, leave, take);
}

template <int kTokens, int kChunks, class Operands>
__global__ void __maxnreg__(PortableBlocks(kTokens, kChunks, Operands::kFactored) == 2 ? 255 : 168)
    PortableKernel(const TileGrid grid, int stages, const Meeting meeting,
                   const __grid_constant__ PartialSums<typename Operands::Sum> partial) {
  using Sum = typename Operands::Sum;
  using X = XTile<kTokens>;
  constexpr int kWarpSlabs = 2 * kChunks;
  constexpr int kXBytes = Operands::kXBytes * X::kPanelBytes;
  constexpr int kGroups = kTokens / 8;
  extern __shared__ uint4 memory[];
  const Multiplication& job = partial.job;
  AwaitEarlierKernels();
  if (blockIdx.x >= grid.Jobs()) return;
  BlockWork work = grid.WorkOf(blockIdx.x);
  const int lane = threadIdx.x % kWarp;
  const int warp = __shfl_sync(kAllLanes, ThreadInTeam() / kWarp, 0);
  const int team = __shfl_sync(kAllLanes, threadIdx.x / kPortableThreads, 0);
  const int teams = blockDim.x / kPortableThreads;
  if (teams > 1) {
    // racecheck loses track unless both teams pass as many barriers.
    if (team == 0 && work.steps % 2 != 0) SyncTeam(team);
    work.first_step += team * (work.steps / 2);
    work.steps = (work.steps + team) / 2;
  }
  const int w_bytes = Operands::WeightBytes(job);
  const int stage_bytes = kXBytes + kChunks * w_bytes;
  const uint32_t ring = SharedAddress(memory) + team * stages * stage_bytes;
  const int64_t pitch = job.dense.k * Operands::kXBytes;
  const auto* x = static_cast<const uint8_t*>(job.dense.x) + work.top * job.terms * pitch;
  const auto request = [&](int step, uint32_t stage) {
    if (step < work.steps) {
      step += work.first_step;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int64_t block = int64_t{work.tile_n} * kChunks + i;
        if (i == 0 || block * PackedLayout::kRows < job.dense.n)
          Operands::Request(job, work, block, step, stage + kXBytes + i * w_bytes);
      }
      RequestRows<kTokens, Operands::kXBytes>(stage, x, work.rows * job.terms, pitch,
                                              int64_t{step} * 128 * Operands::kXBytes);
    }
    CommitCopies();
  };
  const int first_slab = warp * kWarpSlabs;
  Operands operands(job, ring + kXBytes + first_slab / kSlabs * w_bytes, first_slab % kSlabs, [&] {
#pragma unroll 1
    for (int step = 0; step < stages - 1; ++step) request(step, ring + step * stage_bytes);
  });
  // For any table.
  __syncthreads();
  // A lane's addresses for ldmatrix, in each half of a panel.
  const uint32_t tokens[] = {Keep(ring + X::Offset(lane % 8, lane / 8)),
                             Keep(ring + X::Offset(lane % 8, 4 + lane / 8))};

  Sum sums[kWarpSlabs][kTokens / 2] = {};
  const int ring_bytes = stages * stage_bytes;
  int offset = 0;
  int vacant = ring_bytes - stage_bytes;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    if (stages == 2) AwaitCopies<0>();
    if (stages == 3) AwaitCopies<1>();
    AwaitCopies<2>();
    SyncTeam(team);
#pragma unroll
    for (int quarter = 0; quarter < 2 * Operands::kXBytes; ++quarter) {
      uint32_t b[kGroups][4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        LoadMatrices(b[group],
                     tokens[quarter % 2] + offset + quarter / 2 * X::kPanelBytes + group * 8 * 128);
      }
      float totals[kGroups][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kGroups && Operands::kFactored; ++i) {
        constexpr uint32_t kOnes = 0x3f803f80;
        const uint32_t ones[] = {kOnes, kOnes, kOnes, kOnes};
        Mma<format::BF16>(totals[i / 2], ones, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab) {
        uint32_t a[2 * Operands::kTerms][4];
        operands.Unpack(offset, quarter, a, slab);
        if constexpr (Operands::kFactored) {
          AddFactored(a, b, totals, operands.ParamsOf(slab), sums[slab]);
        } else {
          AddProducts<typename Operands::Value>(a, b, sums[slab]);
        }
        // Behind the first products, so that the tensor cores do not wait for it.
        if (quarter == 0 && slab == 0) request(step + stages - 1, ring + vacant);
      }
    }
    vacant = offset;
    offset = offset + stage_bytes == ring_bytes ? 0 : offset + stage_bytes;
  }

  // The sums take the place of the stages, and a thread then has four outputs of some rows.
  using Four = format::Vector<Sum, 4>;
  constexpr int kPitch = SumPitch(kChunks);
  constexpr int kFours = kChunks * PackedLayout::kRows / 4;
  const Epilogue<Sum> epilogue{job, work.offset};
  auto* tile = reinterpret_cast<Sum*>(memory);
  __syncthreads();
#pragma unroll
  for (int slab = 0; slab < kWarpSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      tile[(team * kTokens + TokenOfSum(i)) * kPitch + (first_slab + slab) * 16 +
           OutputOfSum<Sum>(i)] = sums[slab][i];
  }
  __syncthreads();
  if (!AddCut<kTokens, kChunks>(tile, meeting, grid)) return;
  const auto quad = epilogue.QuadAt((int64_t{work.tile_n} * kFours + threadIdx.x % kFours) * 4);
  if (quad.col >= job.dense.n) return;
#pragma unroll 2
  for (int row = threadIdx.x / kFours; row < work.rows; row += blockDim.x / kFours) {
    const Sum* mine = tile + row * job.terms * kPitch + threadIdx.x % kFours * 4;
    Four sum = format::LoadAligned<Four>(mine);
#pragma unroll 1
    for (int i = 1; i < job.terms * teams; ++i) {
      const int token = teams == 1 ? i : i % 2 * kTokens + i / 2;
      AddFour(sum.at, format::LoadAligned<Four>(mine + token * kPitch));
    }
    if (grid.splits.value == 1) {
      epilogue.Write(work.top + row, quad, sum);
    } else {
      partial.At(work.split, work.top + row, quad.col) = sum;
    }
  }
}

// `Operands<kWarpSlabs>` has the tiles that kAllTiles says.
template <template <int> class Operands, bool kAllTiles>
void LaunchPortableKernel(const Multiplication& job, const MatmulPlan& plan, Launcher& launcher) {
  const TileGrid grid(job, plan.tokens, plan.chunks * PackedLayout::kRows, PackedLayout::kDepth,
                      plan.splits, plan.cut);
  const PartialSums<typename Operands<2>::Sum> partial(job, plan.splits, launcher);
  const Meeting meeting(plan, launcher);
  VisitTile<kPortableTiles>(plan.tokens, [&]<int kTokens>() {
    format::VisitWidth<1, 2>(plan.chunks, [&]<int kChunks>() {
      if constexpr (HasPortableTile(kTokens, kChunks, kAllTiles, Operands<2>::kXBytes == 1,
                                    Operands<2>::kFactored)) {
        launcher.Launch(
            PortableKernel<kTokens, kChunks, Operands<2 * kChunks>>,
            {grid.MostJobs(), plan.teams * kPortableThreads, plan.shared_bytes, 1, true}, grid,
            plan.stages, meeting, partial);
      } else {
        launcher.Note(cudaErrorInvalidConfiguration);
      }
    });
  });
  partial.AddUp(launcher);
}

}  // namespace quantd::cuda
