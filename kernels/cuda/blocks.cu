// The tasks of blocks, apart from their matmuls.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/experts.h"
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/ops/activation.h"
#include "kernels/ops/block.h"

namespace quantd::cuda {
namespace {

using Four = format::Vector<float, 4>;

// The loads that a thread starts before it uses the first.
constexpr int kInFlight = 8;

// A ForEach body for four values. Scratch has room for a whole last four.
template <class T>
struct ActivateFour {
  ops::ActivateTask task;

  __device__ void operator()(int64_t i) const {
    const auto up = format::LoadAligned<Four>(task.up + 4 * i);
    const auto gate = task.gated ? format::LoadAligned<Four>(task.gate + 4 * i) : up;
    format::Vector<T, 4> out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      out.at[j] = format::Narrow<T>(task.gated ? ops::Gate(task.activation, gate.at[j], up.at[j])
                                               : ops::Activate(task.activation, up.at[j]));
    }
    format::StoreAligned(static_cast<T*>(task.out) + 4 * i, out);
  }
};

void Activate(const ops::ActivateTask& task, Launcher& launcher) {
  format::VisitFloat(task.dtype, [&]<class T>(T /*tag*/) {
    launcher.ForEach(format::CeilDiv(task.count, 4), ActivateFour<T>{task});
  });
}

struct Choices {
  const int32_t* numbers;
  const float* shares;
  int32_t* places;
  int count;
  int top_k;
};

struct Listing {
  int layers;
  int rows[3];
  Groups groups[3];
};

// One block, whose first threads each have an expert. The order within an expert's rows varies, but
// no result depends on it.
template <int kSortThreads>
__global__ void __launch_bounds__(kSortThreads)
    SortKernel(const Choices choices, const ExpertRange range,
               const __grid_constant__ Listing listing, format::Fault* fault) {
  using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static_assert(kSortThreads >= ops::kMaxExperts);
  __shared__ typename Scan::TempStorage scans[4];
  __shared__ int next[kSortThreads];
  next[threadIdx.x] = 0;
  __syncthreads();
  AwaitEarlierKernels();
  // Calls `f(choice, expert)`, with -1 for one that is not this block's.
  const auto for_each = [&](const auto& f) {
    for (int first = threadIdx.x; first < choices.count; first += kInFlight * kSortThreads) {
      int32_t numbers[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        numbers[i] = choices.numbers[min(first + i * kSortThreads, choices.count - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int choice = first + i * kSortThreads;
        const int64_t own = numbers[i] - range.first;
        if (choice >= choices.count) break;
        if (numbers[i] < 0 || numbers[i] >= range.total)
          fault->Report(format::Fault::Kind::kNotFinite, choice);
        f(choice, own >= 0 && own < range.count ? static_cast<int>(own) : -1);
      }
    }
  };
  for_each([&](int /*choice*/, int expert) {
    if (expert >= 0) atomicAdd(next + expert, 1);
  });
  __syncthreads();
  const int rows = next[threadIdx.x];
  int top = 0;
  Scan(scans[3]).ExclusiveSum(rows, top);
  next[threadIdx.x] = top;
  __syncthreads();
  for_each([&](int choice, int expert) {
    choices.places[choice] = expert >= 0 ? atomicAdd(next + expert, 1) : -1;
  });
  for (int layer = 0; layer < listing.layers; ++layer) {
    const int most = listing.rows[layer];
    int at = 0;
    int count = 0;
    Scan(scans[layer]).ExclusiveSum((rows + most - 1) / most, at, count);
    for (int done = 0; done < rows; done += most)
      listing.groups[layer].list[at++] = {top + done, min(rows - done, most),
                                          static_cast<int>(threadIdx.x)};
    if (threadIdx.x == 0) *listing.groups[layer].count = count;
  }
}

// A ForEach body that copies one piece of a row of x to each of its sorted rows.
template <class Piece>
struct Spread {
  Choices choices;
  const Piece* x;
  Piece* sorted;
  int64_t pieces;

  __device__ void operator()(int64_t i) const {
    const int64_t row = i / pieces;
    const Piece piece = x[i];
    for (int done = 0; done < choices.top_k; done += kInFlight) {
      int32_t places[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j)
        places[j] = done + j < choices.top_k ? choices.places[row * choices.top_k + done + j] : -1;
#pragma unroll
      for (const int32_t place : places) {
        if (place >= 0) sorted[(place - row) * pieces + i] = piece;
      }
    }
  }
};

// A block has some outputs of a row, which it sums in the order of the experts' numbers.
template <int kRun>
__global__ void __launch_bounds__(kBlockThreads)
    SumKernel(const Choices choices, const float* sorted, const ops::Dense out, uint32_t across) {
  using Run = format::Vector<float, kRun>;
  __shared__ int32_t places[ops::kMaxExperts];
  __shared__ float shares[ops::kMaxExperts];
  const int64_t row = blockIdx.x / across;
  const int64_t first = row * choices.top_k;
  // All that this reads was complete before the last matmul began.
  for (int i = threadIdx.x; i < choices.top_k; i += kBlockThreads) {
    const int32_t* numbers = choices.numbers + first;
    const int32_t own = __ldcg(numbers + i);
    int rank = 0;
#pragma unroll 8
    for (int j = 0; j < choices.top_k; ++j) {
      const int32_t other = __ldcg(numbers + j);
      rank += other < own || (other == own && j < i) ? 1 : 0;
    }
    places[rank] = __ldcg(choices.places + first + i);
    shares[rank] = __ldcg(choices.shares + first + i);
  }
  AwaitEarlierKernels();
  __syncthreads();
  const int64_t col = (int64_t{blockIdx.x % across} * kBlockThreads + threadIdx.x) * kRun;
  if (col >= out.n) return;
  Run sum = {};
  for (int done = 0; done < choices.top_k; done += kInFlight) {
    const auto counts = [&](int i) { return done + i < choices.top_k && places[done + i] >= 0; };
    Run parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (counts(i)) parts[i] = format::LoadAligned<Run>(sorted + places[done + i] * out.n + col);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kRun; ++i) {
      if (counts(i / kRun))
        sum.at[i % kRun] += shares[done + i / kRun] * parts[i / kRun].at[i % kRun];
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) out(row, col + i, sum.at[i]);
}

}  // namespace

cudaError_t Run(const ops::ActivateTask& task, const Context& context) {
  Launcher launcher(context);
  Activate(task, launcher);
  return launcher.error();
}

cudaError_t Run(const ops::ExpertsTask& task, const Context& context) {
  const ops::RowsThrough& rows = task.rows;
  if (rows.count == 0) return cudaSuccess;
  if (rows.count * task.top_k > INT32_MAX / 4) return cudaErrorInvalidConfiguration;
  Launcher launcher(context);
  const ExpertsPlan plan(context.gpu, task, launcher);
  const Choices choices{task.numbers, task.shares, plan.places, static_cast<int>(plan.choices),
                        static_cast<int>(task.top_k)};
  Listing listing{};
  for (const ExpertsPlan::Layer& layer : plan.layers) {
    listing.rows[listing.layers] = layer.plan.rows();
    listing.groups[listing.layers++] = layer.groups;
  }
  format::VisitWidth<256, 1024>(plan.choices <= 4096 ? 256 : 1024, [&]<int kThreads>() {
    launcher.Launch(SortKernel<kThreads>, {.blocks = 1, .threads = kThreads, .overlaps = true},
                    choices, task.range, listing, context.fault);
  });

  const int64_t row_bytes = plan.layers[0].task.dense.k * SizeOf(rows.x_dtype);
  const auto spread = [&]<class Piece>(Piece /*tag*/) {
    const int64_t pieces = row_bytes / int64_t{sizeof(Piece)};
    launcher.ForEach(rows.count * pieces, Spread<Piece>{choices, static_cast<const Piece*>(rows.x),
                                                        reinterpret_cast<Piece*>(plan.x), pieces});
  };
  row_bytes % 16 == 0 ? spread(uint4{}) : spread(uint16_t{});

  for (const ExpertsPlan::Layer& layer : plan.layers) {
    if (&layer == &plan.layers.back()) Activate(plan.activate, launcher);
    Multiply(layer.task, layer.plan, layer.groups, task.range.count, launcher);
  }

  const ops::Dense out{.n = plan.layers.back().task.dense.n, .y = rows.y, .y_dtype = rows.y_dtype};
  format::VisitWidth<1, 4>(out.n % 4 == 0 ? 4 : 1, [&]<int kRun>() {
    const int64_t across = format::CeilDiv(out.n, int64_t{kBlockThreads} * kRun);
    launcher.Launch(SumKernel<kRun>, {.blocks = rows.count * across, .overlaps = true}, choices,
                    plan.y, out, static_cast<uint32_t>(across));
  });
  return launcher.error();
}

}  // namespace quantd::cuda
