#include <algorithm>
#include <cmath>

#include "kernels/cuda/experts.h"
#include "kernels/ops/block_tasks.h"

namespace quantd::cuda {

ExpertsPlan::ExpertsPlan(const Gpu& gpu, const ops::ExpertsTask& task, format::ScratchArena& arena)
    : choices(task.rows.count * task.top_k),
      places(arena.Scratch<int32_t>(choices)),
      x(arena.Scratch<uint8_t>(choices * task.layers[0].weights.storage.cols *
                               SizeOf(task.rows.x_dtype))),
      y(arena.Scratch<uint8_t>(choices * task.layers.back().weights.storage.rows *
                               SizeOf(task.rows.x_dtype))) {
  // If tokens choose at random, most experts have no more rows than this, and so many have any.
  const double mean = static_cast<double>(choices) / static_cast<double>(task.range.total);
  const auto rows = static_cast<int64_t>(std::ceil(mean + std::sqrt(mean)));
  const auto runs =
      static_cast<Runs>(std::ceil(-std::expm1(-mean) * static_cast<double>(task.range.count)));

  for (const ops::Task& one :
       ops::FeedForwardTasks(task.activation, task.layers,
                             {choices, x, task.rows.x_dtype, y, task.rows.x_dtype}, arena)) {
    if (const auto* between = std::get_if<ops::ActivateTask>(&one)) {
      activate = *between;
      continue;
    }
    const auto& matmul = std::get<ops::MatmulTask>(one);
    ops::MatmulTask run = matmul;
    run.dense.m = std::max<int64_t>(rows, 1);
    // The gate and the up layer run side by side.
    const bool twin = task.layers.size() == 3 && layers.size() < 2;
    const MatmulPlan plan = PlanGrouped(gpu, run, twin ? 2 * runs : runs);
    // Each expert may end with a short group.
    const int64_t most = std::min(choices, choices / plan.rows() + task.range.count);
    layers.push_back(
        {matmul, plan, {arena.Scratch<Group>(most), arena.Scratch<int32_t>(1), most, task.stride}});
  }
  layers[0].groups.ahead = Groups::Ahead::kWritesGroups;
  // The up layer's blocks fill the multiprocessors that the gate's last wave leaves idle.
  const bool side_by_side =
      activate.gated && std::all_of(layers.begin(), layers.begin() + 2, [](const Layer& layer) {
        return layer.plan.kernel == MatmulPlan::Kernel::kHopper && !layer.plan.feed.staged;
      });
  if (side_by_side) layers[1].groups.ahead = Groups::Ahead::kMultipliesSameX;
}

}  // namespace quantd::cuda
