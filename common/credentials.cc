#include "common/credentials.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>

#include "common/files.h"
#include "common/status.h"

namespace quantd {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// The file's first object of that kind.
template <class T>
absl::StatusOr<Owned<T>> ReadPem(const std::string& path, const char* kind,
                                 T* (*read)(BIO*, T**, pem_password_cb*, void*), void (*drop)(T*)) {
  QUANTD_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  const Owned<BIO> input(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all);
  // OpenSSL's own callback would ask the terminal.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  Owned<T> object(read(input.get(), nullptr, no_password, nullptr), drop);
  ERR_clear_error();
  if (object == nullptr) return Invalid("'", path, "' holds no ", kind, " in PEM form");
  return object;
}

absl::StatusOr<Owned<X509>> ReadCertificate(const std::string& path) {
  return ReadPem(path, "certificate", PEM_read_bio_X509, X509_free);
}

}  // namespace

absl::Status CheckTlsFiles(const TlsFiles& files) {
  if (!files.ca.empty()) QUANTD_RETURN_IF_ERROR(ReadCertificate(files.ca).status());
  if (files.cert.empty() != files.key.empty()) {
    return Invalid("a TLS certificate and its key must be given together");
  }
  if (files.cert.empty()) return absl::OkStatus();
  QUANTD_ASSIGN_OR_RETURN(const auto cert, ReadCertificate(files.cert));
  QUANTD_ASSIGN_OR_RETURN(const auto key, ReadPem(files.key, "unencrypted private key",
                                                  PEM_read_bio_PrivateKey, EVP_PKEY_free));
  if (X509_check_private_key(cert.get(), key.get()) == 1) return absl::OkStatus();
  ERR_clear_error();
  return Invalid("'", files.key, "' is not the key of the certificate '", files.cert, "'");
}

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  std::vector<std::string> tokens;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    if (!std::all_of(line.begin(), line.end(), absl::ascii_isgraph)) {
      return Invalid("line ", number, " of '", path,
                     "' is not a token: one is printable ASCII, without spaces");
    }
    tokens.emplace_back(line);
  }
  if (tokens.empty()) return Invalid("'", path, "' holds no token");
  return tokens;
}

}  // namespace quantd
