#include "kernels/ops/resident.h"

#include "kernels/method/inputs.h"
#include "kernels/ops/definitions/matmul.h"

namespace quantd::ops {
namespace {

bool IsStoredPart(const Operand& operand, const Layout& layout) {
  return std::ranges::count(layout.parts, operand.part.name, &Part::name) > 0;
}

}  // namespace

MatmulOp FullMatmul(const WeightsInfo& weights, const ResidentMatmulOp& op) {
  return {weights.quantized, op.x,          weights.transpose, op.bias ? op.bias : weights.bias,
          op.output,         op.activations};
}

std::optional<DType> ActivationsOf(const Operation& operation) {
  const auto* matmul = std::get_if<MatmulOp>(&operation);
  return matmul != nullptr ? matmul->activations : std::nullopt;
}

QuantizeOp QuantizeFor(const PutWeightsOp& op) {
  QuantizeOp quantize{op.weights.quantized, op.method};
  // The threshold of a matmul's weights is for its activations.
  if (auto* int8 = std::get_if<Int8>(&quantize.info.scheme)) int8->threshold = 0;
  return quantize;
}

Operands Describe(const PutWeightsOp& op) {
  Operands operands = WeightsOperands(op.weights.quantized, op.weights.transpose, op.weights.bias);
  for (Operand& input : operands.inputs) {
    // Throws for a part that is too large.
    input.part.bytes();
    input.role = Role::kResident;
  }
  operands.outputs = operands.inputs;
  operands.whole = true;
  Require(op.quantize || op.method == Method(), "method: the weights are quantized already");
  if (!op.quantize) return operands;
  // The columns of weights [K, N] are outputs, of which the inputs say nothing.
  const std::optional<Part> input = method::InputOf(op.method);
  Require(op.weights.transpose || !input, input.value_or(Part()).name, " needs transpose=true");
  const Operands quantize = Describe(QuantizeFor(op));
  std::erase_if(operands.inputs,
                [&](const Operand& input) { return IsStoredPart(input, operands.layout); });
  operands.inputs.insert(operands.inputs.end(), quantize.inputs.begin(), quantize.inputs.end());
  operands.units = quantize.units;
  operands.layout = quantize.layout;
  operands.watched = quantize.watched;
  return operands;
}

Operands Describe(const WeightsInfo& weights, const ResidentMatmulOp& op) {
  Operands operands = Describe(FullMatmul(weights, op));
  std::erase_if(operands.inputs, [&](const Operand& input) {
    return IsStoredPart(input, operands.layout) || (input.part.name == "bias" && !op.bias);
  });
  return operands;
}

Signature WireSignature(const PutWeightsOp& op) {
  Operands operands = Describe(op);
  std::erase_if(operands.outputs, [&](const Operand& output) {
    return !op.return_parts || !IsStoredPart(output, operands.layout);
  });
  return operands.signature();
}

}  // namespace quantd::ops
