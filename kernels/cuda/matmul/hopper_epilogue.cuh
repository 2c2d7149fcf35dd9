// The two ways in which a block of the Hopper kernel writes its tile.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/hopper_ptx.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {

template <class Sum>
bool CanWriteDirect(const Multiplication& job) {
  return job.terms == 1 && (SizeOf(job.dense.y_dtype) == 2 || !std::is_integral_v<Sum>);
}

// Writes `four(i)`, the outputs of sums i to i + 3, to every eighth of `rows` rows from `row` on.
// All the lanes must call it.
template <class Element, int kCount>
__device__ __forceinline__ void WriteFours(const ops::Dense& dense, int64_t row, int64_t col,
                                           int rows, const auto& four) {
  using Whole = decltype(four(0));
  if (col >= dense.n) rows = 0;
  if (dense.n % 4 == 0) {
    Whole* out = static_cast<Whole*>(dense.y) + (row * dense.n + col) / 4;
#pragma unroll
    for (int i = 0; i < kCount; i += 4, out += 2 * dense.n) {
      const Whole whole = four(i);
      if (2 * i < rows) *out = whole;
    }
    return;
  }
  Element* out = static_cast<Element*>(dense.y) + row * dense.n + col;
  const auto cols = static_cast<int>(min(dense.n - col, int64_t{4}));
#pragma unroll
  for (int i = 0; i < kCount; i += 4, out += 8 * dense.n) {
    const auto elements = format::BitCast<format::Vector<Element, 4>>(four(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (2 * i < rows && j < cols) out[j] = elements.at[j];
    }
  }
}

// Straight from registers, so that the stages are free to fill with the next tile. Each token's 16
// outputs of a warp make whole sectors.
template <class Sum, int kCount>
__device__ __forceinline__ void WriteDirect(const Multiplication& job, const BlockWork& work,
                                            Sum (&sums)[kCount]) {
  constexpr bool kInt8 = std::is_integral_v<Sum>;
  const Epilogue<Sum> epilogue{job, work.offset};
  const ops::Dense& dense = job.dense;
  const int lane = threadIdx.x % kWarp;
  const int64_t slab =
      int64_t{work.tile_n} * PackedLayout::kRows + threadIdx.x / kWarp % kSlabs * 16;
  const typename Epilogue<Sum>::Column columns[] = {epilogue.ColumnAt(slab + OutputOfSum<Sum>(0)),
                                                    epilogue.ColumnAt(slab + OutputOfSum<Sum>(2))};
  float values[kCount];
  if (job.row_gains == nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = epilogue.Value(sums[i], 1, columns[i / 2 % 2]);
  } else {
    const float* gains = job.row_gains + work.top;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          epilogue.Value(sums[i], gains[min(TokenOfSum(i), work.rows - 1)], columns[i / 2 % 2]);
    }
  }

  if (!kInt8 && dense.y_dtype == DType::kF32) {
    // Two lanes have four outputs of two tokens between them. Each takes one token.
    const bool second = (lane & 4) != 0;
    const int token = lane % 4 * 2 + (second ? 1 : 0);
    return WriteFours<float, kCount>(
        dense, work.top + token, slab + lane / 8 * 4, work.rows - token, [&](int i) {
          const float low = __shfl_xor_sync(kAllLanes, second ? values[i] : values[i + 1], 4);
          const float high = __shfl_xor_sync(kAllLanes, second ? values[i + 2] : values[i + 3], 4);
          return second ? float4{low, values[i + 1], high, values[i + 3]}
                        : float4{values[i], low, values[i + 2], high};
        });
  }
  const int64_t col = slab + (kInt8 ? lane % 2 * 8 + lane % 4 / 2 * 4 : lane % 4 * 4);
  WriteFours<uint16_t, kCount>(dense, work.top + lane / 4, col, work.rows - lane / 4, [&](int i) {
    const uint2 four{TransposeMatrix(epilogue.Narrow(values[i], values[i + 1])),
                     TransposeMatrix(epilogue.Narrow(values[i + 2], values[i + 3]))};
    if (!kInt8) return four;
    // Each lane has two outputs from each half of the slab. Neighbours trade one pair.
    const uint32_t traded = __shfl_xor_sync(kAllLanes, lane % 2 == 0 ? four.y : four.x, 1);
    return lane % 2 == 0 ? uint2{four.x, traded} : uint2{traded, four.y};
  });
}

// Through shared memory, where `tile` takes the place of the stages. The blocks that split K add
// their sums in the order of their ranks, each for its share of the rows.
template <class Sum, int kCount>
__device__ __forceinline__ void WriteShared(const Multiplication& job, const BlockWork& work,
                                            const Sum (&sums)[kCount], Sum* tile, int splits) {
  using Four = format::Vector<Sum, 4>;
  constexpr int kPitch = SumPitch(1);
  const Epilogue<Sum> epilogue{job, work.offset};
  const auto cluster = cooperative_groups::this_cluster();
  const int warp = threadIdx.x / kWarp;
  const int offset = threadIdx.x % kWarp * 4;
  const auto quad = epilogue.QuadAt(int64_t{work.tile_n} * PackedLayout::kRows + offset);
  SyncFirst<kSlabThreads>();
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    tile[TokenOfSum(i) * kPitch + warp * 16 + OutputOfSum<Sum>(i)] = sums[i];
  if (splits > 1) {
    cluster.sync();
  } else {
    SyncFirst<kSlabThreads>();
  }
  const int rows = quad.col < job.dense.n ? work.rows : 0;
  // A read from another block takes long, so a wide tile starts those of two rows at once.
  constexpr int kAtOnce = kCount > 16 ? 2 : 1;
  const int stride = kSlabs * splits;
  for (int first = warp * splits + work.split; first < rows; first += kAtOnce * stride) {
    Four totals[kAtOnce] = {};
#pragma unroll 1
    for (int term = job.terms - 1; term >= 0; --term) {
      Four parts[kAtOnce][kMaxCluster];
#pragma unroll
      for (int i = 0; i < kAtOnce * kMaxCluster; ++i) {
        const int row = first + i / kMaxCluster * stride;
        const int rank = i % kMaxCluster;
        auto* mine = reinterpret_cast<Four*>(tile + (row * job.terms + term) * kPitch + offset);
        parts[i / kMaxCluster][rank] = {};
        if (rank < splits && row < rows)
          parts[i / kMaxCluster][rank] = splits == 1 ? *mine : *cluster.map_shared_rank(mine, rank);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kMaxCluster; ++i)
        Add(totals[i / kMaxCluster], parts[i / kMaxCluster][i % kMaxCluster]);
    }
#pragma unroll 1
    for (int row = first; row < min(first + kAtOnce * stride, rows); row += stride) {
      epilogue.Write(work.top + row, quad, totals[0]);
      totals[0] = totals[kAtOnce - 1];
    }
  }
}

}  // namespace quantd::cuda
