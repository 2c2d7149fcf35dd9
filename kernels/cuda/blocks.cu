// The tasks of blocks, apart from their matmuls and their sorting.
#include "kernels/cuda/experts.h"
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/octet.cuh"
#include "kernels/ops/activation.h"
#include "kernels/ops/block.h"

namespace quantd::cuda {
namespace {

// The loads that a thread starts before it uses the first.
constexpr int kInFlight = 8;

// A ForEach body for an octet. Scratch has room for a whole last one.
template <class T, Activation kActivation>
struct ActivateOctet {
  ops::ActivateTask task;

  __device__ void operator()(int64_t number) const {
    // From the end, which the matmul has written last and L2 still holds.
    const int64_t i = (task.count - 1) / 8 - number;
    const auto load = [&](const void* values) {
      return Octet<T>::Load(static_cast<const T*>(values) + 8 * i);
    };
    const auto up = load(task.up);
    const auto gate = load(task.gated ? task.gate : task.up);
    float out[8];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      out[j] =
          task.gated ? ops::Gate(kActivation, gate[j], up[j]) : ops::Activate(kActivation, gate[j]);
    format::StoreAligned(static_cast<T*>(task.out) + 8 * i, Octet<T>::Narrow(out));
  }
};

void Activate(const ops::ActivateTask& task, Launcher& launcher) {
  format::VisitFloat(task.dtype, [&]<class T>(T /*tag*/) {
    ops::VisitActivation(task.activation, [&]<Activation kActivation>() {
      launcher.ForEach(format::CeilDiv(task.count, 8), ActivateOctet<T, kActivation>{task});
    });
  });
}

struct Choices {
  const int32_t* numbers;
  const float* shares;
  const int32_t* places;
  int top_k;
};

// A block has some outputs of a row, which it sums in the order of the experts' numbers.
template <class T, int kRun>
__global__ void __launch_bounds__(kBlockThreads, 4)
    SumKernel(const Choices choices, const T* sorted, const ops::Dense out, uint32_t across) {
  using Run = format::Vector<T, kRun>;
  struct alignas(8) Term {
    int32_t place;
    float share;
  };
  __shared__ Term terms[ops::kMaxExperts];
  const int64_t row = blockIdx.x / across;
  const int64_t first = row * choices.top_k;
  SeeEndedKernels();
  static_assert(ops::kMaxExperts <= kBlockThreads && ops::kMaxExperts % kInFlight == 0);
  if (const int i = threadIdx.x; i < choices.top_k) {
    const int32_t* numbers = choices.numbers + first;
    const Term term{choices.places[first + i], choices.shares[first + i]};
    int rank = 0;
#pragma unroll 4
    for (int j = 0; j < choices.top_k; ++j)
      rank += std::pair(numbers[j], j) < std::pair(numbers[i], i) ? 1 : 0;
    terms[rank] = term;
  } else if (i < ops::kMaxExperts) {
    terms[i] = {-1, 0};
  }
  __syncthreads();
  AwaitEarlierKernels();
  const int64_t col = (int64_t{blockIdx.x % across} * kBlockThreads + threadIdx.x) * kRun;
  if (col >= out.n) return;
  float sums[kRun] = {};
#pragma unroll 1
  for (int done = 0; done < choices.top_k; done += kInFlight) {
    // A term that is not this block's reads some row all the same, so that no load has a branch.
    Run parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      parts[i] = format::LoadAligned<Run>(sorted + max(terms[done + i].place, 0) * out.n + col);
#pragma unroll
    for (int i = 0; i < kInFlight * kRun; ++i) {
      const Term term = terms[done + i / kRun];
      if (term.place >= 0)
        sums[i % kRun] += term.share * format::Widen(parts[i / kRun].at[i % kRun]);
    }
  }
  const auto write = [&]<class U>(U /*tag*/) {
    format::Vector<U, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = format::Narrow<U>(sums[i]);
    StoreGlobal(static_cast<U*>(out.y) + row * out.n + col, run);
  };
  if (out.y_dtype == DType::kF32) return write(float{});
  out.y_dtype == DType::kF16 ? write(format::F16{}) : write(format::BF16{});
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
  SortRows(task, plan, launcher);
  for (const ExpertsPlan::Layer& layer : plan.layers) {
    if (&layer == &plan.layers.back()) Activate(plan.activate, launcher);
    Multiply(layer.task, layer.plan, layer.groups, task.range.count, launcher);
  }

  const Choices choices{task.numbers, task.shares, plan.places, static_cast<int>(task.top_k)};
  const ops::Dense out{.n = plan.layers.back().task.dense.n, .y = rows.y, .y_dtype = rows.y_dtype};
  format::VisitFloat(rows.x_dtype, [&]<class T>(T /*tag*/) {
    format::VisitWidth<1, 8>(out.n % 8 == 0 ? 8 : 1, [&]<int kRun>() {
      const int64_t across = format::CeilDiv(out.n, int64_t{kBlockThreads} * kRun);
      launcher.Launch(SumKernel<T, kRun>, {.blocks = rows.count * across, .overlaps = true},
                      choices, reinterpret_cast<const T*>(plan.y), out,
                      static_cast<uint32_t>(across));
    });
  });
  return launcher.error();
}

}  // namespace quantd::cuda
