#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>

struct mg_connection;
struct mg_context;

namespace quantd::server {

// Serves /metrics, /livez and /readyz, without credentials.
class HttpEndpoint {
 public:
  // Called on the endpoint's threads.
  struct Pages {
    std::function<std::string()> metrics;
    std::function<bool()> live;
    std::function<bool()> ready;
  };

  // `address` is HOST:PORT.
  static absl::StatusOr<std::unique_ptr<HttpEndpoint>> Listen(const std::string& address,
                                                              Pages pages);
  ~HttpEndpoint();
  HttpEndpoint(const HttpEndpoint&) = delete;
  HttpEndpoint& operator=(const HttpEndpoint&) = delete;

  int port() const;

 private:
  explicit HttpEndpoint(Pages pages) : pages_(std::move(pages)) {}
  // Returns the HTTP status.
  static int Answer(mg_connection* connection);

  Pages pages_;
  mg_context* context_ = nullptr;
};

}  // namespace quantd::server
