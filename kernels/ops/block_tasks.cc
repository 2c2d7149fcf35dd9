#include "kernels/ops/block_tasks.h"

namespace quantd::ops {
namespace {

MatmulTask Through(const Linear& layer, const RowsThrough& rows) {
  const Dense dense{.m = rows.count,
                    .n = layer.weights.storage.rows,
                    .k = layer.weights.storage.cols,
                    .x = rows.x,
                    .bias = layer.bias,
                    .y = rows.y,
                    .x_dtype = rows.x_dtype,
                    .bias_dtype = layer.bias_dtype,
                    .y_dtype = rows.y_dtype};
  return {layer.weights, true, dense, layer.packed};
}

}  // namespace

std::vector<Task> FeedForwardTasks(Activation activation, std::span<const Linear> layers,
                                   const RowsThrough& rows, format::ScratchArena& intermediates) {
  std::vector<Task> tasks;
  ActivateTask activate{.activation = activation,
                        .gated = layers.size() == 3,
                        .count = rows.count * layers[0].weights.storage.rows,
                        .dtype = rows.x_dtype};
  for (const Linear& layer : layers.first(layers.size() - 1)) {
    auto* y = intermediates.Scratch<uint8_t>(activate.count * SizeOf(rows.x_dtype));
    tasks.emplace_back(Through(layer, {rows.count, rows.x, rows.x_dtype, y, rows.x_dtype}));
    activate.gate = std::exchange(activate.up, y);
    activate.out = y;
  }
  tasks.emplace_back(activate);
  tasks.emplace_back(
      Through(layers.back(), {rows.count, activate.out, rows.x_dtype, rows.y, rows.y_dtype}));
  return tasks;
}

std::vector<Task> BlockTasks(const BlockRecipe& recipe, std::vector<Linear> layers, int64_t stride,
                             const ApplyOp& op, const Operands& operands, Piece piece,
                             const Bindings& at, format::ScratchArena& intermediates) {
  const auto rows_for = [&](size_t output) {
    const Part& y = operands.outputs[output].part;
    return RowsThrough{piece.count, at["x"], op.x.dtype, at[y.name], y.tensor.dtype};
  };
  if (!recipe.activation) {
    std::vector<Task> tasks;
    tasks.reserve(layers.size());
    for (size_t i = 0; i < layers.size(); ++i) tasks.emplace_back(Through(layers[i], rows_for(i)));
    return tasks;
  }
  if (!recipe.experts)
    return FeedForwardTasks(*recipe.activation, layers, rows_for(0), intermediates);
  return {ExpertsTask{*recipe.activation, *recipe.experts, std::move(layers), stride, rows_for(0),
                      op.top_k, static_cast<const int32_t*>(at["experts"]),
                      static_cast<const float*>(at["expert_weights"])}};
}

}  // namespace quantd::ops
