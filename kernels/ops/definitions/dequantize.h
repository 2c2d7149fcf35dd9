// Dequantize: from the parts of a scheme to values.
#pragma once

#include "kernels/ops/subject.h"

namespace quantd::ops {

inline const QuantizedInfo& SubjectOf(const DequantizeOp& op) { return op.info; }

inline Operands OperandsOf(const DequantizeOp& op) {
  Operands operands = OverUnits(op.info);
  operands.inputs = StoredParts(op.info.scheme, operands.layout);
  operands.outputs = {Values(op.info.tensor, operands.layout)};
  operands.whole = operands.layout.whole_dequantize;
  return operands;
}

inline std::vector<Task> TasksOf(const DequantizeOp& op, const Operands& operands, Piece piece,
                                 const Bindings& at, format::ScratchArena& /*intermediates*/) {
  return {DequantizeTask{UnitsAsMatrix(op.info, operands, piece, at), at["values"]}};
}

}  // namespace quantd::ops
