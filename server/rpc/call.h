#pragma once

#include <absl/status/status.h>

#include <atomic>

#include "proto/convert.h"
#include "server/metrics/metrics.h"
#include "server/rpc/admission.h"
#include "server/rpc/options.h"
#include "server/rpc/patience.h"
#include "server/rpc/session.h"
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

  Call(const Host& host, wire::Rpc rpc, Stream& stream, Admission::Ticket& ticket)
      : host_(host), rpc_(rpc), stream_(stream), ticket_(ticket), patience_(ticket.link.get()) {}

  // Serves the operations in turn, and returns the status to end with.
  absl::Status Serve();
  // Returns the code that the client saw.
  absl::StatusCode Finish(const absl::Status& status);

  int64_t operations() const { return operations_; }

 private:
  absl::Status Loop();
  absl::Status Receive(Session& session, grpc::ByteBuffer& message);
  absl::StatusCode End(const absl::Status& status);
  void Restart() { patience_.Restart(stream_.progress()); }
  // These say when to look again, while the client is awaited between operations and within one.
  absl::StatusOr<Clock::time_point> AwaitIdle(bool holds_memory);
  absl::StatusOr<Clock::time_point> AwaitStalled(bool holds_memory);
  // Whether others lack what this call has, and it has waited too long for that.
  bool InTheWay(bool holds_memory) const;
  absl::Duration short_timeout() const;

  const Host& host_;
  const wire::Rpc rpc_;
  Stream& stream_;
  Admission::Ticket& ticket_;
  Patience patience_;
  int64_t operations_ = 0;
};

}  // namespace quantd::server
