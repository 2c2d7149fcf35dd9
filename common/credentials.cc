#include "common/credentials.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <memory>

#include "common/files.h"
#include "common/status.h"

namespace quantd {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// OpenSSL's own callback would ask the terminal.
int NoPassword(char* /*out*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Owned<BIO> Input(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// All of the file's, and at least one.
absl::StatusOr<std::vector<Owned<X509>>> ParseCertificates(const std::string& path,
                                                           const std::string& text) {
  const Owned<BIO> input = Input(text);
  std::vector<Owned<X509>> found;
  while (X509* next = PEM_read_bio_X509_AUX(input.get(), nullptr, NoPassword, nullptr)) {
    found.emplace_back(next, X509_free);
  }
  if (found.empty()) return Invalid("'", path, "' holds no certificate in PEM form");
  if (ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE) return found;
  return Invalid("certificate ", found.size() + 1, " of '", path, "' is cut short or damaged");
}

absl::Time TimeOf(const ASN1_TIME* time) {
  std::tm parts{};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FromTM(parts, absl::UTCTimeZone());
}

absl::Status ReadIdentity(const TlsFiles& files, TlsTexts& texts) {
  QUANTD_ASSIGN_OR_RETURN(texts.cert, ReadText(files.cert));
  QUANTD_ASSIGN_OR_RETURN(const auto chain, ParseCertificates(files.cert, texts.cert));
  QUANTD_ASSIGN_OR_RETURN(texts.key, ReadText(files.key));
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Input(texts.key).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  if (key == nullptr) {
    return Invalid("'", files.key, "' holds no unencrypted private key in PEM form");
  }
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return Invalid("'", files.key, "' is not the key of the certificate '", files.cert, "'");
  }
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  bool usable = SSL_CTX_use_certificate(context.get(), chain[0].get()) == 1;
  for (size_t i = 1; i < chain.size(); ++i) {
    usable = usable && SSL_CTX_add1_chain_cert(context.get(), chain[i].get()) == 1;
  }
  if (!usable) {
    return Invalid("OpenSSL refuses the certificate '", files.cert,
                   "': ", absl::NullSafeStringView(ERR_reason_error_string(ERR_peek_last_error())));
  }
  texts.valid_from = TimeOf(X509_get0_notBefore(chain[0].get()));
  texts.valid_until = TimeOf(X509_get0_notAfter(chain[0].get()));
  return absl::OkStatus();
}

}  // namespace

absl::Status TlsTexts::CheckDates(const std::string& path) const {
  const absl::Time now = absl::Now();
  if (valid_from <= now && now <= valid_until) return absl::OkStatus();
  return Invalid(
      "the certificate '", path, now < valid_from ? "' is not valid until " : "' expired at ",
      absl::FormatTime(now < valid_from ? valid_from : valid_until, absl::UTCTimeZone()));
}

absl::StatusOr<TlsTexts> ReadTls(const TlsFiles& files) {
  if (files.cert.empty() != files.key.empty()) {
    return Invalid("a TLS certificate and its key must be given together");
  }
  const absl::Cleanup forget = [] { ERR_clear_error(); };
  TlsTexts texts;
  if (!files.ca.empty()) {
    QUANTD_ASSIGN_OR_RETURN(texts.ca, ReadText(files.ca));
    QUANTD_RETURN_IF_ERROR(ParseCertificates(files.ca, texts.ca).status());
  }
  if (!files.cert.empty()) QUANTD_RETURN_IF_ERROR(ReadIdentity(files, texts));
  return texts;
}

absl::StatusOr<TokenFile> ReadTokens(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadText(path);
  if (absl::IsInvalidArgument(text.status())) return TokenFile{{}, text.status()};
  QUANTD_RETURN_IF_ERROR(text.status());
  TokenFile file;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(*text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
    if (line.empty() || line.front() == '#') continue;
    if (std::ranges::all_of(line, absl::ascii_isgraph)) {
      file.tokens.emplace_back(line);
    } else {
      file.fault.Update(Invalid("line ", number, " of '", path,
                                "' is not a token: one is printable ASCII, without spaces"));
    }
  }
  if (file.tokens.empty()) file.fault.Update(Invalid("'", path, "' holds no token"));
  return file;
}

}  // namespace quantd
