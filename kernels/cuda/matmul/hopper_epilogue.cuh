// The two ways in which a warp of the Hopper kernel writes its slab of a tile.
#pragma once

#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {

template <class Sum>
bool CanWriteDirect(const Multiplication& job) {
  return job.terms == 1 && job.dense.n % 4 == 0 &&
         (SizeOf(job.dense.y_dtype) == 2 || !std::is_integral_v<Sum>);
}

__device__ __forceinline__ int64_t FirstOutput(const BlockWork& work) {
  return int64_t{work.tile_n} * PackedLayout::kRows + threadIdx.x / kWarp % kSlabs * 16;
}

// Those of a tile's rows, dealt to the lanes in turn, so that one wait serves for all.
template <int kTokens>
struct RowGains {
  float at[format::CeilDiv(kTokens, kWarp)];

  __device__ __forceinline__ RowGains(const Multiplication& job, const BlockWork& work) {
#pragma unroll
    for (int row = 0; row < kTokens; row += kWarp)
      at[row / kWarp] = Epilogue<float>{job}.RowGain(work.top + row + threadIdx.x % kWarp);
  }
};

// Writes `four(i)`, the outputs of sums i to i + 3, to every eighth of `rows` rows from `row` on.
// All the lanes must call it.
template <int kCount>
__device__ __forceinline__ void WriteFours(const ops::Dense& dense, int64_t row, int64_t col,
                                           int rows, const auto& four) {
  using Whole = decltype(four(0));
  if (col >= dense.n) rows = 0;
  Whole* out = static_cast<Whole*>(dense.y) + (row * dense.n + col) / 4;
#pragma unroll
  for (int i = 0; i < kCount; i += 4, out += 2 * dense.n) {
    const Whole whole = four(i);
    if (2 * i < rows) *out = whole;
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
  const int64_t slab = FirstOutput(work);
  const RowGains<2 * kCount> gains(job, work);
  const typename Epilogue<Sum>::Column columns[] = {epilogue.ColumnAt(slab + OutputOfSum<Sum>(0)),
                                                    epilogue.ColumnAt(slab + OutputOfSum<Sum>(2))};
  float values[kCount];
  if (job.row_gains == nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = epilogue.Value(sums[i], 1, columns[i / 2 % 2]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += i % 2 == 0 ? 1 : 3) {
      const float gain = __shfl_sync(kAllLanes, gains.at[i / 16], TokenOfSum(i % 16));
      values[i] = epilogue.Value(sums[i], gain, columns[0]);
      values[i + 2] = epilogue.Value(sums[i + 2], gain, columns[1]);
    }
  }

  if (!kInt8 && dense.y_dtype == DType::kF32) {
    // Two lanes have four outputs of two tokens between them. Each takes one token.
    const bool second = (lane & 4) != 0;
    const int token = lane % 4 * 2 + (second ? 1 : 0);
    return WriteFours<kCount>(
        dense, work.top + token, slab + lane / 8 * 4, work.rows - token, [&](int i) {
          const float low = __shfl_xor_sync(kAllLanes, second ? values[i] : values[i + 1], 4);
          const float high = __shfl_xor_sync(kAllLanes, second ? values[i + 2] : values[i + 3], 4);
          return second ? float4{low, values[i + 1], high, values[i + 3]}
                        : float4{values[i], low, values[i + 2], high};
        });
  }
  const int64_t col = slab + (kInt8 ? lane % 2 * 8 + lane % 4 / 2 * 4 : lane % 4 * 4);
  WriteFours<kCount>(dense, work.top + lane / 4, col, work.rows - lane / 4, [&](int i) {
    const uint2 four{TransposeMatrix(epilogue.Narrow(values[i], values[i + 1])),
                     TransposeMatrix(epilogue.Narrow(values[i + 2], values[i + 3]))};
    if (!kInt8) return four;
    // Each lane has two outputs from each half of the slab. Neighbours trade one pair.
    const uint32_t traded = __shfl_xor_sync(kAllLanes, lane % 2 == 0 ? four.y : four.x, 1);
    return lane % 2 == 0 ? uint2{four.x, traded} : uint2{traded, four.y};
  });
}

// Through the warp's slot. A lane then has one output of every second row, so that a store's
// elements are adjacent wherever the rows start.
template <class Sum, int kCount>
__device__ __forceinline__ void WriteShared(const Multiplication& job, const BlockWork& work,
                                            const Sum (&sums)[kCount], Sum* slot) {
  constexpr int kAtOnce = 8;
  const Epilogue<Sum> epilogue{job, work.offset};
  const ops::Dense& dense = job.dense;
  const int lane = threadIdx.x % kWarp;
  const int64_t col = FirstOutput(work) + lane % 16;
  const RowGains<2 * kCount> gains(job, work);
  const auto column = epilogue.ColumnAt(col);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kCount; ++i) slot[TokenOfSum(i) * kSlotPitch + OutputOfSum<Sum>(i)] = sums[i];
  // The gains lie in the padding.
  float* padding = reinterpret_cast<float*>(slot) + 16;
#pragma unroll
  for (int row = 0; row < 2 * kCount; row += kWarp) {
    if (row + lane < 2 * kCount) padding[(row + lane) * kSlotPitch] = gains.at[row / kWarp];
  }
  __syncwarp();

  const int rows = col < dense.n ? work.rows : 0;
#pragma unroll 1
  for (int first = lane / 16; first < rows; first += 2 * kAtOnce) {
    const auto row = [&](int i) { return min(first + 2 * i, rows - 1) * kSlotPitch; };
    Sum totals[kAtOnce] = {};
#pragma unroll 1
    for (int term = job.terms - 1; term >= 0; --term) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        totals[i] += slot[row(i) * job.terms + term * kSlotPitch + lane % 16];
    }
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      values[i] = epilogue.Value(totals[i], padding[row(i)], column);
    const auto write = [&](const auto& element) {
      auto* out = static_cast<decltype(element(0))*>(dense.y) + (work.top + first) * dense.n + col;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, out += 2 * dense.n) {
        const auto value = element(i);
        if (first + 2 * i < rows) *out = value;
      }
    };
    if (dense.y_dtype == DType::kF32) {
      write([&](int i) { return values[i]; });
    } else if (Epilogue<Sum>::kInt8 && dense.y_dtype == DType::kI32) {
      write([&](int i) { return totals[i]; });
    } else {
      write([&](int i) { return static_cast<uint16_t>(epilogue.Narrow(values[i], 0)); });
    }
  }
}

}  // namespace quantd::cuda
