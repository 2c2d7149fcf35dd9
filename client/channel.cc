#include "client/channel.h"

#include <grpcpp/create_channel.h>

#include <algorithm>

#include "common/status.h"
#include "proto/tls.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

constexpr absl::Duration kReloadInterval = absl::Seconds(1);

std::string ServerName(const Target& target, const ClientOptions& options) {
  if (!options.tls) return "";
  return options.tls->server_name.empty() ? target.host : options.tls->server_name;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
    const ClientOptions& options) {
  if (!options.tls) return grpc::InsecureChannelCredentials();
  const TlsFiles files{options.tls->cert_file, options.tls->key_file, options.tls->ca_file};
  QUANTD_RETURN_IF_ERROR(CheckTlsFiles(files));
  if (files.cert.empty() && files.ca.empty()) return grpc::SslCredentials({});
  grpc::experimental::TlsChannelCredentialsOptions tls;
  tls.set_certificate_provider(wire::Watch(files, kReloadInterval));
  if (!files.ca.empty()) tls.watch_root_certs();
  if (!files.cert.empty()) tls.watch_identity_key_cert_pairs();
  return grpc::experimental::TlsCredentials(tls);
}

Channels::Channels(const Target& target, const ClientOptions& options,
                   std::shared_ptr<grpc::ChannelCredentials> credentials)
    : uri_(target.uri),
      server_name_(ServerName(target, options)),
      credentials_(std::move(credentials)),
      slots_(options.connections) {}

Channels::Lease Channels::Take() {
  const Lock lock(mutex_);
  Slot& slot = *std::ranges::min_element(slots_, {}, &Slot::busy);
  if (slot.healthy == nullptr) slot.healthy = Open(true);
  // A server that is about to stop still serves, and is better than none: it may be a sidecar, or
  // the one pod behind a connection to a Service.
  const bool none = slot.healthy->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
  if (none && slot.any == nullptr) slot.any = Open(false);
  ++slot.busy;
  return {none ? &slot.any : &slot.healthy, [this, &slot](const void* /*channel*/) {
            const Lock returning(mutex_);
            --slot.busy;
          }};
}

std::shared_ptr<grpc::Channel> Channels::Open(bool check_health) const {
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
  for (const auto& [name, value] : wire::kTransportArguments) arguments.SetInt(name, value);
  if (!server_name_.empty()) arguments.SetSslTargetNameOverride(server_name_);
  return grpc::CreateCustomChannel(uri_, credentials_, arguments);
}

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context) {
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  if (result.ok()) return result;
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto pushback = trailers.find(wire::kPushbackHeader);
  return pushback != trailers.end() && pushback->second == "-1" ? Permanent(result) : result;
}

}  // namespace quantd::client
