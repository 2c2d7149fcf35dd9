#pragma once

#include <absl/status/status.h>
#include <grpcpp/server_context.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <set>
#include <string>

#include "common/mutex.h"
#include "server/metrics/metrics.h"
#include "server/net/door.h"
#include "server/rpc/tokens.h"

namespace quantd::server {

// A call's place among --max_calls.
struct Seat {
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  // Null for a unary call.
  std::shared_ptr<Waker> waker;
  // From when a newcomer may have it. The call says so while it only waits for its client.
  std::atomic<Clock::time_point> spare_from = kNever;
  // The call must then end.
  std::atomic<bool> displaced = false;
};

// Admits, counts and logs every call to the service. Thread-safe.
class Admission {
 public:
  struct Ticket {
    std::string rpc;
    std::string request_id;
    std::string traceparent;
    std::string peer;
    // Null if the connection is not known.
    std::shared_ptr<const Link> link = nullptr;
    // Unless this is OK, the call must end with it at once.
    absl::Status verdict = {};
    Tokens::Pass pass = {};
    std::shared_ptr<Seat> seat = std::make_shared<Seat>();
    Clock::time_point start = Clock::now();
  };

  Admission(const Tokens& tokens, Door& door, Metrics& metrics, int64_t max_calls)
      : tokens_(tokens), door_(door), metrics_(metrics), max_calls_(max_calls) {}

  Ticket Enter(const std::string& rpc, grpc::ServerContext& context,
               std::shared_ptr<Waker> waker = nullptr);
  // `status` is what the server answered, and `seen` what the client got.
  void Leave(const Ticket& ticket, const absl::Status& status, absl::StatusCode seen,
             int64_t operations);

  void WakeAll();
  void WaitUntilEmpty(Clock::time_point until = Clock::time_point::max());
  int64_t displaced() const { return displaced_; }

 private:
  // Frees the seat that has been spare for longest, if any is.
  bool Displace() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Tokens& tokens_;
  Door& door_;
  Metrics& metrics_;
  const int64_t max_calls_;
  std::atomic<int64_t> displaced_ = 0;

  Mutex mutex_;
  std::condition_variable empty_;
  std::set<std::shared_ptr<Seat>> seats_ ABSL_GUARDED_BY(mutex_);
  // With those that are being refused or displaced.
  int64_t present_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::server
