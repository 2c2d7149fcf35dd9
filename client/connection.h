#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "client/exchange.h"
#include "client/fork.h"
#include "client/sharing.h"
#include "client/staging.h"
#include "common/mutex.h"

namespace quantd::client {

// Whether another try could succeed.
bool Retryable(const absl::Status& status);

// All that the copies of a Client share: channels, credentials, open streams and regions.
// Thread-safe.
class Connection final : public Forkable {
 public:
  // With `marks`, a failure still says whether it IsPermanent when it reaches the caller.
  static absl::StatusOr<std::shared_ptr<Connection>> Create(ClientOptions options,
                                                            bool marks = false);

  bool connected() const override { return connected_; }
  void Disconnect() override;
  void LeaveToParent() override { staging_.Forget(); }

  int connections() const { return options_.connections; }

  // Calls `attempt` until it succeeds, fails for good, or time is up.
  absl::Status Retry(const CallOptions& call, const std::function<absl::Status()>& attempt);

  absl::Status Unary(wire::Rpc rpc, const google::protobuf::Message& request,
                     google::protobuf::Message& reply, const CallOptions& call);

  // On streams of its own, one for each attempt.
  absl::StatusOr<Outcome> Run(Segment& segment, Payload& payload, const CallOptions& call);

  // The same, through shared memory if the options ask for that and the server has it.
  absl::StatusOr<Outcome> RunStaged(Segment& segment, Payload& payload, const CallOptions& call);
  bool stages() const { return staging_.possible(); }

  // Lends `use` a stream for each attempt. Unless the work is `bulk`, that stays open between
  // calls.
  absl::Status WithStream(wire::Rpc rpc, const CallOptions& call, bool bulk,
                          const std::function<absl::Status(Exchange&)>& use);
  // One attempt on that stream, in which the server reaches by itself the parts that it can.
  absl::StatusOr<Outcome> Carry(Exchange& exchange, Segment& segment, Payload& payload,
                                const CallOptions& call, bool last);

  absl::StatusOr<std::shared_ptr<Region>> Share(int64_t bytes, const CallOptions& call);
  absl::Status ShareDeviceMemory(const void* address, const CallOptions& call);
  Sharing& sharing() { return sharing_; }

 private:
  Connection(ClientOptions options, std::unique_ptr<Dialer> dialer, bool marks);

  const std::string& socket_path() const { return dialer_->target().socket_path; }
  absl::StatusOr<std::string> Token();
  absl::Status CheckLocal() const;
  absl::StatusOr<Headers> HeadersFor(const CallOptions& call);
  // Null if there is none.
  std::unique_ptr<Exchange> TakeIdle(wire::Rpc rpc);

  const ClientOptions options_;
  const std::unique_ptr<Dialer> dialer_;
  const bool marks_;
  Watch watch_;
  // Apart, so that a small matmul never queues behind megabytes in a socket.
  Channels bulk_;
  Channels express_;
  Staging staging_;
  std::atomic<bool> connected_ = false;

  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  absl::Time token_read_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // The most recently used last.
  std::deque<std::unique_ptr<Exchange>> idle_ ABSL_GUARDED_BY(mutex_);
  // Last, since its thread asks for the token.
  Sharing sharing_;
};

}  // namespace quantd::client
