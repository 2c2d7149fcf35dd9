// How the teams of a block of the Hopper kernel, the two parts of a cut tile, and the blocks of a
// cluster add their sums.
#pragma once

#include "kernels/cuda/matmul/hopper_ptx.cuh"
#include "kernels/cuda/matmul/meeting.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {

// Gives the first team the sums of both.
template <class Sum, int kCount>
__device__ __forceinline__ void AddTeams(Sum (&sums)[kCount], int team, Sum* second) {
  static_assert(sizeof(sums) * kSlabThreads == TeamSumBytes(2, 2 * kCount));
  second += threadIdx.x % kSlabThreads * 4;
  if (team == 1) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      format::StoreAligned(second + i * kSlabThreads, FourAt(sums + i));
  }
  SyncFirst<2 * kSlabThreads>();
  if (team == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      AddFour(sums + i, format::LoadAligned<format::Vector<Sum, 4>>(second + i * kSlabThreads));
  }
  SyncFirst<2 * kSlabThreads>();
}

// The first team calls it. Returns whether it has the total.
template <class Sum, int kCount>
__device__ __forceinline__ bool AddCut(Sum (&sums)[kCount], const Meeting& meeting,
                                       const TileGrid& grid, uint32_t job) {
  using Four = format::Vector<Sum, 4>;
  const auto leave = [&](Four* fours) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      (fours + threadIdx.x)[i / 4 * kSlabThreads] = FourAt(sums + i);
  };
  const auto take = [&](const Four* fours) {
    // Without a loop, the assembler would start all the loads at once, and run out of registers.
    constexpr int kAtOnce = kCount > 64 ? kCount / 2 : kCount;
#pragma unroll 1
    for (int first = 0; first < kCount; first += kAtOnce, fours += kAtOnce / 4 * kSlabThreads) {
      Four others[kAtOnce / 4];
#pragma unroll
      for (int i = 0; i < kAtOnce / 4; ++i) others[i] = (fours + threadIdx.x)[i * kSlabThreads];
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        if (i / kAtOnce * kAtOnce == first) AddFour(sums + i, others[i % kAtOnce / 4]);
      }
    }
  };
  return meeting.Join<Sum>(grid, job, kSlabThreads, leave, take);
}

// The blocks that split K are dealt the tile's slabs in turn. Each sends its sums for the others'
// slabs into their slots, and adds those that it gets to its own, in the order of the senders'
// ranks.
template <class Sum, int kTokens>
class SlabExchange {
 public:
  // `slots` is where the stages start.
  __device__ __forceinline__ SlabExchange(const TileGrid& grid, int split, Sum* slots)
      : splits_(grid.splits.value), split_(split) {
    const uint32_t slab = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
    owner_ = grid.SplitOf(slab);
    slots_ = slots +
             (splits_ == 1 ? slab : grid.splits.Quotient(slab)) * SlotsOfWarp(splits_) * kSlotWords;
  }

  __device__ __forceinline__ static int IncomingBytes(const TileGrid& grid, int split) {
    const int slabs = grid.splits.Quotient(kSlabs - 1 - split) + 1;
    return slabs * (grid.splits.value - 1) * kTokens * 16 * sizeof(Sum);
  }

  // The first team calls it. Returns whether the warp has the total.
  __device__ __forceinline__ bool Add(Sum (&sums)[kTokens / 2], Barrier received) const {
    const Sum* mine = slots_ + threadIdx.x % kWarp * 4;
    SyncCluster();
    if (owner_ != split_) {
      const uint32_t to =
          InBlock(owner_, SharedAddress(mine + (split_ - (split_ > owner_ ? 1 : 0)) * kSlotWords));
      const uint32_t done = InBlock(owner_, received.address);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i += 4)
        Send(to + i * kWarp * sizeof(Sum), format::BitCast<uint4>(FourAt(sums + i)), done);
      return false;
    }
    received.AwaitSent();
#pragma unroll 1
    for (int others = splits_ - 1; others > 0; --others, mine += kSlotWords) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; i += 4)
        AddFour(sums + i, format::LoadAligned<format::Vector<Sum, 4>>(mine + i * kWarp));
    }
    return true;
  }

  // One that is the warp's own, once no stage is in use and the warp has the total.
  __device__ __forceinline__ Sum* slot() const { return slots_; }

 private:
  static constexpr int kSlotWords = kTokens * kSlotPitch;

  int splits_;
  int split_;
  int owner_;
  Sum* slots_;
};

}  // namespace quantd::cuda
