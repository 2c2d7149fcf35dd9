#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/channel.h>

#include <atomic>
#include <memory>

#include "client/target.h"
#include "common/credentials.h"
#include "common/mutex.h"
#include "quantd/client.h"

namespace quantd::client {

// Opens channels to a target, each with connections of its own. They come in *generations*, and
// only the latest takes new calls. Thread-safe.
class Dialer {
 public:
  static absl::StatusOr<std::unique_ptr<Dialer>> Create(Target target,
                                                        const std::optional<TlsOptions>& tls);

  const Target& target() const { return target_; }
  std::shared_ptr<grpc::Channel> Open(bool check_health) const;

  int64_t generation() const { return generation_; }
  // Returns the one that has ended.
  int64_t Renew() { return generation_++; }
  // Returns whether the TLS files have changed to others that are sound. Later channels use those.
  bool Reload();

 private:
  explicit Dialer(Target target) : target_(std::move(target)) {}

  const Target target_;
  std::optional<TlsFiles> files_;
  std::string server_name_;
  std::atomic<int64_t> generation_ = 0;

  mutable Mutex mutex_;
  TlsTexts texts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::client
