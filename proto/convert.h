// Between the format layer's values and their messages.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "quantd/format/operation.h"
#include "quantd/v1/quantizer.pb.h"

namespace quantd::wire {

void ToProto(const TensorInfo& tensor, v1::TensorInfo& out);
void ToProto(const Part& part, v1::PartInfo& out);

v1::QuantizeRequest RequestFor(const QuantizeOp& op);
v1::DequantizeRequest RequestFor(const DequantizeOp& op);
v1::MatmulRequest RequestFor(const MatmulOp& op);

// These refuse what the values cannot hold, such as a type or a scheme's parameter from a later
// release. The rest is for format::Describe to check.
absl::StatusOr<Operation> FromProto(const v1::QuantizeHeader& header);
absl::StatusOr<Operation> FromProto(const v1::DequantizeHeader& header);
absl::StatusOr<Operation> FromProto(const v1::MatmulHeader& header);

}  // namespace quantd::wire
