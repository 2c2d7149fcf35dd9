#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "server/rpc/options.h"

namespace quantd::server {

// The gRPC service with health and reflection, its engine, and its HTTP endpoint.
class Server {
 public:
  // Names the first option that cannot work. It takes no memory, so it can come before the backend.
  static absl::Status Check(const ServerOptions& options);

  // `backend` must have been opened with `options.engine.backend`.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Backend backend,
                                                       const ServerOptions& options);

  // Goes unready, serves on for the shutdown delay, refuses new operations, lets open ones run
  // until the drain timeout, and cancels what is left.
  virtual ~Server() = default;

  // 0 for one that is off.
  virtual int port() const = 0;
  virtual int metrics_port() const = 0;
  // --max_connections, or what the limit on descriptors allows.
  virtual int64_t max_connections() const = 0;
  virtual const Engine& engine() const = 0;
};

}  // namespace quantd::server
