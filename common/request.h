// What starts an operation on the wire, as plain values that the client and the server share.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "quantd/format/operation.h"

namespace quantd {

// Resident weights, without their bytes.
struct WeightsInfo {
  QuantizedInfo quantized;
  bool transpose = true;
  std::optional<DType> bias = {};
};

struct PutWeightsOp {
  WeightsInfo weights;
  // Whether the input is "values", and not the scheme's parts.
  bool quantize = false;
  bool return_parts = false;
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
};

// A part that lies in shared memory, and so has no chunks.
struct SharedPart {
  std::string part;
  std::string region;
  uint64_t offset = 0;
};

// The tensor from which a stripe was cut, so that errors name positions that the caller knows.
struct Origin {
  Shape shape;
  int64_t first_element = 0;
};

struct Request {
  std::variant<Operation, PutWeightsOp, ResidentMatmulOp> op;
  std::vector<SharedPart> shared = {};
  std::optional<Origin> origin = {};
  absl::Duration timeout = absl::InfiniteDuration();
};

// The matmul of one row, in the weights' own type.
MatmulOp OneRowMatmul(const WeightsInfo& weights);
MatmulOp FullMatmul(const WeightsInfo& weights, const ResidentMatmulOp& op);
// The Quantize that makes weights from their values.
QuantizeOp QuantizeFor(const WeightsInfo& weights);

// What the server keeps: the scheme's parts, and then the bias if there is one.
absl::StatusOr<std::vector<Part>> StoredParts(const WeightsInfo& weights);

// The parts that cross the wire.
absl::StatusOr<Signature> WireSignature(const PutWeightsOp& op);
absl::StatusOr<Signature> WireSignature(const WeightsInfo& weights, const ResidentMatmulOp& op);

}  // namespace quantd
