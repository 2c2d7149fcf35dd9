// A tensor-core matmul for operands in any layout. A *source* turns 16 bytes of a row into the
// element type, and zeros what lies outside its matrix; the kernel stages them in shared memory.
#pragma once

#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {

// A source for a row-major matrix that is already in the element type.
template <class T>
struct DenseSource {
  const T* values;
  int64_t rows;
  int64_t cols;

  __device__ __forceinline__ uint4 operator()(int64_t row, int64_t col) const {
    if (row >= rows || col >= cols) return {};
    const auto* bytes = reinterpret_cast<const uint8_t*>(values + row * cols + col);
    const int64_t count = (cols - col) * static_cast<int64_t>(sizeof(T));
    if (count >= 16 && reinterpret_cast<uintptr_t>(bytes) % 16 == 0) {
      return *reinterpret_cast<const uint4*>(bytes);
    }
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < count) words[i / 4] |= uint32_t{bytes[i]} << (i % 4 * 8);
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

inline constexpr int kGeneralThreads = 4 * kWarp;
// Values of K in one step: 128 bytes.
template <class T>
inline constexpr int kGeneralDepth = 128 / sizeof(T);

// Four warps, each with a 32x32 quarter of the tile. With `across`, which needs a 16-bit T, the
// weights' rows run along N.
template <class T, class Weights, class Sum, class Finish>
__global__ void __launch_bounds__(kGeneralThreads)
    GeneralKernel(const DenseSource<T> x, const Weights weights, bool across, TileGrid grid,
                  const __grid_constant__ SumSink<Sum, Finish> sink) {
  constexpr int kVector = 16 / sizeof(T);
  // A ninth vector in each row keeps ldmatrix free of bank conflicts.
  __shared__ uint4 x_tile[kPlainTile][9];
  __shared__ uint4 w_tile[kPlainTile][9];
  const BlockWork work = grid.WorkOf(blockIdx.x);
  const int64_t top = int64_t{work.tile_m} * kPlainTile;
  const int64_t left = int64_t{work.tile_n} * kPlainTile;
  const int lane = threadIdx.x % kWarp;
  const int warp_m = threadIdx.x / kWarp / 2 * 32;
  const int warp_n = threadIdx.x / kWarp % 2 * 32;

  Sum sums[2][4][4] = {};
  for (int step = 0; step < work.steps; ++step) {
    const int64_t k = (work.first_step + step) * kGeneralDepth<T>;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kPlainTile * 8; i += kGeneralThreads) {
      x_tile[i / 8][i % 8] = x(top + i / 8, k + i % 8 * kVector);
      w_tile[i / 8][i % 8] =
          weights((across ? k : left) + i / 8, (across ? left : k) + i % 8 * kVector);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t a[2][4];
      LoadMatrices(a[0], SharedAddress(&x_tile[warp_m + lane % 16][2 * j + lane / 16]));
      LoadMatrices(a[1], SharedAddress(&x_tile[warp_m + 16 + lane % 16][2 * j + lane / 16]));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int n = warp_n + 16 * half + lane / 16 * 8;
        uint32_t b[4];
        if (across) {
          LoadMatricesTransposed(b, SharedAddress(&w_tile[16 * j + lane % 16][n / 8]));
        } else {
          LoadMatrices(b, SharedAddress(&w_tile[n + lane % 8][2 * j + lane / 8 % 2]));
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Mma<T>(sums[i][2 * half], a[i], b[0], b[1]);
          Mma<T>(sums[i][2 * half + 1], a[i], b[2], b[3]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    sink.Put(work.split, top + warp_m + i / 16 * 16 + i / 2 % 2 * 8 + lane / 4,
             left + warp_n + i / 4 % 4 * 8 + lane % 4 * 2 + i % 2, sums[i / 16][i / 4 % 4][i % 4]);
  }
}

template <class T, class Weights, class Sum, class Finish>
void LaunchGeneralKernel(const DenseSource<T>& x, const Weights& weights, bool across,
                         const SumSink<Sum, Finish>& sink, Launcher& launcher) {
  const TileGrid grid(format::CeilDiv(sink.n, kPlainTile),
                      format::CeilDiv(x.cols, kGeneralDepth<T>), sink.splits);
  launcher.Launch(GeneralKernel<T, Weights, Sum, Finish>,
                  {grid.Blocks(sink.m, kPlainTile), kGeneralThreads}, x, weights, across, grid,
                  sink);
  sink.AddSplits(launcher);
}

}  // namespace quantd::cuda
