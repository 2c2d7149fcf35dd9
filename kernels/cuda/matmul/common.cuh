// What the matmul kernels share, and the launcher of each.
#pragma once

#include <bit>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/matmul/plan.h"

namespace quantd::cuda {

template <class T>
inline constexpr bool kIsF16 = std::is_same_v<T, format::F16>;

// A matmul as its main kernel sees it.
struct Multiplication {
  // Its x is what the tensor cores read: `terms` tokens for each of the m rows, k values apart.
  ops::Dense dense;
  int terms = 1;
  // For int8, the weights' rows, which are k bytes apart too.
  const uint8_t* packed = nullptr;
  PackedLayout layout = {};
  const void* tables = nullptr;
  // Each that is set multiplies the sums: one for each row, one for all, and one for each output.
  // Outside int8, the last are the layout's ranges, and stand for their PowerScale.
  const float* row_gains = nullptr;
  const float* gain = nullptr;
  const float* columns = nullptr;
  Groups groups = {};

  const PackedLayout::Trailer* trailer() const {
    return reinterpret_cast<const PackedLayout::Trailer*>(packed + layout.trailer_offset());
  }
};

// All that comes from the weights.
inline Multiplication Over(const format::Matrix& weights, const void* packed,
                           const PackedLayout& layout) {
  const auto* bytes = static_cast<const uint8_t*>(packed);
  Multiplication job{{}, 1, bytes, layout, weights.storage.tables};
  if (layout.form == PackedLayout::Form::kLevels) job.tables = bytes + layout.table_offset();
  if (layout.has_gain) job.gain = &job.trailer()->gain;
  return job;
}

template <class U>
QUANTD_HD const U* Moved(const U* pointer, int64_t bytes) {
  return reinterpret_cast<const U*>(reinterpret_cast<const uint8_t*>(pointer) + bytes);
}

// The power of two that brings a largest magnitude to between 2^14 and 2^15, and its inverse.
struct PowerScale {
  float up;
  float down;

  __device__ __forceinline__ explicit PowerScale(float amax) {
    const uint32_t exponent = max(__float_as_uint(amax) >> 23 & 0xff, 15U);
    up = __uint_as_float((268 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }
};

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

// A *job* is one block's work on one tile. Those that split a tile, or share its x, are
// consecutive, and make a *unit*. Units run down a band of a few rows of tiles and then along N, so
// that those in flight share both their operands in L2. With groups they run along N.
struct TileGrid {
  static constexpr uint32_t kBand = 4;

  Groups groups;
  int64_t m;
  int tile_rows;
  uint32_t tiles_m;
  int splits;
  // Jobs side by side along N that share their x.
  int abreast;
  Divisor unit_jobs;
  // Units along N.
  Divisor columns;
  Divisor last_band;
  // Every split has this many steps, and the first `longer` have one more.
  int steps;
  int longer;

  TileGrid(const Multiplication& job, int tokens, int outputs, int depth, int split_count,
           int side_by_side = 1)
      : groups(job.groups),
        m(job.dense.m),
        tile_rows(tokens / job.terms),
        tiles_m(groups.list != nullptr ? groups.most : format::CeilDiv(m, tile_rows)),
        splits(split_count),
        abreast(side_by_side),
        unit_jobs(int64_t{splits} * abreast),
        columns(format::CeilDiv(job.dense.n, outputs) / abreast),
        last_band(tiles_m % kBand),
        steps(static_cast<int>(format::CeilDiv(job.dense.k, depth) / splits)),
        longer(static_cast<int>(format::CeilDiv(job.dense.k, depth) % splits)) {}

  int64_t MostJobs() const { return int64_t{tiles_m} * columns.value * unit_jobs.value; }

  __device__ __forceinline__ uint32_t Jobs() const {
    return (groups.list != nullptr ? *groups.count : tiles_m) * columns.value * unit_jobs.value;
  }

  __device__ __forceinline__ int SplitOf(uint32_t job) const {
    return abreast > 1 ? 0 : static_cast<int>(unit_jobs.Remainder(job));
  }
  __device__ __forceinline__ int StepsOf(uint32_t job) const {
    return steps + (SplitOf(job) < longer ? 1 : 0);
  }
  __device__ __forceinline__ const Group* GroupOf(uint32_t job) const {
    return groups.list + columns.Quotient(unit_jobs.Quotient(job));
  }

  __device__ __forceinline__ BlockWork WorkOf(uint32_t job) const {
    const uint32_t unit = unit_jobs.Quotient(job);
    const int split = SplitOf(job);
    BlockWork work{split, split * steps + min(split, longer), StepsOf(job)};
    if (groups.list != nullptr) {
      const Group group = *GroupOf(job);
      work.tile_n = columns.Remainder(unit);
      work.rows = group.rows;
      work.top = group.top;
      work.offset = group.number * groups.stride;
    } else {
      const uint32_t first = columns.Quotient(unit) / kBand * kBand;
      const uint32_t within = unit - first * columns.value;
      const bool whole = first + kBand <= tiles_m;
      work.tile_n = whole ? within / kBand : last_band.Quotient(within);
      work.top =
          int64_t{first + within - work.tile_n * (whole ? kBand : last_band.value)} * tile_rows;
      work.rows = static_cast<int>(min(m - work.top, int64_t{tile_rows}));
    }
    if (abreast > 1) work.tile_n = work.tile_n * abreast + unit_jobs.Remainder(job);
    return work;
  }
};

__device__ __forceinline__ const uint8_t* ChunkOf(const Multiplication& job, const BlockWork& work,
                                                  int64_t block, int step) {
  return job.packed + work.offset + (block * job.layout.steps + step) * job.layout.chunk_bytes();
}

// Calls `f<kTokens>()` for the one of `kTiles` that is `tokens`.
template <auto kTiles, class F>
void VisitTile(int tokens, const F& f) {
  [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    format::VisitWidth<kTiles[kAt]...>(tokens, f);
  }(std::make_index_sequence<kTiles.size()>());
}

template <class T>
void LaunchHopper(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher);
void LaunchHopperFp8(const Multiplication& job, DType scales, const MatmulPlan& plan,
                     Launcher& launcher);
void LaunchHopperInt8(const Multiplication& job, const MatmulPlan& plan, Launcher& launcher);
void LaunchNarrow(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher);
void LaunchBackward(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher);
template <class T>
void LaunchPortable(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher);

// Which of a matmul's outputs the plain kernel computes.
struct PlainScope {
  // If set, none unless this is nonzero.
  const uint32_t* only_if = nullptr;
  // With groups, only those of this number. `weights` are theirs.
  int number = 0;
};
// Its x is the caller's. With `row_gains`, those are the scales by which it quantizes x to FP8.
void LaunchPlain(const Multiplication& job, const format::Matrix& weights, bool transpose,
                 int splits, const PlainScope& scope, Launcher& launcher);

// Gives a job the x that its plan wants, in scratch. With `launches` clear, it is there already.
void Stage(Multiplication& job, const Feed& feed, bool fp8_rows, bool launches, Launcher& launcher);

// A task's matmul, or with groups one for each of `sets` like weights.
void Multiply(const ops::MatmulTask& task, const MatmulPlan& plan, const Groups& groups,
              int64_t sets, Launcher& launcher, Phase phase = Phase::kAll);
void PrepackAny(const ops::PrepackTask& task, const PackedLayout& layout, Launcher& launcher);
void PadInt8(const int8_t* rows, int64_t count, int64_t cols, int8_t* out, Launcher& launcher);
cudaError_t RunInt8(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context);

}  // namespace quantd::cuda
