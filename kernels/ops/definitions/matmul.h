// QuantizedMatmul. Its units are the rows of x.
#pragma once

#include "kernels/ops/subject.h"

namespace quantd::ops {

inline const QuantizedInfo& SubjectOf(const MatmulOp& op) { return op.weights; }

inline bool HasOutliers(const Scheme& weights) {
  const auto* int8 = std::get_if<Int8>(&weights);
  return int8 != nullptr && int8->threshold > 0;
}

// The operands that weights bring, apart from any `x`: their parts, and then the bias.
inline Operands WeightsOperands(const QuantizedInfo& weights, bool transpose,
                                std::optional<DType> bias) {
  Operands operands{.layout = format::Describe(weights)};
  Require(format::TraitsOf(weights.scheme).decodable, "weights.scheme: ", Name(weights.scheme),
          " is not a format for weights");
  format::RequireRank("weights", weights.tensor, 2, 2);
  Require(!HasOutliers(weights.scheme) || transpose, "int8: a threshold needs transpose=true");
  operands.inputs = StoredParts(weights.scheme, operands.layout);
  for (Operand& input : operands.inputs) {
    input.part.unit_bytes = 0;
    input.role = Role::kWhole;
  }
  if (bias) {
    format::RequireFloat("bias", {*bias, {}});
    operands.inputs.push_back({{"bias", {*bias, {weights.tensor.shape[transpose ? 0 : 1]}}}});
  }
  return operands;
}

inline DType OutputType(const MatmulOp& op) {
  if (op.output) return *op.output;
  if (op.x.dtype == DType::kI8) return op.weights.tensor.dtype;
  const bool mixed = op.x.dtype != op.weights.tensor.dtype;
  return mixed && format::TraitsOf(op.weights.scheme).promotes ? DType::kF32 : op.x.dtype;
}

inline void CheckActivations(const MatmulOp& op) {
  Bytes(op.x);
  format::RequireRank("x", op.x, 1, kMaxRank);
  const Shape& shape = op.weights.tensor.shape;
  const int64_t k = shape[op.transpose ? 1 : 0];
  if (Cols(op.x.shape) != k) {
    Reject("x: the last dimension of shape ", ToString(op.x.shape), " must be ", k,
           ", for weights of shape ", ToString(shape),
           " with transpose=", op.transpose ? "true" : "false");
  }
  if (op.x.dtype == DType::kI8) {
    Require(std::holds_alternative<Int8>(op.weights.scheme) && op.transpose,
            "x: dtype i8 needs int8 weights and transpose=true");
    Require(!HasOutliers(op.weights.scheme),
            "x: dtype i8 has lost its outliers, so the threshold must be 0");
  } else {
    format::RequireFloat("x", op.x);
  }
  if (op.activations) {
    Require(op.activations == DType::kF8E4M3, "activations: dtype ", Name(*op.activations),
            " must be f8_e4m3");
    Require(!std::holds_alternative<Int8>(op.weights.scheme),
            "activations: int8 weights quantize x by their own rule");
  }
  if (op.output == DType::kI32) {
    Require(op.x.dtype == DType::kI8 && !op.bias, "output: dtype i32 needs i8 x and no bias");
    Require(k <= kInt8SafeDepth, "output: dtype i32 could overflow at K=", k, "; the limit is ",
            kInt8SafeDepth);
  } else {
    format::RequireFloat("output", {OutputType(op), {}});
  }
}

inline Operands OperandsOf(const MatmulOp& op) {
  Operands operands = WeightsOperands(op.weights, op.transpose, op.bias);
  CheckActivations(op);
  const int64_t m = Rows(op.x.shape);
  const int64_t n = op.weights.tensor.shape[op.transpose ? 0 : 1];
  const TensorInfo y{OutputType(op), WithCols(op.x.shape, n)};
  if (op.x.dtype == DType::kI8) {
    operands.inputs.push_back(ByUnit({"x_stats", {DType::kF32, {m}}, 4}));
  }
  operands.inputs.push_back(ByUnit({"x", op.x, Cols(op.x.shape) * SizeOf(op.x.dtype)}));
  operands.outputs.push_back(ByUnit({"y", y, n * SizeOf(y.dtype)}));
  operands.units = operands.rows = m;
  // Outlier columns are shared by all the rows of a call.
  operands.whole = HasOutliers(op.weights.scheme);
  operands.watched = "x";
  operands.not_finite = "is NaN, infinite or too large for f16";
  return operands;
}

// The piece may have more rows than `op.x` has, as a batch does.
inline std::vector<Task> TasksOf(const MatmulOp& op, const Operands& operands, Piece piece,
                                 const Bindings& at, format::ScratchArena& /*intermediates*/) {
  const Shape& shape = op.weights.tensor.shape;
  const Dense dense{.m = piece.count,
                    .n = shape[op.transpose ? 0 : 1],
                    .k = Cols(op.x.shape),
                    .x = at["x"],
                    .x_stats = static_cast<const float*>(at["x_stats"]),
                    .bias = at["bias"],
                    .y = at["y"],
                    .x_dtype = op.x.dtype,
                    .bias_dtype = op.bias.value_or(DType::kF32),
                    .y_dtype = OutputType(op)};
  return {MatmulTask{at.MatrixOf(op.weights, operands.layout, shape[0], shape[1]), op.transpose,
                     dense, at.packed, op.activations.has_value()}};
}

}  // namespace quantd::ops
