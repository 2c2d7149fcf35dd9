#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>

#include "server/net/door.h"

struct MHD_Daemon;

namespace quantd::server {

// Serves /metrics, /livez and /readyz, without credentials. A connection that is silent or slow
// costs only its descriptor, and gives way to a new one.
class HttpEndpoint {
 public:
  // Called on the endpoint's thread. A probe's failure says why.
  struct Pages {
    std::function<std::string()> metrics;
    std::function<absl::Status()> live;
    std::function<absl::Status()> ready;
  };

  // `addresses` is HOST:PORT, or several with commas between them.
  static absl::StatusOr<std::unique_ptr<HttpEndpoint>> Listen(const std::string& addresses,
                                                              int64_t max_connections, Pages pages);
  ~HttpEndpoint();
  HttpEndpoint(const HttpEndpoint&) = delete;
  HttpEndpoint& operator=(const HttpEndpoint&) = delete;

  // The first address's.
  int port() const { return port_; }

 private:
  HttpEndpoint(int64_t max_connections, Pages pages)
      : pages_(std::move(pages)), door_(max_connections, {}) {}

  Pages pages_;
  Door door_;
  MHD_Daemon* daemon_ = nullptr;
  int port_ = 0;
};

}  // namespace quantd::server
