// Where the head and the tail of a cut tile add their sums.
//
// Whichever ends first leaves its sums in scratch, and the other adds them to its own. So no block
// waits for one that has not started, and since two terms commute, the order changes no result.
#pragma once

#include <cuda/atomic>
#include <random>

#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/scratch.h"

namespace quantd::cuda {

class Meeting {
 public:
  Meeting(const MatmulPlan& plan, Launcher& launcher)
      : scratch_(plan, launcher), writing_(Mark()) {}

  // The first `threads` threads of a job's block call it. They then `leave` their sums at an
  // address, or `take` the other's from there. Returns whether the tile is theirs to write.
  template <class Sum>
  __device__ __forceinline__ bool Join(const TileGrid& grid, uint32_t job, int threads,
                                       const auto& leave, const auto& take) const {
    if (job < grid.first_head) return true;
    const uint32_t tile = grid.HeadOf(job) - grid.first_head;
    auto* sums =
        reinterpret_cast<format::Vector<Sum, 4>*>(scratch_.sums + tile * scratch_.tile_words);
    const ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device> state(scratch_.states[tile]);
    const uint64_t written = writing_ + 1;
    const bool leads = threadIdx.x == 0;
    uint64_t seen = leads ? state.exchange(writing_, ::cuda::memory_order_acquire) : 0;
    if (!AnyOfFirst(threads, seen == writing_ || seen == written)) {
      leave(sums);
      AnyOfFirst(threads, false);
      if (leads) state.store(written, ::cuda::memory_order_release);
      return false;
    }
    // All take part, or the assembler would keep the callers' loops out of uniform registers.
    while (AnyOfFirst(threads, seen == writing_)) {
      if (leads) seen = state.load(::cuda::memory_order_acquire);
    }
    if (leads) state.store(0, ::cuda::memory_order_relaxed);
    take(sums);
    return true;
  }

 private:
  // To clear the states would take a launch. So any value but two means that nobody has come. They
  // are random, so that no caller's bytes can have left them in scratch, and none outlives its
  // tile.
  static uint64_t Mark() {
    static const uint64_t kMark = [] {
      std::random_device device;
      return std::uniform_int_distribution<uint64_t>(1, UINT64_MAX - 1)(device);
    }();
    return kMark;
  }

  CutScratch scratch_;
  uint64_t writing_;
};

}  // namespace quantd::cuda
