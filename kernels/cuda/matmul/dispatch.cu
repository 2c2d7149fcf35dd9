// Sends a matmul to its plan's kernels.
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/matmul/scratch.h"

namespace quantd::cuda {
namespace {

// A ForEach body that takes each sum of a backward product to its own column.
struct Unsort {
  const float* sums;
  const int32_t* order;
  ops::Dense dense;

  __device__ void operator()(int64_t i) const { dense(i / dense.n, order[i % dense.n], sums[i]); }
};

void LaunchPacked(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher) {
  if (plan.kernel == MatmulPlan::Kernel::kNarrow) return LaunchNarrow(job, weights, plan, launcher);
  if (plan.kernel == MatmulPlan::Kernel::kBackward)
    return LaunchBackward(job, weights, plan, launcher);
  if (plan.feed.dtype == DType::kF8E4M3) return LaunchHopperFp8(job, weights.dtype, plan, launcher);
  format::VisitFloat(weights.dtype, [&]<class T>(T /*tag*/) {
    (plan.kernel == MatmulPlan::Kernel::kHopper ? LaunchHopper<T>
                                                : LaunchPortable<T>)(job, weights, plan, launcher);
  });
}

}  // namespace

void Multiply(const ops::MatmulTask& task, const MatmulPlan& plan, const Groups& groups,
              int64_t sets, Launcher& launcher, Phase phase) {
  const PackedLayout& layout = plan.packed;
  Multiplication job = Over(task.weights, task.packed, layout);
  job.dense = task.dense;
  job.groups = groups;
  if (plan.feed.staged) Stage(job, plan.feed, task.fp8_rows, phase != Phase::kProduct, launcher);
  if (phase == Phase::kStaging) return;

  PlainScope scope;
  if (plan.kernel != MatmulPlan::Kernel::kPlain) {
    if (layout.has_ranges && plan.feed.dtype == DType::kF16)
      job.columns = reinterpret_cast<const float*>(job.packed + layout.ranges_offset());
    LaunchPacked(job, task.weights, plan, launcher);
    if (!layout.ordered) return;
    // Only the device knows whether that was right.
    scope.only_if = &job.trailer()->uneven;
  }
  const Multiplication plain{.dense = task.dense,
                             .packed = job.packed,
                             .layout = layout,
                             .row_gains = task.fp8_rows ? job.row_gains : nullptr,
                             .groups = groups};
  for (; scope.number < sets; ++scope.number) {
    LaunchPlain(plain, task.weights, task.transpose, layout.ordered ? 1 : plan.splits, scope,
                launcher);
  }
}

cudaError_t Run(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context,
                Phase phase) {
  if (ops::IsInt8Layer(task)) return RunInt8(task, plan, context);
  Launcher launcher(context);
  float* sums = SortedSums(task, plan, launcher);
  if (sums == nullptr) {
    Multiply(task, plan, {}, 1, launcher, phase);
    return launcher.error();
  }
  ops::MatmulTask sorted = task;
  sorted.dense.y = sums;
  sorted.dense.y_dtype = DType::kF32;
  sorted.dense.bias = nullptr;
  Multiply(sorted, plan, {}, 1, launcher, phase);
  const int32_t* order = plan.packed.order(static_cast<const uint8_t*>(task.packed));
  if (phase != Phase::kStaging)
    launcher.ForEach(task.dense.m * task.dense.n, Unsort{sums, order, task.dense});
  return launcher.error();
}

cudaError_t Run(const ops::MatmulTask& task, const Context& context) {
  if (task.dense.m * task.dense.n == 0) return cudaSuccess;
  return Run(task, PlanMatmul(context.gpu, task), context);
}

}  // namespace quantd::cuda
