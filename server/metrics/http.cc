#include "server/metrics/http.h"

#include <absl/strings/str_cat.h>
#include <civetweb.h>

#include <array>

namespace quantd::server {
namespace {

int Send(mg_connection* connection, int status, const std::string& body) {
  const std::string head = absl::StrCat(
      "HTTP/1.1 ", status, " ", mg_get_response_code_text(connection, status),
      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
      "\r\nConnection: close\r\n\r\n");
  const bool head_only = std::string(mg_get_request_info(connection)->request_method) == "HEAD";
  const std::string reply = head_only ? head : head + body;
  mg_write(connection, reply.data(), reply.size());
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpEndpoint>> HttpEndpoint::Listen(const std::string& address,
                                                                   Pages pages) {
  std::unique_ptr<HttpEndpoint> endpoint(new HttpEndpoint(std::move(pages)));
  // A peer that connects and says nothing holds a thread, which a probe may need, until the
  // timeout.
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "8",
                                        "request_timeout_ms", "2000",          nullptr};
  mg_callbacks callbacks{};
  callbacks.begin_request = Answer;
  mg_init_library(0);
  endpoint->context_ = mg_start(&callbacks, endpoint.get(), options.data());
  if (endpoint->context_ != nullptr) return endpoint;
  return absl::UnavailableError(
      absl::StrCat("cannot serve metrics on '", address,
                   "': the port is taken, or this is not a local HOST:PORT"));
}

HttpEndpoint::~HttpEndpoint() {
  if (context_ != nullptr) mg_stop(context_);
  mg_exit_library();
}

int HttpEndpoint::port() const {
  mg_server_port first{};
  mg_get_server_ports(context_, 1, &first);
  return first.port;
}

int HttpEndpoint::Answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const Pages& pages = static_cast<HttpEndpoint*>(request.user_data)->pages_;
  const std::string path = request.local_uri != nullptr ? request.local_uri : "";
  if (path == "/metrics") return Send(connection, 200, pages.metrics());
  if (path != "/livez" && path != "/readyz") {
    return Send(connection, 404, "the pages are /metrics, /livez and /readyz\n");
  }
  if (!pages.live()) return Send(connection, 503, "every device is out of service\n");
  if (path == "/readyz" && !pages.ready()) return Send(connection, 503, "starting or stopping\n");
  return Send(connection, 200, "ok\n");
}

}  // namespace quantd::server
