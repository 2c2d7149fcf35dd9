// The files that hold certificates, keys and tokens. No error repeats their content.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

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

// What those files held at one moment.
struct TlsTexts {
  std::string cert;
  std::string key;
  std::string ca;
  // Of the certificate.
  absl::Time valid_from = absl::InfinitePast();
  absl::Time valid_until = absl::InfiniteFuture();

  bool operator==(const TlsTexts&) const = default;
  // Names `path` as the certificate that is not valid now, if it is not.
  absl::Status CheckDates(const std::string& path) const;
};

// Checks all that it gives: gRPC takes any text, and then aborts or fails each handshake.
absl::StatusOr<TlsTexts> ReadTls(const TlsFiles& files);

struct TokenFile {
  std::vector<std::string> tokens;
  // Names a line that was left out, or says that there is no token.
  absl::Status fault;
};

// One token on each line. A # at the start of a line or after a space starts a comment. Fails only
// if the file cannot be read at all.
absl::StatusOr<TokenFile> ReadTokens(const std::string& path);

}  // namespace quantd
