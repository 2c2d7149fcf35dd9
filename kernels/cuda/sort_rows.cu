// Sorts the rows of a layer of experts, in one launch. Every block counts all the choices for
// itself, which is quicker than to wait for another's count. The order within an expert's rows
// varies, but no result depends on it.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/experts.h"
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/ops/block.h"

namespace quantd::cuda {
namespace {

// The loads that a thread starts before it uses the first.
constexpr int kInFlight = 8;
constexpr int kWarps = kBlockThreads / kWarp;
static_assert(kBlockThreads >= ops::kMaxExperts, "a thread has an expert");

// Each of the first blocks lists a layer's groups. Each of the others copies the rows of `share`
// choices.
struct Sorting {
  const int32_t* numbers;
  int32_t* places;
  int count;
  int top_k;
  int share;
  ExpertRange range;
  format::Fault* fault;
  int layers;
  int rows[3];
  Groups groups[3];

  // Among the block's experts, or -1.
  __device__ __forceinline__ int Own(int32_t number) const {
    const int64_t own = number - range.first;
    return own >= 0 && own < range.count ? static_cast<int>(own) : -1;
  }
};

// Each expert's choices before `first`, and from there on.
__device__ __forceinline__ void Count(const Sorting& sorting, int first,
                                      int (&counts)[2][kBlockThreads]) {
  for (int start = threadIdx.x; start < sorting.count; start += kInFlight * kBlockThreads) {
    int32_t numbers[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      numbers[i] = sorting.numbers[min(start + i * kBlockThreads, sorting.count - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int choice = start + i * kBlockThreads;
      if (choice >= sorting.count) break;
      if (blockIdx.x == 0 && (numbers[i] < 0 || numbers[i] >= sorting.range.total))
        sorting.fault->Report(format::Fault::Kind::kNotFinite, choice);
      if (const int expert = sorting.Own(numbers[i]); expert >= 0)
        atomicAdd(&counts[choice < first ? 0 : 1][expert], 1);
    }
  }
}

// With a warp.
template <class Piece>
__device__ __forceinline__ void CopyRow(const Piece* from, Piece* to, int64_t pieces) {
  for (int64_t start = threadIdx.x % kWarp; start < pieces; start += kInFlight * kWarp) {
    Piece held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) held[i] = from[min(start + i * kWarp, pieces - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kWarp < pieces) to[start + i * kWarp] = held[i];
    }
  }
}

template <class Piece>
__global__ void __launch_bounds__(kBlockThreads)
    SortKernel(const __grid_constant__ Sorting sorting, const Piece* x, Piece* sorted,
               int64_t pieces) {
  using Scan = cub::BlockScan<int64_t, kBlockThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ int counts[2][kBlockThreads];
  const int block = blockIdx.x;
  const bool lists = block < sorting.layers;
  const int first = (block - sorting.layers) * sorting.share;
  const int end = min(first + sorting.share, sorting.count);
  const int lane = threadIdx.x % kWarp;
  int choice = first + threadIdx.x / kWarp;
  counts[0][threadIdx.x] = counts[1][threadIdx.x] = 0;
  __syncthreads();
  AwaitEarlierKernels();
  if (const int64_t line = lane * (128 / sizeof(Piece)); !lists && choice < end && line < pieces)
    PrefetchNear(x + choice / sorting.top_k * pieces + line);
  Count(sorting, first, counts);
  __syncthreads();

  const int rows = counts[0][threadIdx.x] + counts[1][threadIdx.x];
  const int most = sorting.rows[lists ? block : 0];
  // Groups in the high half, and rows in the low.
  int64_t before = 0;
  int64_t all = 0;
  Scan(scan).ExclusiveSum(int64_t{(rows + most - 1) / most} << 32 | rows, before, all);
  const auto top = static_cast<int32_t>(before);
  if (lists) {
    Group* group = sorting.groups[block].list + (before >> 32);
    for (int done = 0; done < rows; done += most)
      *group++ = {top + done, min(rows - done, most), static_cast<int>(threadIdx.x)};
    if (threadIdx.x == 0) *sorting.groups[block].count = static_cast<int32_t>(all >> 32);
    return;
  }

  int* next = counts[0];
  next[threadIdx.x] += top;
  __syncthreads();
  for (; choice < end; choice += kWarps) {
    const int expert = sorting.Own(sorting.numbers[choice]);
    int place = -1;
    if (lane == 0) sorting.places[choice] = place = expert >= 0 ? atomicAdd(next + expert, 1) : -1;
    place = __shfl_sync(kAllLanes, place, 0);
    if (place >= 0) CopyRow(x + choice / sorting.top_k * pieces, sorted + place * pieces, pieces);
  }
}

}  // namespace

void SortRows(const ops::ExpertsTask& task, const ExpertsPlan& plan, Launcher& launcher) {
  const int64_t copiers = 4 * launcher.gpu().multiprocessors - std::ssize(plan.layers);
  const int64_t share =
      format::RoundUp(format::CeilDiv(plan.choices, std::max<int64_t>(copiers, 1)), kWarps);
  Sorting sorting{.numbers = task.numbers,
                  .places = plan.places,
                  .count = static_cast<int>(plan.choices),
                  .top_k = static_cast<int>(task.top_k),
                  .share = static_cast<int>(share),
                  .range = task.range,
                  .fault = launcher.fault()};
  for (const ExpertsPlan::Layer& layer : plan.layers) {
    sorting.rows[sorting.layers] = layer.plan.rows();
    sorting.groups[sorting.layers++] = layer.groups;
  }
  const int64_t row_bytes = plan.layers[0].task.dense.k * SizeOf(task.rows.x_dtype);
  const auto launch = [&]<class Piece>(Piece /*tag*/) {
    launcher.Launch(
        SortKernel<Piece>,
        {.blocks = sorting.layers + format::CeilDiv(plan.choices, share), .overlaps = true},
        sorting, static_cast<const Piece*>(task.rows.x), reinterpret_cast<Piece*>(plan.x),
        row_bytes / int64_t{sizeof(Piece)});
  };
  row_bytes % 16 == 0 ? launch(uint4{}) : launch(uint16_t{});
}

}  // namespace quantd::cuda
