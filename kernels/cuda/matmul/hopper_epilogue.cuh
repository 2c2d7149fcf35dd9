// From a block's sums to y, for the Hopper kernel.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/matmul/hopper_ptx.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {

// A row of the tile of sums. The padding spreads a warp's writes over the banks.
inline constexpr int kSumPitch = PackedLayout::kRows + 4;

// `Finish` is ops::Dense or ops::Int8Layer, either of which can write any one output. Where y
// allows it, this writes four at a time.
template <class Finish>
struct Epilogue {
  static constexpr bool kScales = std::is_same_v<Finish, ops::Int8Layer>;
  using Sum = std::conditional_t<kScales, int32_t, float>;

  // What one output adds to its sums, and what scales them.
  struct Column {
    float bias;
    float stats;
  };

  Finish finish;

  QUANTD_HD const ops::Dense& dense() const {
    if constexpr (kScales) {
      return finish.dense;
    } else {
      return finish;
    }
  }

  QUANTD_HD bool vectors() const {
    if constexpr (kScales) {
      if (finish.outliers != nullptr) return false;
    }
    const DType type = dense().y_dtype;
    return (type == DType::kF16 || type == DType::kBF16) && dense().n % 4 == 0;
  }

  // The output, within its slab, of a thread's sum i. Int8 weights are not packed, and so come in
  // the tensor cores' own order.
  __device__ __forceinline__ static int Output(int i) {
    return kScales ? threadIdx.x % kWarp / 4 + i / 2 % 2 * 8 : OutputOfSum(i);
  }

  // Starts to fetch what ColumnAt reads. For the first warp.
  __device__ __forceinline__ void Anticipate(const BlockWork& work) const {
    const int64_t col =
        (int64_t{work.tile_n} * kWarp + threadIdx.x) * (PackedLayout::kRows / kWarp);
    PrefetchBias(dense(), col);
    if constexpr (kScales) {
      if (col < dense().n) Prefetch(finish.w_stats + col);
    }
  }

  // Past the matrix's edge these two repeat it. Adding -0 changes no value.
  __device__ __forceinline__ Column ColumnAt(int64_t col) const {
    col = min(col, dense().n - 1);
    Column column{dense().Biased(col, -0.0F), dense().Gain()};
    if constexpr (kScales) column.stats = finish.w_stats[col];
    return column;
  }
  __device__ __forceinline__ float Value(Sum sum, int64_t row, Column column) const {
    if constexpr (kScales) {
      const float row_stats = __ldg(finish.x_stats + min(row, dense().m - 1));
      return format::ScaleProduct(static_cast<float>(sum), row_stats, column.stats) + column.bias;
    } else {
      return fmaf(sum, column.stats, column.bias);
    }
  }

  __device__ __forceinline__ uint32_t Narrow(float low, float high) const {
    return dense().y_dtype == DType::kF16 ? NarrowPair<format::F16>(low, high)
                                          : NarrowPair<format::BF16>(low, high);
  }
  __device__ __forceinline__ uint2* Address(int64_t row, int64_t col) const {
    return reinterpret_cast<uint2*>(static_cast<uint16_t*>(dense().y) + row * dense().n + col);
  }

  // Straight from registers, so that the stages are free to fill with the next tile. For whole sums
  // and vectors() only. Each token's 16 outputs of a warp make one 32-byte sector.
  template <int kCount>
  __device__ __forceinline__ void WriteDirect(const Sum (&sums)[kCount], int64_t top,
                                              int64_t left) const {
    const int lane = threadIdx.x % kWarp;
    const int64_t slab = left + threadIdx.x / kWarp * 16;
    const Column columns[] = {ColumnAt(slab + Output(0)), ColumnAt(slab + Output(2))};
    const int64_t col = slab + (kScales ? lane % 2 * 8 + lane % 4 / 2 * 4 : lane % 4 * 4);
    const int rows = col < dense().n ? static_cast<int>(dense().m - top) - lane / 4 : 0;
    uint2* out = Address(top + lane / 4, col);
#pragma unroll
    for (int i = 0; i < kCount; i += 4, out += 2 * dense().n) {
      const auto pair = [&](int at) {
        const Column column = columns[at / 2 % 2];
        return TransposeMatrix(Narrow(Value(sums[at], top + TokenOfSum(at), column),
                                      Value(sums[at + 1], top + TokenOfSum(at + 1), column)));
      };
      uint2 four{pair(i), pair(i + 2)};
      if constexpr (kScales) {
        // Each lane has two outputs from each half of the slab. Neighbours trade one pair.
        const uint32_t traded = __shfl_xor_sync(kAllLanes, lane % 2 == 0 ? four.y : four.x, 1);
        four = lane % 2 == 0 ? uint2{four.x, traded} : uint2{traded, four.y};
      }
      if (2 * i < rows) *out = four;
    }
  }

  // Through shared memory, where `tile` takes the place of the stages. The blocks of a cluster add
  // their sums in the order of their ranks, each for its share of the rows.
  template <int kCount>
  __device__ __forceinline__ void WriteShared(const Sum (&sums)[kCount], Sum* tile, int64_t top,
                                              int64_t left, int split, int splits) const {
    using Four = format::Vector<Sum, 4>;
    const auto cluster = cooperative_groups::this_cluster();
    const int warp = threadIdx.x / kWarp;
    const int offset = threadIdx.x % kWarp * 4;
    const int64_t col = left + offset;
    const Column columns[] = {ColumnAt(col), ColumnAt(col + 1), ColumnAt(col + 2),
                              ColumnAt(col + 3)};
    SyncFirst<kSlabThreads>();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      tile[TokenOfSum(i) * kSumPitch + warp * 16 + Output(i)] = sums[i];
    if (splits > 1) {
      cluster.sync();
    } else {
      SyncFirst<kSlabThreads>();
    }
    const int rows =
        col < dense().n ? static_cast<int>(min(dense().m - top, int64_t{2 * kCount})) : 0;
    for (int row = warp * splits + split; row < rows; row += kSlabs * splits) {
      auto* mine = reinterpret_cast<Four*>(tile + row * kSumPitch + offset);
      // All the reads start before the first addition needs one.
      Four parts[kMaxCluster];
#pragma unroll
      for (int rank = 0; rank < kMaxCluster; ++rank) {
        if (rank < splits) parts[rank] = splits == 1 ? *mine : *cluster.map_shared_rank(mine, rank);
      }
      Four sum = parts[0];
#pragma unroll
      for (int i = 4; i < 4 * kMaxCluster; ++i) {
        if (i / 4 < splits) sum.at[i % 4] += parts[i / 4].at[i % 4];
      }
      if (vectors()) {
        const auto value = [&](int i) { return Value(sum.at[i], top + row, columns[i]); };
        *Address(top + row, col) = {Narrow(value(0), value(1)), Narrow(value(2), value(3))};
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (col + i < dense().n) finish(top + row, col + i, sum.at[i]);
        }
      }
    }
    // A block's shared memory must outlive its neighbours' reads.
    if (splits > 1) ClusterFarewell();
  }
};

}  // namespace quantd::cuda
