// Sums, checks and sorts the Hessian.
#include "kernels/cuda/gptq/turn.cuh"
#include "kernels/cuda/octet.cuh"
#include "kernels/method/hessian_rules.h"

namespace quantd::cuda {
namespace {

// A ForEach body, for each octet.
template <class T>
struct CheckActivations {
  const T* values;
  int64_t count;
  format::Fault* fault;

  __device__ void operator()(int64_t octet) const {
    const int64_t first = octet * 8;
    const auto x = Octet<T>::Gather(values + first, count - first, values + first);
    int bad = 8;
#pragma unroll
    for (int i = 7; i >= 0; --i) bad = fabsf(x[i]) <= method::kMostActivation ? bad : i;
    if (bad < 8) fault->Report(format::Fault::Kind::kNotFinite, first + bad);
  }
};

struct CheckPatch {
  method::CheckEntry check;

  __device__ void operator()(int64_t row, int64_t left) const {
    if (row >= check.cols) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) check(row, min(left + i, check.cols - 1));
  }
};

// The Hessian as it was given or summed.
struct Unsorted {
  DType dtype;
  const void* entries;
  int64_t pitch;
  int cols;

  __device__ float operator()(int row, int col) const {
    return format::LoadAs(dtype, entries, max(row, col) * pitch + min(row, col));
  }
};

constexpr int kPowerThreads = 1024;

// One block.
__global__ void __launch_bounds__(kPowerThreads)
    PowersKernel(const Unsorted hessian, const GptqWorkspace space) {
  __shared__ double sums[kPowerThreads];
  double sum = 0;
  int dead = 0;
  for (int first = 0; first < hessian.cols; first += kPowerThreads) {
    const int col = first + threadIdx.x;
    const float power = col < hessian.cols ? hessian(col, col) : -1;
    if (col < hessian.cols) sum += space.powers[col] = power;
    dead += __syncthreads_count(power == 0);
  }
  sums[threadIdx.x] = sum;
  for (int half = kPowerThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x != 0) return;
  *space.norm = sums[0] > 0 ? hessian.cols / sums[0] : 0;
  *space.findings = {.dead = dead};
}

// A warp finds a column's place by counting those before it. It compares bits, which have an order
// even if a client has changed its Hessian since the check.
__global__ void __launch_bounds__(kBlockThreads)
    OrderKernel(const GptqWorkspace space, int cols, float trust) {
  const int col = static_cast<int>(GlobalThread() / kWarp);
  const auto key = [&](int at) { return __float_as_uint(space.powers[at]) << 1; };
  int place = col;
  float power = 1;
  if (col < cols) {
    const uint32_t mine = key(col);
    int before = 0;
#pragma unroll 4
    for (int other = threadIdx.x % kWarp; other < cols; other += kWarp)
      before += key(other) < mine || (key(other) == mine && other < col) ? 1 : 0;
    place = __reduce_add_sync(kAllLanes, before);
    power = static_cast<float>(space.powers[col] * *space.norm);
  }
  if (threadIdx.x % kWarp != 0) return;
  space.order[place] = min(col, cols - 1);
  space.diagonals[place] = power + method::kDamping;
  space.diagonals[space.places + place] = method::Undamped(power, trust);
}

struct PermutePatch {
  Unsorted hessian;
  GptqWorkspace space;
  float trust;

  __device__ void operator()(int64_t row, int64_t left) const {
    if (left + 7 <= row) return;
    const double gain = *space.norm * trust;
    const int from = space.order[row];
    format::Vector<float, 8> sorted;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float entry = hessian(from, space.order[left + i]);
      sorted.at[i] = left + i < hessian.cols ? static_cast<float>(entry * gain) : 0;
    }
    float* out = space.matrix + row * space.places + left;
    if (left > row) return format::StoreAligned(out, sorted);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (left + i > row) out[i] = sorted.at[i];
    }
  }
};

}  // namespace

void Accumulate(const Turn& turn) {
  // Strips of rows cover the lower triangle, and each fills an H100 with whole waves.
  constexpr int64_t kStrip = 2048;
  const method::GptqProblem& problem = turn.task.problem;
  const int64_t cols = problem.cols;
  const int64_t most = BatchesInTurn(problem) * method::kBatchTokens;
  const int64_t tokens = std::min(most, problem.tokens - turn.task.turn.round * most);
  const GptqWorkspace& space = turn.space;
  if (tokens == 0)
    return turn.launcher.ForEach(cols * space.places, format::Clear<float>{space.matrix});
  format::VisitFloat(problem.data_dtype, [&]<class T>(T /*tag*/) {
    const auto* x = static_cast<const T*>(turn.task.data);
    turn.launcher.ForEach(format::CeilDiv(tokens * cols, 8),
                          CheckActivations<T>{x, tokens * cols, turn.launcher.fault()});
    for (int64_t top = 0; top < cols; top += kStrip) {
      const int64_t bottom = std::min(top + kStrip, cols);
      turn.Multiply({problem.data_dtype,
                     tokens,
                     {x, bottom, cols},
                     {x + top, bottom - top, cols},
                     space.matrix + top * space.places,
                     space.places,
                     turn.task.turn.round > 0});
    }
  });
}

void CheckHessian(const Turn& turn) {
  const method::GptqProblem& problem = turn.task.problem;
  ForEachPatch(
      turn, CheckPatch{{problem.data_dtype, turn.task.data, problem.cols, turn.launcher.fault()}});
}

void Sort(const Turn& turn) {
  const method::GptqProblem& problem = turn.task.problem;
  const GptqWorkspace& space = turn.space;
  const int cols = static_cast<int>(problem.cols);
  const Unsorted hessian = problem.accumulates
                               ? Unsorted{DType::kF32, space.matrix, space.places, cols}
                               : Unsorted{problem.data_dtype, turn.task.data, cols, cols};
  turn.launcher.Launch(PowersKernel, {1, kPowerThreads}, hessian, space);
  turn.launcher.Launch(OrderKernel, {space.places * kWarp / kBlockThreads}, space, cols,
                       Trust(problem));
  ForEachPatch(turn, PermutePatch{hessian, space, Trust(problem)});
}

}  // namespace quantd::cuda
