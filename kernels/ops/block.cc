#include "kernels/ops/block.h"

#include <array>
#include <numeric>

#include "kernels/ops/definitions/matmul.h"

namespace quantd::ops {
namespace {

using Action = ApplyOp::Action;

constexpr std::array<std::string_view, 3> kKinds = {"projections", "feed_forward", "experts"};

const Shape& ShapeOf(const WeightsInfo& layer) { return layer.quantized.tensor.shape; }

void CheckRecipe(const BlockRecipe& recipe, int64_t layers) {
  if (recipe.activation) {
    Require(layers == 2 || layers == 3, "layers: a feed-forward network has up and down, or gate, ",
            "up and down, but there are ", layers);
    Require(layers == 3 || recipe.activation != Activation::kClampedSwiglu,
            "activation: clamped_swiglu needs a gate");
  } else {
    Require(!recipe.experts, "activation is not set, but experts need one");
    Require(layers >= 1 && layers <= kMaxProjections, "layers: there are ", layers,
            " projections; there must be from 1 to ", kMaxProjections);
  }
  if (!recipe.experts) return;
  const auto [first, count, total] = *recipe.experts;
  Require(count >= 1 && count <= kMaxExperts, "experts.count is ", count, "; it must be from 1 to ",
          kMaxExperts, ". Cut a larger layer into several blocks");
  Require(total >= count && total <= INT32_MAX && first >= 0 && first <= total - count,
          "experts: ", count, " from number ", first, " on do not lie within a total of ", total);
}

void CheckShapes(const ResidentInfo& block, bool network) {
  const Shape& first = ShapeOf(block.layers[0]);
  for (size_t i = 0; i < block.layers.size(); ++i) {
    const Shape& shape = ShapeOf(block.layers[i]);
    Require(Elements({block.experts(), shape[0], shape[1]}) > 0, "layer ", i, " is empty");
    const bool down = network && i + 1 == block.layers.size();
    Require(down ? shape[1] == first[0] : (network ? shape == first : shape[1] == first[1]),
            "layer ", i, " has shape ", ToString(shape), ", which does not go with layer 0's ",
            ToString(first), down ? ": down is [outputs, inner], and up [inner, inputs]" : "");
  }
}

Operands RunOperands(const ResidentInfo& block, const BlockRecipe& recipe, const ApplyOp& op) {
  format::RequireFloat("x", op.x);
  const int64_t rows = Rows(op.x.shape);
  const DType output = op.output.value_or(op.x.dtype);
  Operands operands{.units = rows, .watched = "x", .rows = rows};
  operands.inputs = {ByUnit({"x", op.x, Cols(op.x.shape) * SizeOf(op.x.dtype)})};
  for (size_t i = recipe.activation ? block.layers.size() - 1 : 0; i < block.layers.size(); ++i) {
    const int64_t cols = ShapeOf(block.layers[i])[0];
    operands.outputs.push_back(ByUnit({recipe.activation ? "y" : PartOfLayer(i, "y"),
                                       {output, WithCols(op.x.shape, cols)},
                                       cols * SizeOf(output)}));
    operands.outputs.back().part.bytes();
  }
  // Throws if the intermediates would be too large to count.
  Elements({rows, ShapeOf(block.layers[0])[0]});
  if (!recipe.experts) return operands;
  Require(op.top_k >= 1 && op.top_k <= kMaxExperts, "each row names ", op.top_k,
          " experts; top_k must be from 1 to ", kMaxExperts);
  const Shape choices = WithCols(op.x.shape, op.top_k);
  Elements(choices);
  operands.inputs.push_back(ByUnit({"experts", {DType::kI32, choices}, 4 * op.top_k}));
  operands.inputs.push_back(ByUnit({"expert_weights", {DType::kF32, choices}, 4 * op.top_k}));
  operands.watched = "experts";
  operands.not_finite = "is negative, or not below the layer's total of experts";
  return operands;
}

// Kernels read each piece where it lies, so units are joined until every part of one is aligned.
void AlignUnits(Operands& operands) {
  for (const Part& part : operands.layout.parts) {
    operands.grain = std::max(operands.grain,
                              format::kAlignment / std::gcd(format::kAlignment, part.unit_bytes));
  }
  operands.units = format::CeilDiv(operands.units, operands.grain);
  for (Operand& output : operands.outputs) output.part.unit_bytes *= operands.grain;
}

}  // namespace

std::span<const std::string_view> BlockKinds() { return kKinds; }

std::string_view KindOf(const BlockRecipe& recipe) {
  return kKinds[recipe.experts ? 2 : static_cast<int>(recipe.activation.has_value())];
}

std::string PartOfLayer(int64_t layer, std::string_view part) {
  return std::to_string(layer).append(".").append(part);
}

int64_t LayerOfPart(const std::string& name) { return std::stoll(name); }

int64_t WeightsForRow(const ResidentInfo& block, int64_t top_k) {
  int64_t weights = 0;
  for (const WeightsInfo& layer : block.layers) weights += Elements(ShapeOf(layer));
  if (!block.recipe || !block.recipe->experts) return weights;
  return weights * block.experts() * top_k / block.recipe->experts->total;
}

Operands Describe(const PutBlockOp& op) {
  const ResidentInfo& block = op.block;
  const BlockRecipe recipe = block.recipe.value_or(BlockRecipe());
  CheckRecipe(recipe, std::ssize(block.layers));
  std::vector<Operands> stored;
  for (const WeightsInfo& layer : block.layers) {
    try {
      Require(!std::holds_alternative<Int8>(layer.quantized.scheme),
              "int8 quantizes its activations, which a block does not; use w8");
      stored.push_back(Describe(PutWeightsOp{layer}));
    } catch (const FormatError& error) {
      Reject("layer ", stored.size(), ": ", error.what());
    }
  }
  CheckShapes(block, recipe.activation.has_value());
  Operands operands{.whole = true};
  for (int64_t layer = 0; layer < block.experts() * std::ssize(stored); ++layer) {
    for (Operand operand : stored[layer % stored.size()].inputs) {
      operand.part.name = PartOfLayer(layer, operand.part.name);
      operands.inputs.push_back(std::move(operand));
    }
  }
  operands.outputs = operands.inputs;
  return operands;
}

Signature WireSignature(const PutBlockOp& op) {
  return {Describe(op).signature().inputs, {}, 0, true};
}

Operation OperationOf(const ResidentInfo& info, const ApplyOp& op) {
  const bool runs = op.action == Action::kRun;
  Require(info.recipe || !runs, "the handle names weights, and not a block to run");
  const int64_t layers = runs ? 1 : info.experts() * std::ssize(info.layers);
  Require(op.layer >= 0 && op.layer < layers, "layer is ", op.layer, "; it must be from 0 to ",
          layers - 1);
  Require(op.top_k == 0 || (runs && info.recipe && info.recipe->experts),
          "experts are named, but this is no run of a block of experts");
  const WeightsInfo& layer = info.layer(op.layer);
  if (op.action == Action::kDequantize) {
    Require(!op.output, "output is set, but weights are dequantized to their own type");
    return DequantizeOp{layer.quantized};
  }
  if (op.action != Action::kMultiplyBack) return FullMatmul(layer, {"", op.x, {}, op.output});
  Require(layer.transpose, "weights that were put with transpose=false do not multiply back");
  return MatmulOp{layer.quantized, op.x, false, std::nullopt, op.output};
}

Operands Describe(const ResidentInfo& info, const ApplyOp& op) {
  Operands operands = Describe(OperationOf(info, op));
  if (op.action == Action::kRun && info.recipe) return RunOperands(info, *info.recipe, op);
  std::erase_if(operands.inputs, [](const Operand& input) {
    return input.part.name != "x" && input.part.name != "x_stats";
  });
  if (op.action == Action::kDequantize) AlignUnits(operands);
  return operands;
}

}  // namespace quantd::ops
