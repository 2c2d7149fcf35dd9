#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>

#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/stream.h"

namespace quantd::server {

// One of the streaming RPCs.
struct Method {
  std::string name;
  // The operation that a request starts, if it has a header.
  absl::StatusOr<std::optional<Operation>> (*parse)(const std::string& envelope);
};

// Serves a call's operations in turn, and returns its status.
absl::Status ServeCall(const Method& method, Stream& stream, Engine& engine, Metrics& metrics);

}  // namespace quantd::server
