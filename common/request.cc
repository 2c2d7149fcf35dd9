#include "common/request.h"

#include "common/status.h"

namespace quantd {
namespace {

absl::StatusOr<Signature> SignatureOf(const Operation& operation) {
  return Checked([&] { return format::Describe(operation); });
}

}  // namespace

MatmulOp OneRowMatmul(const WeightsInfo& weights) {
  const TensorInfo& tensor = weights.quantized.tensor;
  const int64_t k = tensor.shape.size() == 2 ? tensor.shape[weights.transpose ? 1 : 0] : 0;
  return {weights.quantized, {tensor.dtype, {1, k}}, weights.transpose, weights.bias};
}

MatmulOp FullMatmul(const WeightsInfo& weights, const ResidentMatmulOp& op) {
  return {weights.quantized, op.x, weights.transpose, op.bias ? op.bias : weights.bias, op.output};
}

QuantizeOp QuantizeFor(const WeightsInfo& weights) {
  QuantizeOp op{weights.quantized};
  // The threshold of a matmul's weights is for its activations.
  if (auto* int8 = std::get_if<Int8>(&op.info.scheme)) int8->threshold = 0;
  return op;
}

absl::StatusOr<std::vector<Part>> StoredParts(const WeightsInfo& weights) {
  QUANTD_ASSIGN_OR_RETURN(Signature signature, SignatureOf(OneRowMatmul(weights)));
  signature.inputs.pop_back();
  return std::move(signature.inputs);
}

absl::StatusOr<Signature> WireSignature(const PutWeightsOp& op) {
  QUANTD_ASSIGN_OR_RETURN(std::vector<Part> stored, StoredParts(op.weights));
  const auto bias = stored.end() - (op.weights.bias ? 1 : 0);
  Signature signature{.inputs = stored, .outputs = {}, .whole = true};
  if (op.return_parts) signature.outputs.assign(stored.begin(), bias);
  if (op.quantize) {
    QUANTD_ASSIGN_OR_RETURN(const Signature quantize, SignatureOf(QuantizeFor(op.weights)));
    signature.inputs.assign(bias, stored.end());
    signature.inputs.push_back(quantize.inputs[0]);
  }
  return signature;
}

absl::StatusOr<Signature> WireSignature(const WeightsInfo& weights, const ResidentMatmulOp& op) {
  QUANTD_ASSIGN_OR_RETURN(Signature signature, SignatureOf(FullMatmul(weights, op)));
  const int sent = 1 + (op.x.dtype == DType::kI8 ? 1 : 0) + (op.bias ? 1 : 0);
  signature.inputs.erase(signature.inputs.begin(), signature.inputs.end() - sent);
  return signature;
}

}  // namespace quantd
