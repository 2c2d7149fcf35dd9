#include "kernels/cuda/matmul/outliers.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {
namespace {

// A block has all the rows of a strip of columns, so no flag is written twice.
__global__ void __launch_bounds__(kBlockThreads)
    FlagKernel(const format::F16* x, format::SpanGrid grid, int64_t rows, float threshold,
               OutlierFlags* flags) {
  static_assert(kFlaggedColumns == 16, "two threads share a row");
  __shared__ uint32_t found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  AwaitEarlierKernels();
  const int64_t left = int64_t{blockIdx.x} * kFlaggedColumns;
  const int own = threadIdx.x % 2 * 8;
  const int64_t count = min(grid.span - left - own, int64_t{8});
  uint32_t mine = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x / 2; row < rows && count > 0; row += kBlockThreads / 2) {
    const format::F16* first = x + row * grid.span + left + own;
    const auto octet = Octet<format::F16>::Gather(first, count, first);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      mine |= (i < count && fabsf(octet[i]) >= threshold ? 1U : 0U) << (own + i);
  }
  if (mine != 0) atomicOr(&found, mine);
  __syncthreads();
  if (threadIdx.x == 0) flags[blockIdx.x] = found;
  for (uint32_t rest = found; rest != 0; rest &= rest - 1) {
    for (int64_t row = threadIdx.x; row < rows; row += kBlockThreads)
      grid.codes[row * grid.stride + left + __ffs(static_cast<int>(rest)) - 1] = 0;
  }
}

// A block's tile of y, of which a thread has four outputs of eight rows.
constexpr int kTileRows = 64;
constexpr int kTileCols = 4 * kWarp;
constexpr int kWarps = kBlockThreads / kWarp;
constexpr int kOwnRows = kTileRows / kWarps;
// Outliers whose operands are in shared memory at once.
constexpr int kBatch = 8;

// Lists, in order, the flagged columns among those of a block's `own` flags. Returns how many.
__device__ __forceinline__ int ListColumns(uint32_t own, uint16_t* list) {
  __shared__ int of_warp[kWarps];
  int end = __popc(own);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, end, distance);
    if (threadIdx.x % kWarp >= distance) end += earlier;
  }
  __syncthreads();
  if (threadIdx.x % kWarp == kWarp - 1) of_warp[threadIdx.x / kWarp] = end;
  __syncthreads();
  int total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / kWarp) end += of_warp[warp];
    total += of_warp[warp];
  }
  for (int at = end - __popc(own); own != 0; own &= own - 1)
    list[at++] = threadIdx.x * kFlaggedColumns + __ffs(static_cast<int>(own)) - 1;
  return total;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    AddKernel(const ops::Int8Layer layer, const OutlierFlags* flags, uint32_t across) {
  using Four = format::Vector<T, 4>;
  __shared__ uint16_t list[kBlockThreads * kFlaggedColumns];
  __shared__ alignas(16) float x[kBatch][kTileRows];
  __shared__ alignas(16) float w[kBatch][kTileCols];
  const ops::Dense& dense = layer.dense;
  const int64_t top = int64_t{blockIdx.x / across} * kTileRows;
  const int64_t left = int64_t{blockIdx.x % across} * kTileCols;
  const int warp = threadIdx.x / kWarp;
  const int offset = threadIdx.x % kWarp * 4;
  SeeEndedKernels();

  const int64_t own_col = min(left + threadIdx.x % kTileCols, dense.n - 1);
  const int64_t own_row = min(top + threadIdx.x % kTileRows, dense.m - 1);
  const float stat = layer.w_stats[own_col];
  float sums[kOwnRows][4] = {};
  bool any = false;
  for (int64_t first = 0; first < dense.k; first += std::ssize(list)) {
    const int64_t flag = first / kFlaggedColumns + threadIdx.x;
    const int count = ListColumns(flag * kFlaggedColumns < dense.k ? flags[flag] : 0, list);
    any |= count > 0;
    for (int done = 0; done < count; done += kBatch) {
      const int batch = min(count - done, kBatch);
      __syncthreads();
      // A short batch repeats its last outlier, so that no load has a branch to wait behind.
      const auto outlier = [&](int i) { return first + list[done + min(i, batch - 1)]; };
      int8_t codes[kBatch * kTileCols / kBlockThreads];
      const auto of_code = [&](int i) { return (i * kBlockThreads + threadIdx.x) / kTileCols; };
#pragma unroll
      for (int i = 0; i < std::ssize(codes); ++i)
        codes[i] = layer.w_codes[own_col * dense.k + outlier(of_code(i))];
      for (int i = threadIdx.x / kTileRows; i < batch; i += kBlockThreads / kTileRows)
        x[i][threadIdx.x % kTileRows] =
            format::LoadAs(dense.x_dtype, dense.x, own_row * dense.k + outlier(i));
#pragma unroll
      for (int i = 0; i < std::ssize(codes); ++i)
        w[of_code(i)][threadIdx.x % kTileCols] = layer.Weight(codes[i], stat);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < batch; ++i) {
        const auto xs =
            format::LoadAligned<format::Vector<float, kOwnRows>>(&x[i][warp * kOwnRows]);
        const auto ws = format::LoadAligned<format::Vector<float, 4>>(&w[i][offset]);
#pragma unroll
        for (int j = 0; j < 4 * kOwnRows; ++j)
          sums[j / 4][j % 4] = fmaf(xs.at[j / 4], ws.at[j % 4], sums[j / 4][j % 4]);
      }
    }
  }

  AwaitEarlierKernels();
  const auto cols = static_cast<int>(min(dense.n - left - offset, int64_t{4}));
  const auto rows = static_cast<int>(
      any && cols > 0 ? min(dense.m - top, int64_t{kTileRows}) - warp * kOwnRows : 0);
  T* y = static_cast<T*>(dense.y) + (top + warp * kOwnRows) * dense.n + left + offset;
  const auto add = [](T value, float sum) { return format::Narrow<T>(format::Widen(value) + sum); };
  if (dense.n % 4 != 0) {
#pragma unroll
    for (int row = 0; row < kOwnRows && row < rows; ++row, y += dense.n) {
      Four four;
#pragma unroll
      for (int i = 0; i < 4; ++i) four.at[i] = y[min(i, cols - 1)];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < cols) y[i] = add(four.at[i], sums[row][i]);
      }
    }
    return;
  }
  constexpr int kAtOnce = kOwnRows * 2 / sizeof(T);
#pragma unroll
  for (int first = 0; first < kOwnRows && first < rows; first += kAtOnce) {
    Four fours[kAtOnce];
#pragma unroll
    for (int row = 0; row < kAtOnce; ++row)
      fours[row] = format::LoadAligned<Four>(y + min(first + row, rows - 1) * dense.n);
#pragma unroll
    for (int row = 0; row < kAtOnce; ++row) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fours[row].at[i] = add(fours[row].at[i], sums[first + row][i]);
      if (first + row < rows) StoreGlobal(y + (first + row) * dense.n, fours[row]);
    }
  }
}

}  // namespace

void SetOutliersAside(const format::F16* x, const format::SpanGrid& grid, float threshold,
                      OutlierFlags* flags, Launcher& launcher) {
  launcher.Launch(FlagKernel,
                  {.blocks = format::CeilDiv(grid.span, kFlaggedColumns), .overlaps = true}, x,
                  grid, grid.count(), threshold, flags);
}

void AddOutliers(const ops::Int8Layer& layer, const OutlierFlags* flags, Launcher& launcher) {
  const int64_t across = format::CeilDiv(layer.dense.n, kTileCols);
  format::VisitFloat(layer.dense.y_dtype, [&]<class T>(T /*tag*/) {
    launcher.Launch(
        AddKernel<T>,
        {.blocks = format::CeilDiv(layer.dense.m, kTileRows) * across, .overlaps = true}, layer,
        flags, static_cast<uint32_t>(across));
  });
}

}  // namespace quantd::cuda
