// The portable matmul over packed weights.
#pragma once

#include "kernels/cuda/matmul/portable_kernel.cuh"

namespace quantd::cuda {

template <class Unpacker>
struct PortableOperands {
  template <int kWarpSlabs>
  struct For : LaneWeights<Unpacker, kWarpSlabs> {
    using Sum = float;
    using Value = typename Unpacker::Value;
    static constexpr int kXBytes = 2;
    static constexpr int kTerms = Unpacker::kTerms;
    static constexpr bool kFactored =
        std::is_same_v<Unpacker, ShortLevelsUnpacker<Unpacker::kBits>>;

    __device__ __forceinline__ For(const Multiplication& job, uint32_t w, int slab,
                                   const auto& meanwhile)
        : LaneWeights<Unpacker, kWarpSlabs>(
              w, slab, job.layout.words,
              ShareTable<Unpacker, 1>(job.tables, blockDim.x, meanwhile)) {}

    __device__ __forceinline__ static int WeightBytes(const Multiplication& job) {
      return job.layout.chunk_bytes();
    }

    __device__ __forceinline__ static void Request(const Multiplication& job, const BlockWork& work,
                                                   int64_t block, int step, uint32_t w) {
      constexpr int kCodeBytes = PackedLayout::kRows * PackedLayout::kDepth * Unpacker::kBits / 8;
      constexpr int kAtOnce = kPortableThreads * 16;
      const int mine = ThreadInTeam() * 16;
      const uint8_t* chunk = ChunkOf(job, work, block, step);
#pragma unroll
      for (int at = 0; at < kCodeBytes; at += kAtOnce) CopyAsync(w + mine + at, chunk + mine + at);
      // Only the unusual layouts have more than one round of parameters.
#pragma unroll 1
      for (int at = kCodeBytes + mine; at < WeightBytes(job); at += kAtOnce) {
        CopyAsync(w + at, chunk + at);
        if (!FragmentUnpacker<Unpacker>) break;
      }
    }
  };
};

template <class T>
void LaunchPortable(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher) {
  const auto launch = [&]<class Unpacker>(Unpacker) {
    LaunchPortableKernel<PortableOperands<Unpacker>::template For, Unpacker::kAllTiles>(job, plan,
                                                                                        launcher);
  };
  if constexpr (std::is_same_v<T, float>) {
    if (job.layout.short_levels) {
      return format::VisitWidth<4, 8>(job.layout.bits,
                                      [&]<int kBits>() { launch(ShortLevelsUnpacker<kBits>{}); });
    }
  }
  VisitUnpacker<T>(weights, job.layout, launch);
}

}  // namespace quantd::cuda
