#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/engine/engine.h"

namespace quantd::server {

// The server's Prometheus metrics. Every label's values come from a fixed set. Thread-safe.
class Metrics {
 public:
  explicit Metrics(const Engine& engine);
  ~Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;

  // Serves /metrics at HOST:PORT, and returns the port.
  absl::StatusOr<int> Listen(const std::string& address);

  void CallStarted(const std::string& rpc);
  void CallEnded(const std::string& rpc, absl::StatusCode code);
  void OperationDone(const std::string& rpc, const Pipeline& pipeline);

 private:
  class Families;
  struct Endpoint;

  std::shared_ptr<Families> families_;
  std::unique_ptr<Endpoint> endpoint_;
};

}  // namespace quantd::server
