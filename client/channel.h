#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <vector>

#include "client/dialer.h"
#include "common/mutex.h"

namespace quantd::client {

// Several channels, since one connection carries only about 2 GB/s. Thread-safe.
class Channels {
 public:
  struct Lent {
    std::shared_ptr<grpc::Channel> channel;
    int64_t generation;
  };
  // The channel counts as busy for as long as this lives. It must die before the set.
  using Lease = std::shared_ptr<const Lent>;

  Channels(const Dialer& dialer, int count) : dialer_(dialer), slots_(count) {}

  // The first of the least busy, so that a light user opens only one.
  Lease Take();
  void Close();

 private:
  struct Slot {
    // To the servers that say that they are healthy, and to all of them.
    std::shared_ptr<grpc::Channel> healthy = nullptr;
    std::shared_ptr<grpc::Channel> any = nullptr;
    int64_t generation = -1;
    absl::Time opened = {};
    int busy = 0;
  };

  const Dialer& dialer_;
  Mutex mutex_;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
};

// Also reads the server's word on whether another try could help.
absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace quantd::client
