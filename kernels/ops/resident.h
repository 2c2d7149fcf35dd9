// The operations on resident weights: to put them on a device, and to multiply by them.
#pragma once

#include <optional>
#include <string>

#include "kernels/ops/operands.h"

namespace quantd {

// Resident weights, without their bytes.
struct WeightsInfo {
  QuantizedInfo quantized;
  bool transpose = true;
  std::optional<DType> bias = {};
};

struct PutWeightsOp {
  static constexpr const char* kRpc = "PutWeights";

  WeightsInfo weights;
  // Whether the input is "values", and not the scheme's parts.
  bool quantize = false;
  bool return_parts = false;
  Method method = {};
};

struct ResidentMatmulOp {
  std::string handle;
  TensorInfo x;
  // Takes the place of the weights' own bias.
  std::optional<DType> bias = {};
  std::optional<DType> output = {};
  bool reproducible = false;
  // Whether unknown weights are reported in a reply, so that the stream goes on.
  bool report_missing = false;
  std::optional<DType> activations = {};
};

namespace ops {

MatmulOp FullMatmul(const WeightsInfo& weights, const ResidentMatmulOp& op);
// Nothing, for any operation but a matmul.
std::optional<DType> ActivationsOf(const Operation& operation);
// The Quantize that makes weights from their values.
QuantizeOp QuantizeFor(const PutWeightsOp& op);

// The rest throw FormatError.

// Its outputs are all that the server keeps: the scheme's parts, and then any bias.
Operands Describe(const PutWeightsOp& op);
// Its inputs are only those that the caller sends.
Operands Describe(const WeightsInfo& weights, const ResidentMatmulOp& op);

// The parts that cross the wire.
Signature WireSignature(const PutWeightsOp& op);

}  // namespace ops
}  // namespace quantd
