// From a matmul's sums to y.
#pragma once

#include "kernels/cuda/matmul/tile_grid.cuh"
#include "kernels/format/schemes/int8_product.h"

namespace quantd::cuda {

// Sum i of a thread belongs to this output of its slab, and to this token. Int8 weights are not
// packed, and so come in the tensor cores' own order.
template <class Sum>
__device__ __forceinline__ int OutputOfSum(int i) {
  const int group = threadIdx.x % kWarp / 4;
  return std::is_integral_v<Sum> ? group + i / 2 % 2 * 8
                                 : PackedLayout::RowInSlab(group, i / 2 % 2);
}
__device__ __forceinline__ int TokenOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// `Sum` is an integer for int8 on both sides. `offset` is BlockWork's.
template <class Sum>
struct Epilogue {
  static constexpr bool kInt8 = std::is_integral_v<Sum>;
  using Four = format::Vector<Sum, 4>;

  // What one output adds to its sums, and what scales them.
  struct Column {
    float bias;
    float gain;
  };

  const Multiplication& job;
  int64_t offset = 0;

  // ColumnAt comes last of all, when nothing else would hide the wait for what it reads.
  __device__ __forceinline__ void Anticipate(int64_t col) const {
    const ops::Dense& dense = job.dense;
    if (job.gain != nullptr) Prefetch(job.gain);
    if (col >= dense.n) return;
    if (job.columns != nullptr) Prefetch(job.columns + col);
    if (dense.bias != nullptr)
      Prefetch(Moved(dense.bias, col * (dense.bias_dtype == DType::kF32 ? 4 : 2)));
  }

  // Past the matrix's edge these two repeat it. Adding -0 changes no value.
  __device__ __forceinline__ Column ColumnAt(int64_t col) const {
    const ops::Dense& dense = job.dense;
    col = min(col, dense.n - 1);
    Column column{-0.0F, job.gain == nullptr ? 1 : *Moved(job.gain, offset)};
    if (dense.bias != nullptr)
      column.bias = format::LoadAs(dense.bias_dtype, Moved(dense.bias, offset), col);
    if (job.columns != nullptr) {
      const float own = Moved(job.columns, offset)[col];
      column.gain *= kInt8 ? own : PowerScale(own).down;
    }
    return column;
  }
  __device__ __forceinline__ float RowGain(int64_t row) const {
    return job.row_gains == nullptr ? 1 : job.row_gains[min(row, job.dense.m - 1)];
  }

  __device__ __forceinline__ static float Value(Sum sum, float row_gain, Column column) {
    if constexpr (kInt8) {
      return format::ScaleProduct(static_cast<float>(sum), row_gain, column.gain) + column.bias;
    } else {
      return fmaf(sum * row_gain, column.gain, column.bias);
    }
  }

  __device__ __forceinline__ uint32_t Narrow(float low, float high) const {
    return job.dense.y_dtype == DType::kF16 ? NarrowPair<format::F16>(low, high)
                                            : NarrowPair<format::BF16>(low, high);
  }

  __device__ __forceinline__ void Write(int64_t row, int64_t col, Sum sum, float row_gain,
                                        Column column) const {
    const ops::Dense& dense = job.dense;
    if (kInt8 && dense.y_dtype == DType::kI32) {
      static_cast<int32_t*>(dense.y)[row * dense.n + col] = static_cast<int32_t>(sum);
    } else {
      format::StoreAs(dense.y_dtype, dense.y, row * dense.n + col, Value(sum, row_gain, column));
    }
  }

  // For four outputs from a multiple of 4 on, the first of which lies inside the matrix.
  struct Quad {
    int64_t col;
    Column columns[4];
  };
  __device__ __forceinline__ Quad QuadAt(int64_t col) const {
    return {col, {ColumnAt(col), ColumnAt(col + 1), ColumnAt(col + 2), ColumnAt(col + 3)}};
  }
  __device__ __forceinline__ void Write(int64_t row, const Quad& quad, const Four& sums) const {
    const ops::Dense& dense = job.dense;
    const float row_gain = RowGain(row);
    const auto value = [&](int i) { return Value(sums.at[i], row_gain, quad.columns[i]); };
    const int64_t at = (row * dense.n + quad.col) / 4;
    if (dense.n % 4 != 0 || dense.y_dtype == DType::kI32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (quad.col + i < dense.n) Write(row, quad.col + i, sums.at[i], row_gain, quad.columns[i]);
      }
    } else if (dense.y_dtype == DType::kF32) {
      static_cast<float4*>(dense.y)[at] = {value(0), value(1), value(2), value(3)};
    } else {
      static_cast<uint2*>(dense.y)[at] = {Narrow(value(0), value(1)), Narrow(value(2), value(3))};
    }
  }
};

// Sums move between threads four at a time.
template <class Sum>
__device__ __forceinline__ format::Vector<Sum, 4> FourAt(const Sum* sums) {
  return {sums[0], sums[1], sums[2], sums[3]};
}
template <class Total, class Sum>
__device__ __forceinline__ void AddFour(Total* totals, const format::Vector<Sum, 4>& part) {
#pragma unroll
  for (int i = 0; i < 4; ++i) totals[i] += part.at[i];
}

// Where blocks that split K leave their sums: [splits][m][n, rounded up to fours]. It is also the
// ForEach body that then adds them in order.
template <class Sum>
struct PartialSums {
  using Four = format::Vector<Sum, 4>;
  using Total = std::conditional_t<std::is_integral_v<Sum>, int64_t, float>;

  Multiplication job;
  int splits;
  int64_t fours;
  Four* sums;

  PartialSums(const Multiplication& whole, int split_count, Launcher& launcher)
      : job(whole),
        splits(split_count),
        fours(format::CeilDiv(job.dense.n, 4)),
        sums(launcher.Scratch<Four>(splits == 1 ? 0 : splits * job.dense.m * fours)) {}

  __device__ __forceinline__ Four& At(int split, int64_t row, int64_t col) const {
    return sums[(split * job.dense.m + row) * fours + col / 4];
  }

  // Takes a split's sums for a row of its tile, inside the matrix. Out of line, for rare kernels.
  __device__ __noinline__ void Put(const BlockWork& work, int row, int64_t col, Four four) const {
    const Epilogue<Sum> epilogue{job, work.offset};
    if (splits == 1) {
      epilogue.Write(work.top + row, epilogue.QuadAt(col), four);
    } else {
      At(work.split, work.top + row, col) = four;
    }
  }

  __device__ void operator()(int64_t i) const {
    const Epilogue<Total> epilogue{job};
    const int64_t row = i / fours;
    const auto quad = epilogue.QuadAt((i - row * fours) * 4);
    format::Vector<Total, 4> total = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) AddFour(total.at, Four(At(split, row, quad.col)));
    epilogue.Write(row, quad, total);
  }

  void AddUp(Launcher& launcher) const {
    if (splits > 1) launcher.ForEach(job.dense.m * fours, *this);
  }
};

}  // namespace quantd::cuda
