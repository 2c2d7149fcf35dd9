#include "server/rpc/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "common/status.h"

namespace quantd::server {
namespace {

// Hashes all have one length, so the time to compare them tells nothing of a token or its length.
std::array<uint8_t, SHA256_DIGEST_LENGTH> Hash(absl::string_view token) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

}  // namespace

bool Tokens::Pass::valid() {
  if (tokens_ == nullptr) return true;
  const int64_t edition = tokens_->edition_;
  if (edition != edition_ && tokens_->Has(digest_)) edition_ = edition;
  return edition == edition_;
}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Load(std::string path) {
  std::unique_ptr<Tokens> tokens(new Tokens(std::move(path)));
  if (tokens->path_.empty()) return tokens;
  QUANTD_ASSIGN_OR_RETURN(const TokenFile file, ReadTokens(tokens->path_));
  QUANTD_RETURN_IF_ERROR(file.fault);
  tokens->Set(file.tokens);
  return tokens;
}

absl::Status Tokens::Reload() {
  const absl::StatusOr<TokenFile> file = ReadTokens(path_);
  if (!file.ok()) return Annotate(file.status(), "the earlier tokens stay");
  Set(file->tokens);
  return Annotate(file->fault, absl::StrCat("tokens in force: ", file->tokens.size()));
}

void Tokens::Set(const std::vector<std::string>& tokens) {
  std::vector<Digest> digests;
  digests.reserve(tokens.size());
  for (const std::string& token : tokens) digests.push_back(Hash(token));
  const Lock lock(mutex_);
  if (digests == digests_) return;
  digests_ = std::move(digests);
  ++edition_;
}

bool Tokens::Has(const Digest& digest) const {
  const Lock lock(mutex_);
  bool known = false;
  for (const Digest& valid : digests_) {
    known |= CRYPTO_memcmp(valid.data(), digest.data(), digest.size()) == 0;
  }
  return known;
}

absl::StatusOr<Tokens::Pass> Tokens::Check(absl::string_view token) const {
  Pass pass;
  if (path_.empty()) return pass;
  if (token.empty()) return absl::UnauthenticatedError("this server needs a bearer token");
  pass.tokens_ = this;
  pass.digest_ = Hash(token);
  if (pass.valid()) return pass;
  return absl::UnauthenticatedError("the bearer token is not valid");
}

}  // namespace quantd::server
