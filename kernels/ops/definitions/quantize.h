// Quantize: from values to the parts of a scheme.
#pragma once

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

inline Operands OperandsOf(const QuantizeOp& op) {
  Operands operands = OverUnits(op.info);
  format::CheckWritable(op.info);
  operands.inputs = {Values(op.info.tensor, operands.layout)};
  for (const Part& part : operands.layout.parts) operands.outputs.push_back(ByUnit(part));
  operands.whole = operands.layout.whole_quantize;
  operands.watched = "values";
  if (op.measure) AddError(op.info.tensor, operands);
  return operands;
}

inline std::vector<Task> TasksOf(const QuantizeOp& op, const Operands& operands, Piece piece,
                                 const Bindings& at, format::ScratchArena& intermediates) {
  const format::Matrix matrix = UnitsAsMatrix(op.info, operands, piece, at);
  const QuantizeTask quantize{matrix, at["values"], op.method};
  if (!op.measure) return {quantize};
  const int64_t count = matrix.storage.elements();
  void* restored = intermediates.Scratch<uint8_t>(count * SizeOf(matrix.dtype));
  return {quantize, DequantizeTask{matrix, restored},
          CompareTask{matrix.dtype, at["values"], restored, count,
                      ValuesInUnit(op.info.tensor, operands), static_cast<float*>(at["error"])}};
}

}  // namespace quantd::ops
