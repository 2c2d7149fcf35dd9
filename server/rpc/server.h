#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <memory>
#include <string>

#include "server/engine/engine.h"

namespace quantd::server {

struct ServerOptions {
  // HOST:PORT; port 0 takes a free one.
  std::string listen = "127.0.0.1:50051";
  // Likewise; empty turns the metrics endpoint off.
  std::string metrics_listen = "127.0.0.1:9464";
  // How long open calls may go on once the server is told to stop.
  absl::Duration drain_timeout = absl::Seconds(20);
  EngineOptions engine;
};

// The gRPC service with health and reflection, its engine, and its metrics endpoint.
class Server {
 public:
  // `backend` must have been opened with `options.engine.backend`.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Backend backend,
                                                       const ServerOptions& options);

  // Refuses new calls, lets open ones run until the drain timeout, and cancels what is left.
  virtual ~Server() = default;

  virtual int port() const = 0;
  // 0 if the endpoint is off.
  virtual int metrics_port() const = 0;
  virtual const Engine& engine() const = 0;
};

}  // namespace quantd::server
