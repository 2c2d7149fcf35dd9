#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <vector>

#include "client/target.h"
#include "common/mutex.h"
#include "quantd/client.h"

namespace quantd::client {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
    const ClientOptions& options);

// Channels that each have connections of their own, since one carries only about 2 GB/s.
// Thread-safe.
class Channels {
 public:
  // A channel, which counts as busy for as long as this lives. It must die before the set.
  using Lease = std::shared_ptr<std::shared_ptr<grpc::Channel>>;

  Channels(const Target& target, const ClientOptions& options,
           std::shared_ptr<grpc::ChannelCredentials> credentials);

  // The first of the least busy, so that a light user opens only one.
  Lease Take();

 private:
  struct Slot {
    // To the servers that say that they are healthy, and to all of them.
    std::shared_ptr<grpc::Channel> healthy;
    std::shared_ptr<grpc::Channel> any;
    int busy = 0;
  };

  std::shared_ptr<grpc::Channel> Open(bool check_health) const;

  const std::string uri_;
  const std::string server_name_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  Mutex mutex_;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
};

// Also reads the server's word on whether another try could help.
absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace quantd::client
