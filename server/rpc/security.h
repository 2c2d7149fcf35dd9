// Who may call: certificates and bearer tokens, both read again as their files change.
#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/security/server_credentials.h>

#include <array>
#include <memory>
#include <vector>

#include "common/mutex.h"
#include "server/rpc/options.h"

namespace quantd::server {

// Plain text, TLS or mutual TLS. Names a file that cannot serve.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(
    const SecurityOptions& options);

// The tokens of a file, one on each line. Only their hashes are kept. Thread-safe.
class Tokens {
 public:
  static absl::StatusOr<std::unique_ptr<Tokens>> Load(const SecurityOptions& options);

  // UNAUTHENTICATED unless the token is in the file, or there is no file.
  absl::Status Check(absl::string_view token);

 private:
  using Digest = std::array<uint8_t, 32>;

  explicit Tokens(SecurityOptions options) : options_(std::move(options)) {}
  // A failure leaves the earlier tokens in force.
  absl::Status Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const SecurityOptions options_;
  Mutex mutex_;
  std::vector<Digest> digests_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point read_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
