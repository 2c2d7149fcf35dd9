#pragma once

#include <absl/status/status.h>
#include <grpcpp/server_context.h>

#include <condition_variable>
#include <string>

#include "common/mutex.h"
#include "server/metrics/metrics.h"
#include "server/rpc/security.h"

namespace quantd::server {

// Admits, counts and logs every call to the service. Thread-safe.
class Admission {
 public:
  struct Ticket {
    std::string rpc;
    // Unless this is OK, the call must end with it at once.
    absl::Status verdict;
    std::string request_id;
    std::string traceparent;
    std::string peer;
    Clock::time_point start = Clock::now();
  };

  Admission(Tokens& tokens, Metrics& metrics, int64_t max_calls)
      : tokens_(tokens), metrics_(metrics), max_calls_(max_calls) {}

  Ticket Enter(const std::string& rpc, grpc::ServerContext& context);
  // `status` is what the server answered, and `seen` what the client got.
  void Leave(const Ticket& ticket, const absl::Status& status, absl::StatusCode seen,
             int64_t operations);

  void WaitUntilEmpty();

 private:
  Tokens& tokens_;
  Metrics& metrics_;
  const int64_t max_calls_;

  Mutex mutex_;
  std::condition_variable empty_;
  int64_t admitted_ ABSL_GUARDED_BY(mutex_) = 0;
  // With those that are being refused.
  int64_t present_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::server
