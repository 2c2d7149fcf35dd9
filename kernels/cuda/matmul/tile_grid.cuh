// Which block of a matmul does what.
#pragma once

#include <bit>

#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {

// Divides numbers below 2^31 in three instructions.
struct Divisor {
  uint32_t value;
  int shift;
  uint32_t factor;

  explicit Divisor(int64_t divisor)
      : value(static_cast<uint32_t>(std::clamp<int64_t>(divisor, 1, INT32_MAX))),
        shift(std::bit_width(value - 1)),
        factor(static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1)) {}

  __device__ __forceinline__ uint32_t Quotient(uint32_t n) const {
    return (__umulhi(n, factor) + n) >> shift;
  }
  __device__ __forceinline__ uint32_t Remainder(uint32_t n) const {
    return n - Quotient(n) * value;
  }
};

// A block's tile, and its share of the steps along K.
struct BlockWork {
  int split;
  int first_step;
  int steps;
  uint32_t tile_n;
  // Of x and y.
  int rows;
  int64_t top;
  // From the first set of weights to the tile's.
  int64_t offset;
};

// A *job* is one block's work on one tile. Those that split a tile are consecutive. Tiles run down
// a band of a few rows of tiles and then along N, so that those in flight share both their operands
// in L2. With groups they run along N. With a Cut, the last tiles' jobs are their heads, and the
// tails follow them.
struct TileGrid {
  static constexpr uint32_t kBand = 4;

  Groups groups;
  int64_t m;
  uint32_t tiles_m;
  // They share the rows evenly.
  int tile_rows;
  Divisor splits;
  // Tiles along N.
  Divisor columns;
  Divisor last_band;
  // Every split has this many steps, and the first `longer` have one more.
  int steps;
  int longer;
  Cut cut;
  uint32_t first_head = UINT32_MAX;
  uint32_t first_tail = UINT32_MAX;

  TileGrid(const Multiplication& job, int tokens, int outputs, int depth, int split_count,
           const Cut& last_wave = {})
      : groups(job.groups),
        m(job.dense.m),
        tiles_m(groups.list != nullptr ? groups.most : format::CeilDiv(m, tokens / job.terms)),
        tile_rows(static_cast<int>(groups.list != nullptr ? std::min<int64_t>(m, tokens / job.terms)
                                                          : format::CeilDiv(m, tiles_m))),
        splits(split_count),
        columns(format::CeilDiv(job.dense.n, outputs)),
        last_band(tiles_m % kBand),
        steps(static_cast<int>(format::CeilDiv(job.dense.k, depth) / split_count)),
        longer(static_cast<int>(format::CeilDiv(job.dense.k, depth) % split_count)),
        cut(last_wave) {
    if (cut.tiles == 0) return;
    first_tail = tiles_m * columns.value;
    first_head = first_tail - cut.tiles;
  }

  int64_t MostJobs() const { return int64_t{tiles_m} * columns.value * splits.value + cut.tiles; }

  __device__ __forceinline__ uint32_t Jobs() const {
    return (groups.list != nullptr ? *groups.count : tiles_m) * columns.value * splits.value +
           cut.tiles;
  }
  // For blocks that take every `stride`-th job. Those that have no head share the tails.
  __device__ __forceinline__ uint32_t After(uint32_t job, uint32_t stride) const {
    if (job < first_head) return job + stride;
    return job < first_tail ? UINT32_MAX : job + stride - cut.tiles;
  }
  // The head of a tail, or else the job itself.
  __device__ __forceinline__ uint32_t HeadOf(uint32_t job) const {
    return job < first_tail ? job : job - cut.tiles;
  }

  __device__ __forceinline__ int SplitOf(uint32_t job) const {
    return static_cast<int>(splits.Remainder(job));
  }
  __device__ __forceinline__ int StepsOf(uint32_t job) const {
    if (job >= first_head) return job < first_tail ? steps - cut.steps : cut.steps;
    return steps + (SplitOf(job) < longer ? 1 : 0);
  }
  __device__ __forceinline__ const Group* GroupOf(uint32_t job) const {
    return groups.list + columns.Quotient(splits.Quotient(job));
  }

  __device__ __forceinline__ BlockWork WorkOf(uint32_t job) const {
    const uint32_t tile = splits.Quotient(HeadOf(job));
    const int split = SplitOf(job);
    BlockWork work{split, job < first_tail ? split * steps + min(split, longer) : steps - cut.steps,
                   StepsOf(job)};
    if (groups.list != nullptr) {
      const Group group = *GroupOf(job);
      work.tile_n = columns.Remainder(tile);
      work.rows = group.rows;
      work.top = group.top;
      work.offset = group.number * groups.stride;
    } else {
      const uint32_t first = columns.Quotient(tile) / kBand * kBand;
      const uint32_t within = tile - first * columns.value;
      const bool whole = first + kBand <= tiles_m;
      work.tile_n = whole ? within / kBand : last_band.Quotient(within);
      work.top =
          int64_t{first + within - work.tile_n * (whole ? kBand : last_band.value)} * tile_rows;
      work.rows = static_cast<int>(min(m - work.top, int64_t{tile_rows}));
    }
    return work;
  }
};

__device__ __forceinline__ const uint8_t* ChunkOf(const Multiplication& job, const BlockWork& work,
                                                  int64_t block, int step) {
  return job.packed + work.offset + (block * job.layout.steps + step) * job.layout.chunk_bytes();
}

}  // namespace quantd::cuda
