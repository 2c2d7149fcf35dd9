// Between the format layer's values and their messages.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/request.h"
#include "quantd/v1/quantizer.pb.h"

namespace quantd::wire {

void ToProto(const TensorInfo& tensor, v1::TensorInfo& out);
void ToProto(const Part& part, v1::PartInfo& out);

absl::StatusOr<v1::DescribeResponse> Describe(const v1::DescribeRequest& request);

// An RPC whose operations take tensors, by its name.
using Rpc = absl::string_view;
struct StreamingRpc {
  Rpc name;
  // Among all the service's RPCs.
  int index;
};
// Those that the schema has.
const std::vector<StreamingRpc>& StreamingRpcs();
// A block's put counts as a PutWeights, though only Apply carries it.
Rpc RpcFor(const Request& request);

// The fields of the first message of `request`. `rpc` is its own, or one that carries puts.
std::string Serialize(Rpc rpc, const Request& request);

// The request that a message starts, if it starts one. This refuses what the values cannot hold,
// such as a type or a scheme's parameter from a later release. The rest is for the engine to check.
absl::StatusOr<std::optional<Request>> Parse(Rpc rpc, const std::string& envelope);

}  // namespace quantd::wire
