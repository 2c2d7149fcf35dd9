#pragma once

#include "client/connection.h"

namespace quantd::client {

// Runs an operation. A large Quantize or Dequantize is cut between the format's units into stripes,
// each a tensor of its own, which go side by side over the connections and to whichever replicas
// those reach. A failed stripe is tried again by itself.
absl::StatusOr<Summary> RunInStripes(Connection& connection, const Operation& operation,
                                     Payload& payload, const CallOptions& call);

}  // namespace quantd::client
