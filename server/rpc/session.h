#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>

#include "proto/convert.h"
#include "server/engine/engine.h"
#include "server/rpc/outbox.h"

namespace quantd::server {

// The order of messages on one stream: requests in, replies out. It knows no transport and no
// timers. Every failure is final.
class Session {
 public:
  struct Finished {
    // The stream's own, or PutWeights for a put that a matmul's stream carried.
    wire::Rpc rpc;
    Report report;
  };

  // `caller` has the stream's waker and deadline.
  Session(wire::Rpc rpc, Engine& engine, Caller caller)
      : rpc_(rpc), engine_(engine), caller_(std::move(caller)) {}

  // Only while it wants input.
  absl::Status Receive(grpc::ByteBuffer& message);
  // Call after each message, and whenever the waker fires.
  absl::Status Advance();
  // The status to end with, if it wants input and the client has sent its last.
  absl::Status Close();

  // Reading only on demand is the back-pressure. It also lets the next operation wait in gRPC's
  // buffers until this one's reply is on its way.
  bool wants_input() const { return execution_ != nullptr ? needs_input_ : outbox_.empty(); }
  // Between operations.
  bool idle() const { return execution_ == nullptr && outbox_.empty(); }
  bool holds_memory() const {
    return kept_ != nullptr || (execution_ != nullptr && execution_->holds_memory());
  }
  // Of the operation under way.
  Clock::time_point deadline() const { return idle() ? Clock::time_point::max() : deadline_; }

  std::optional<grpc::ByteBuffer> TakeReply();
  std::optional<Finished> TakeFinished() { return std::exchange(finished_, std::nullopt); }

 private:
  // What becomes of a chunk that belongs to no operation.
  enum class Stray : uint8_t { kTooEarly, kTooLate, kIgnored };

  absl::Status Start(const Request& request);

  const wire::Rpc rpc_;
  Engine& engine_;
  const Caller caller_;
  // Before the execution, which points to it.
  std::shared_ptr<const Weights> kept_;
  std::unique_ptr<Execution> execution_;
  wire::Rpc running_ = rpc_;
  Clock::time_point deadline_;
  Outbox outbox_;
  std::optional<Finished> finished_;
  Stray stray_ = Stray::kTooEarly;
  bool announced_ = false;
  bool needs_input_ = false;
};

}  // namespace quantd::server
