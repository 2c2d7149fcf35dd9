#pragma once

#include <absl/status/status.h>

#include <atomic>

#include "proto/convert.h"
#include "server/metrics/metrics.h"
#include "server/rpc/options.h"
#include "server/rpc/stream.h"

namespace quantd::server {

// Runs a session over a stream, and keeps the clocks on its client.
class Call {
 public:
  // What all calls share.
  struct Host {
    Engine& engine;
    Metrics& metrics;
    const ServerOptions& options;
    // Once set, a stream ends after the operation that it is serving.
    const std::atomic<bool>& draining;
  };

  Call(const Host& host, wire::Rpc rpc, Stream& stream) : host_(host), rpc_(rpc), stream_(stream) {}

  // Serves the operations in turn, and returns the status to end with.
  absl::Status Serve();
  // Returns the code that the client saw.
  absl::StatusCode Finish(const absl::Status& status);

  int64_t operations() const { return operations_; }

 private:
  absl::Status Loop();
  // Restarts the clock if the client has done enough, or if it is not the one that is being
  // awaited.
  void NoteProgress(bool awaited);
  absl::Status CheckIdle() const;
  absl::Status CheckStall() const;
  absl::Duration StallTimeout() const;
  absl::Duration Waited() const { return absl::FromChrono(Clock::now() - since_); }

  const Host& host_;
  const wire::Rpc rpc_;
  Stream& stream_;
  Clock::time_point since_ = Clock::now();
  // Stream::progress at that time.
  int64_t progress_ = 0;
  int64_t operations_ = 0;
};

}  // namespace quantd::server
