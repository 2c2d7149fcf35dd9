#pragma once

#include <absl/time/time.h>
#include <grpcpp/security/tls_certificate_provider.h>

#include <algorithm>
#include <memory>

#include "common/credentials.h"

namespace quantd::wire {

// Gives each new connection what the files held when they were last read.
inline std::shared_ptr<grpc::experimental::CertificateProviderInterface> Watch(
    const TlsFiles& files, absl::Duration interval) {
  const auto seconds = std::clamp<int64_t>(absl::ToInt64Seconds(interval), 1, 1 << 30);
  return std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      files.key, files.cert, files.ca, static_cast<unsigned>(seconds));
}

}  // namespace quantd::wire
