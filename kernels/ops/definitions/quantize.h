// Quantize: from values to the parts of a scheme.
#pragma once

#include "kernels/method/inputs.h"
#include "kernels/ops/subject.h"

namespace quantd::ops {

inline const QuantizedInfo& SubjectOf(const QuantizeOp& op) { return op.info; }

inline int64_t ValuesInUnit(const TensorInfo& tensor, const Operands& operands) {
  const Layout& layout = operands.layout;
  return operands.grain * layout.unit * (layout.flat ? 1 : Cols(tensor.shape));
}

// The error is streamed like any other part, so no result depends on how the tensor was cut. Units
// are joined until it is small beside the codes.
inline void AddError(const TensorInfo& tensor, Operands& operands) {
  constexpr int64_t kLeastValues = 4096;
  format::RequireFloat("measure", tensor);
  operands.grain = format::CeilDiv(kLeastValues, ValuesInUnit(tensor, operands));
  operands.units = format::CeilDiv(operands.units, operands.grain);
  for (auto* list : {&operands.inputs, &operands.outputs}) {
    for (Operand& operand : *list) operand.part.unit_bytes *= operands.grain;
  }
  operands.outputs.push_back(ByUnit({"error", {DType::kF32, {operands.units, 3}}, 12}));
}

inline void AddMethod(const QuantizeOp& op, Operands& operands) {
  method::Check(op.method, op.info);
  std::optional<Part> input = method::InputOf(op.method);
  if (!input) return;
  const auto* gptq = std::get_if<GptqMethod>(&op.method);
  operands.whole |= gptq != nullptr;
  Operand& operand = operands.inputs.emplace_back(Operand{*input, Role::kWhole, gptq == nullptr});
  if (gptq == nullptr || gptq->hessian) return;
  operand.role = Role::kAccumulated;
  operand.part.unit_bytes =
      method::kBatchTokens * Cols(input->tensor.shape) * SizeOf(input->tensor.dtype);
}

inline Operands OperandsOf(const QuantizeOp& op) {
  Operands operands = OverUnits(op.info);
  format::CheckWritable(op.info);
  operands.inputs = {Values(op.info.tensor, operands.layout)};
  for (const Part& part : operands.layout.parts) operands.outputs.push_back(ByUnit(part));
  operands.whole = operands.layout.whole_quantize;
  operands.watched = "values";
  if (op.measure) AddError(op.info.tensor, operands);
  AddMethod(op, operands);
  return operands;
}

inline GptqTask GptqTaskOf(const QuantizeOp& op, const format::Matrix& out, const Bindings& at) {
  const method::GptqProblem problem(std::get<GptqMethod>(op.method), op.info);
  return {
      out,         at["values"], problem, {}, at[problem.accumulates ? "activations" : "hessian"],
      at.workspace};
}

// The task that writes the piece's parts.
inline Task Choose(const QuantizeOp& op, const Operands& operands, Piece piece,
                   const format::Matrix& out, const Bindings& at) {
  if (std::holds_alternative<GptqMethod>(op.method)) return GptqTaskOf(op, out, at);
  const auto* search = std::get_if<SearchMethod>(&op.method);
  const bool ggml = GgmlTypeOf(op.info.scheme).has_value();
  if (search == nullptr && !ggml) return QuantizeTask{out, at["values"]};
  method::Importance importance;
  const std::optional<Part> input = method::InputOf(op.method);
  if (const int64_t cols = Cols(op.info.tensor.shape); input && cols > 0) {
    importance = {at["importance"], input->tensor.dtype, cols,
                  piece.first * ValuesInUnit(op.info.tensor, operands) % cols};
  }
  if (ggml) return GgmlTask{out, at["values"], importance, search != nullptr};
  return SearchTask{out, at["values"], importance, search->signed_scales.value_or(true)};
}

inline std::vector<Task> TasksOf(const QuantizeOp& op, const Operands& operands, Piece piece,
                                 const Bindings& at, format::ScratchArena& intermediates) {
  const format::Matrix matrix = UnitsAsMatrix(op.info, operands, piece, at);
  const Task quantize = Choose(op, operands, piece, matrix, at);
  if (!op.measure) return {quantize};
  const int64_t count = matrix.storage.elements();
  void* restored = intermediates.Scratch<uint8_t>(count * SizeOf(matrix.dtype));
  return {quantize, DequantizeTask{matrix, restored},
          CompareTask{matrix.dtype, at["values"], restored, count,
                      ValuesInUnit(op.info.tensor, operands), static_cast<float*>(at["error"])}};
}

}  // namespace quantd::ops
