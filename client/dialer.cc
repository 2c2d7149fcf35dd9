#include "client/dialer.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/status.h"
#include "proto/transport.h"

namespace quantd::client {

absl::StatusOr<std::unique_ptr<Dialer>> Dialer::Create(Target target,
                                                       const std::optional<TlsOptions>& tls) {
  std::unique_ptr<Dialer> dialer(new Dialer(std::move(target)));
  if (!tls) return dialer;
  dialer->files_ = TlsFiles{tls->cert_file, tls->key_file, tls->ca_file};
  dialer->server_name_ = tls->server_name.empty() ? dialer->target_.host : tls->server_name;
  QUANTD_ASSIGN_OR_RETURN(TlsTexts texts, ReadTls(*dialer->files_));
  const Lock lock(dialer->mutex_);
  dialer->texts_ = std::move(texts);
  return dialer;
}

bool Dialer::Reload() {
  if (!files_) return false;
  absl::StatusOr<TlsTexts> texts = ReadTls(*files_);
  const Lock lock(mutex_);
  if (!texts.ok() || *texts == texts_) return false;
  if (texts_.CheckDates("").ok() && !texts->CheckDates("").ok()) return false;
  texts_ = *std::move(texts);
  return true;
}

std::shared_ptr<grpc::Channel> Dialer::Open(bool check_health) const {
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(absl::StrCat(
      R"({"loadBalancingConfig": [{"round_robin": {}}])",
      check_health ? R"(, "healthCheckConfig": {"serviceName": "quantd.v1.Quantizer"}})" : "}"));
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC can only retry what it has buffered. We can ask the source again.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, target_.direct ? 0 : 1);
  for (const auto& [name, value] : wire::kTransportArguments) arguments.SetInt(name, value);
  if (!server_name_.empty()) arguments.SetSslTargetNameOverride(server_name_);
  const Lock lock(mutex_);
  const auto credentials = files_ ? grpc::SslCredentials({texts_.ca, texts_.key, texts_.cert})
                                  : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(target_.uri, credentials, arguments);
}

}  // namespace quantd::client
