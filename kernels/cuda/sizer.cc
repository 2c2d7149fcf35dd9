#include "kernels/cuda/experts.h"
#include "kernels/cuda/matmul/scratch.h"
#include "kernels/ops/codec_scratch.h"

namespace quantd::cuda {

int64_t ScratchBytes(const ops::MatmulTask& task, const MatmulPlan& plan) {
  format::DryPasses passes;
  SortedSums(task, plan, passes);
  if (ops::IsInt8Layer(task)) {
    const Int8Scratch scratch(task, passes);
    if (task.dense.x_dtype != DType::kI8) ops::HalvesOf(task, passes);
  } else if (plan.feed.staged) {
    const StagingScratch scratch(task.dense, plan.feed, task.fp8_rows, passes);
  }
  passes.Scratch<float>(plan.partial_sums(task.dense));
  const CutScratch cut(plan, passes);
  return passes.used();
}

int64_t Sizer::PackedBytes(const format::Matrix& weights, bool transpose) const {
  if (!ops::IsInt8Layer({weights, transpose, {}}))
    return PackedLayoutOf(weights, transpose).bytes();
  const int64_t pitch = Int8Pitch(weights.storage.cols);
  return pitch == weights.storage.cols ? 0 : weights.storage.rows * pitch;
}

bool Sizer::PacksWhole(const format::Matrix& weights, bool transpose) const {
  return PackedLayoutOf(weights, transpose).bits != 0;
}

int64_t Sizer::ScratchBytes(const ops::Task& task) const {
  format::DryPasses passes;
  ops::TakeCodecScratch(task, passes);
  if (const auto* matmul = std::get_if<ops::MatmulTask>(&task)) {
    if (matmul->dense.m * matmul->dense.n == 0) return 0;
    return cuda::ScratchBytes(*matmul, PlanMatmul(gpu_, *matmul));
  } else if (const auto* experts = std::get_if<ops::ExpertsTask>(&task)) {
    for (const ExpertsPlan plan(gpu_, *experts, passes);
         const ExpertsPlan::Layer& layer : plan.layers)
      passes.Scratch<uint8_t>(cuda::ScratchBytes(layer.task, layer.plan));
  }
  return passes.used();
}

}  // namespace quantd::cuda
