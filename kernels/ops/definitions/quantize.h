// Quantize: from values to the parts of a scheme.
#pragma once

#include "kernels/ops/subject.h"

namespace quantd::ops {

inline const QuantizedInfo& SubjectOf(const QuantizeOp& op) { return op.info; }

inline Operands OperandsOf(const QuantizeOp& op) {
  Operands operands = OverUnits(op.info);
  format::CheckWritable(op.info);
  operands.inputs = {Values(op.info.tensor, operands.layout)};
  for (const Part& part : operands.layout.parts) operands.outputs.push_back(ByUnit(part));
  operands.whole = operands.layout.whole_quantize;
  operands.watched = "values";
  return operands;
}

inline std::vector<Task> TasksOf(const QuantizeOp& op, const Operands& operands, Piece piece,
                                 const Bindings& at, format::ScratchArena& /*intermediates*/) {
  return {
      QuantizeTask{UnitsAsMatrix(op.info, operands.layout, piece, at), at["values"], op.method}};
}

}  // namespace quantd::ops
