#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/channel.h>

#include <memory>

#include "quantd/client.h"

namespace quantd::client {

// Runs one operation on a stream of its own. `signature` must be the operation's.
absl::StatusOr<Summary> Transfer(const std::shared_ptr<grpc::Channel>& channel,
                                 const Operation& operation, const Signature& signature,
                                 Source& source, Sink& sink, const CallOptions& options);

}  // namespace quantd::client
