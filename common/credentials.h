// The files that hold certificates, keys and tokens. No error repeats their content.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace quantd {

// Paths of PEM files; empty for none.
struct TlsFiles {
  std::string cert;
  std::string key;
  // The authorities that may vouch for the peer.
  std::string ca;
};

// gRPC would take any files, and then fail each handshake without saying why.
absl::Status CheckTlsFiles(const TlsFiles& files);

// One token on each line, at least one in all. Blank lines and lines that start with # are skipped.
absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path);

}  // namespace quantd
