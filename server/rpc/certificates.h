#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "common/credentials.h"
#include "common/local_socket.h"
#include "common/mutex.h"

namespace quantd::server {

// The server's certificate, key and clients' authorities. gRPC never sees their files, which may be
// half written at any moment. It watches copies in memory, which change only to what has been
// checked, and all at once. Thread-safe.
class Certificates {
 public:
  // Null if there are no files. Names a file that cannot serve.
  static absl::StatusOr<std::unique_ptr<Certificates>> Load(const TlsFiles& files);

  // They must not outlive this.
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials() const;

  // A failure leaves the earlier ones in force. New connections see a change within a second.
  absl::Status Reload();

  // Of the certificate in force.
  absl::Time expiry() const;
  absl::Status CheckDates() const;

 private:
  explicit Certificates(TlsFiles files) : files_(std::move(files)) {}
  absl::Status Use(TlsTexts texts);

  const TlsFiles files_;
  // The certificate and its key are in one, so that they cannot be seen to differ.
  Descriptor identity_;
  Descriptor authorities_;
  mutable Mutex mutex_;
  TlsTexts texts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
