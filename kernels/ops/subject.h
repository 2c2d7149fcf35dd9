// What the operations' definitions share: a quantized tensor as operands, and as a matrix.
#pragma once

#include <algorithm>

#include "kernels/ops/operands.h"

namespace quantd::ops {

// The operands of an operation that goes through the tensor unit by unit, with none listed yet.
inline Operands OverUnits(const QuantizedInfo& info) {
  Operands operands{.layout = format::Describe(info)};
  const Shape& shape = info.tensor.shape;
  operands.units =
      format::CeilDiv(operands.layout.flat ? Elements(shape) : Rows(shape), operands.layout.unit);
  return operands;
}

inline Operand Values(const TensorInfo& tensor, const Layout& layout) {
  return ByUnit({"values", tensor,
                 layout.unit * (layout.flat ? 1 : Cols(tensor.shape)) * SizeOf(tensor.dtype)});
}

// The parts that a reader of the tensor takes.
inline std::vector<Operand> StoredParts(const Scheme& scheme, const Layout& layout) {
  const std::string_view checked = format::TraitsOf(scheme).checked_part;
  std::vector<Operand> parts;
  parts.reserve(format::kMaxParts);
  for (const Part& part : layout.parts) {
    if (!part.ragged) parts.emplace_back(ByUnit(part)).checked = part.name == checked;
  }
  return parts;
}

// A run of units is a matrix of the same format.
inline format::Matrix UnitsAsMatrix(const QuantizedInfo& info, const Operands& operands,
                                    Piece piece, const Bindings& at) {
  const Layout& layout = operands.layout;
  const int64_t unit = layout.unit * operands.grain;
  const Shape& shape = info.tensor.shape;
  const int64_t total = layout.flat ? Elements(shape) : Rows(shape);
  const int64_t length = std::min(piece.count * unit, total - piece.first * unit);
  return layout.flat ? at.MatrixOf(info, layout, 1, length)
                     : at.MatrixOf(info, layout, length, Cols(shape));
}

}  // namespace quantd::ops
