#pragma once

#include "client/connection.h"

namespace quantd::client {

// Runs an operation by the shortest way that its memory allows. A large Quantize or Dequantize that
// must travel is cut between units into stripes, which go side by side.
absl::StatusOr<Summary> RunOperation(Connection& connection, const Operation& operation,
                                     Source& source, Sink& sink, const CallOptions& call);

}  // namespace quantd::client
