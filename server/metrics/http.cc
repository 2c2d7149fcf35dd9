#include "server/metrics/http.h"

#include <absl/strings/str_split.h>
#include <microhttpd.h>
#include <netinet/in.h>

#include "common/status.h"

namespace quantd::server {
namespace {

constexpr unsigned kIdleSeconds = 30;

std::pair<unsigned, std::string> PageAt(const HttpEndpoint::Pages& pages, absl::string_view path) {
  if (path == "/metrics") return {MHD_HTTP_OK, pages.metrics()};
  if (path != "/livez" && path != "/readyz") {
    return {MHD_HTTP_NOT_FOUND, "the pages are /metrics, /livez and /readyz\n"};
  }
  absl::Status status = pages.live();
  if (status.ok() && path == "/readyz") status = pages.ready();
  if (status.ok()) return {MHD_HTTP_OK, "ok\n"};
  return {MHD_HTTP_SERVICE_UNAVAILABLE, absl::StrCat(status.message(), "\n")};
}

MHD_Result Answer(void* pages, MHD_Connection* connection, const char* path, const char* /*method*/,
                  const char* /*version*/, const char* /*upload*/, size_t* /*upload_size*/,
                  void** /*state*/) {
  auto [code, body] = PageAt(*static_cast<const HttpEndpoint::Pages*>(pages), path);
  MHD_Response* response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
  MHD_add_response_header(response, "Connection", "close");
  const MHD_Result result = MHD_queue_response(connection, code, response);
  MHD_destroy_response(response);
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpEndpoint>> HttpEndpoint::Listen(const std::string& addresses,
                                                                   int64_t max_connections,
                                                                   Pages pages) {
  std::unique_ptr<HttpEndpoint> endpoint(new HttpEndpoint(max_connections, std::move(pages)));
  MHD_Daemon* daemon = endpoint->daemon_ = MHD_start_daemon(
      MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, 0, nullptr, nullptr,
      Answer, &endpoint->pages_, MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
  if (daemon == nullptr) return absl::UnavailableError("cannot start the server for metrics");
  const auto serve = [daemon](Descriptor connection, int /*listener*/) {
    // Nothing here asks who the peer is.
    const sockaddr_in nobody{AF_INET, 0, {}, {}};
    MHD_add_connection(daemon, connection.Release(), reinterpret_cast<const sockaddr*>(&nobody),
                       sizeof(nobody));
  };
  for (const absl::string_view address : absl::StrSplit(addresses, ',')) {
    absl::StatusOr<Listening> listening = ListenTcp(std::string(address));
    QUANTD_RETURN_IF_ERROR(
        Annotate(listening.status(), absl::StrCat("cannot serve metrics on '", address, "'")));
    if (endpoint->port_ == 0) endpoint->port_ = listening->port;
    for (Descriptor& socket : listening->sockets) endpoint->door_.Add(std::move(socket), serve);
  }
  QUANTD_RETURN_IF_ERROR(endpoint->door_.Start());
  return endpoint;
}

HttpEndpoint::~HttpEndpoint() {
  door_.Close();
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace quantd::server
