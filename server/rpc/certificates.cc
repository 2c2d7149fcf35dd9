#include "server/rpc/certificates.h"

#include <fcntl.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/files.h"
#include "common/status.h"

namespace quantd::server {
namespace {

std::string PathOf(const Descriptor& copy) { return absl::StrCat("/proc/self/fd/", copy.get()); }

// The descriptor keeps its number, and so its path.
absl::Status Replace(Descriptor& copy, const std::string& text) {
  Descriptor next(memfd_create("quantd-tls", MFD_CLOEXEC));
  if (!next.valid() || write(next.get(), text.data(), text.size()) != std::ssize(text) ||
      (copy.valid() && dup3(next.get(), copy.get(), O_CLOEXEC) < 0)) {
    return absl::ErrnoToStatus(errno, "cannot keep a copy of the TLS files");
  }
  if (!copy.valid()) copy = std::move(next);
  return absl::OkStatus();
}

// A template, since releases of gRPC differ in these calls.
template <class Options, class Provider>
absl::StatusOr<Options> OptionsFor(const Provider& provider, bool mutual) {
  if constexpr (requires { Options::Create(provider); }) {
    absl::StatusOr<Options> options = Options::Create(provider);
    if (options.ok() && mutual) options->set_root_certificate_provider(provider);
    return options;
  } else {
    absl::StatusOr<Options> options = Options(provider);
    options->watch_identity_key_cert_pairs();
    if (mutual) options->watch_root_certs();
    return options;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Certificates>> Certificates::Load(const TlsFiles& files) {
  if (files.cert.empty() && files.key.empty() && files.ca.empty()) return nullptr;
  if (files.cert.empty() || files.key.empty()) {
    return Invalid("TLS needs both --tls_cert and --tls_key");
  }
  std::unique_ptr<Certificates> certificates(new Certificates(files));
  QUANTD_ASSIGN_OR_RETURN(TlsTexts texts, ReadTls(files));
  QUANTD_RETURN_IF_ERROR(certificates->Use(std::move(texts)));
  QUANTD_RETURN_IF_ERROR(
      Annotate(ReadText(PathOf(certificates->identity_)).status(), "TLS needs /proc"));
  return certificates;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Certificates::Credentials() const {
  namespace tls = grpc::experimental;
  const bool mutual = !files_.ca.empty();
  const std::shared_ptr<tls::CertificateProviderInterface> provider =
      std::make_shared<tls::FileWatcherCertificateProvider>(PathOf(identity_), PathOf(identity_),
                                                            mutual ? PathOf(authorities_) : "", 1);
  auto options = OptionsFor<tls::TlsServerCredentialsOptions>(provider, mutual);
  QUANTD_RETURN_IF_ERROR(options.status());
  if (mutual) {
    options->set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(*options);
}

absl::Status Certificates::Reload() {
  const absl::StatusOr<TlsTexts> texts = ReadTls(files_);
  absl::Status status = texts.ok() ? texts->CheckDates(files_.cert) : texts.status();
  // New authorities count even if the certificate in force has run out.
  if (texts.ok() && (status.ok() || !CheckDates().ok())) {
    QUANTD_RETURN_IF_ERROR(Use(*texts));
    return status;
  }
  return Annotate(status, "the earlier certificates stay");
}

absl::Status Certificates::Use(TlsTexts texts) {
  const Lock lock(mutex_);
  if (texts == texts_) return absl::OkStatus();
  QUANTD_RETURN_IF_ERROR(Replace(authorities_, texts.ca));
  // The files may be one and the same, whose certificates must not come twice.
  QUANTD_RETURN_IF_ERROR(Replace(
      identity_, texts.key == texts.cert ? texts.cert : absl::StrCat(texts.cert, "\n", texts.key)));
  texts_ = std::move(texts);
  return absl::OkStatus();
}

absl::Time Certificates::expiry() const {
  const Lock lock(mutex_);
  return texts_.valid_until;
}

absl::Status Certificates::CheckDates() const {
  const Lock lock(mutex_);
  return texts_.CheckDates(files_.cert);
}

}  // namespace quantd::server
