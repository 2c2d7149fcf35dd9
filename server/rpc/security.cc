#include "server/rpc/security.h"

#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "common/credentials.h"
#include "common/status.h"
#include "proto/tls.h"
#include "server/rpc/log.h"

namespace quantd::server {
namespace {

std::array<uint8_t, SHA256_DIGEST_LENGTH> Hash(absl::string_view token) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(
    const SecurityOptions& options) {
  const TlsFiles files{options.tls_cert, options.tls_key, options.tls_client_ca};
  if (files.cert.empty() && files.key.empty() && files.ca.empty()) {
    return grpc::InsecureServerCredentials();
  }
  if (files.cert.empty() || files.key.empty()) {
    return Invalid("TLS needs both --tls_cert and --tls_key");
  }
  QUANTD_RETURN_IF_ERROR(CheckTlsFiles(files));
  grpc::experimental::TlsServerCredentialsOptions tls(wire::Watch(files, options.reload_interval));
  tls.watch_identity_key_cert_pairs();
  if (!files.ca.empty()) {
    tls.watch_root_certs();
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Load(const SecurityOptions& options) {
  std::unique_ptr<Tokens> tokens(new Tokens(options));
  const Lock lock(tokens->mutex_);
  if (!options.token_file.empty()) QUANTD_RETURN_IF_ERROR(tokens->Read());
  return tokens;
}

absl::Status Tokens::Read() {
  read_at_ = Clock::now();
  QUANTD_ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokens(options_.token_file));
  digests_.clear();
  for (const std::string& token : tokens) digests_.push_back(Hash(token));
  return absl::OkStatus();
}

absl::Status Tokens::Check(absl::string_view token) {
  if (options_.token_file.empty()) return absl::OkStatus();
  if (token.empty()) return absl::UnauthenticatedError("this server needs a bearer token");
  // Hashes all have one length, so the comparison's time tells nothing of a token or of its length.
  const Digest digest = Hash(token);
  const Lock lock(mutex_);
  if (absl::FromChrono(Clock::now() - read_at_) >= options_.reload_interval) {
    const absl::Status read = Read();
    if (!read.ok()) Log(Level::kWarning, Annotate(read, "the earlier tokens stay").message());
  }
  bool known = false;
  for (const Digest& valid : digests_) {
    known |= CRYPTO_memcmp(valid.data(), digest.data(), digest.size()) == 0;
  }
  return known ? absl::OkStatus() : absl::UnauthenticatedError("the bearer token is not valid");
}

}  // namespace quantd::server
