#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "client/exchange.h"
#include "client/fork.h"
#include "client/region.h"
#include "client/staging.h"
#include "common/mutex.h"

namespace quantd::client {

// All that the copies of a Client share: channels, credentials, open streams and regions.
// Thread-safe.
class Connection final : public Forkable {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Create(ClientOptions options);

  bool connected() const override { return connected_; }
  void Disconnect() override;
  void LeaveToParent() override { staging_.Forget(); }

  int connections() const { return options_.connections; }

  // Calls `attempt` until it succeeds, fails for good, or time is up.
  absl::Status Retry(const CallOptions& call, const std::function<absl::Status()>& attempt);

  using UnaryCall =
      std::function<grpc::Status(const std::shared_ptr<grpc::Channel>&, grpc::ClientContext&)>;
  absl::Status Unary(const CallOptions& call, const UnaryCall& invoke);

  // On streams of its own, one for each attempt.
  absl::StatusOr<Outcome> Run(Segment& segment, Payload& payload, const CallOptions& call);

  // The same, through shared memory if the options ask for that and the server has it.
  absl::StatusOr<Outcome> RunStaged(Segment& segment, Payload& payload, const CallOptions& call);
  bool stages() const { return staging_.possible(); }

  // Lends `use` a QuantizedMatmul stream that stays open between calls, for each attempt.
  absl::Status WithMatmulStream(const CallOptions& call, bool bulk,
                                const std::function<absl::Status(Exchange&)>& use);

  absl::StatusOr<std::shared_ptr<Region>> Share(int64_t bytes, const CallOptions& call);
  // Names in the request the parts that lie in this connection's regions.
  absl::Status FindShared(Segment& segment, Payload& payload, const CallOptions& call);

 private:
  Connection(ClientOptions options, std::unique_ptr<Dialer> dialer);

  const std::string& socket_path() const { return dialer_->target().socket_path; }
  absl::StatusOr<std::string> Token();
  // One attempt to give the server a region.
  absl::Status Offer(const std::shared_ptr<Region>& region, const CallOptions& call);
  absl::StatusOr<Headers> HeadersFor(const CallOptions& call);
  // Null if there is none.
  std::unique_ptr<Exchange> TakeIdle();

  const ClientOptions options_;
  const std::unique_ptr<Dialer> dialer_;
  Watch watch_;
  // Apart, so that a small matmul never queues behind megabytes in a socket.
  Channels bulk_;
  Channels express_;
  Staging staging_;
  std::atomic<bool> connected_ = false;

  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  absl::Time token_read_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::vector<std::weak_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
  // The most recently used last.
  std::deque<std::unique_ptr<Exchange>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::client
