// Where gRPC's connections come from.
#pragma once

#include <absl/status/status.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <string>

#include "server/net/door.h"

namespace quantd::server {

// The TCP address and the Unix socket, behind one door.
class Entrance {
 public:
  explicit Entrance(int64_t max_connections) : door_(max_connections, std::chrono::seconds(1)) {}
  ~Entrance() { Close(); }
  Entrance(const Entrance&) = delete;
  Entrance& operator=(const Entrance&) = delete;

  absl::Status ListenTcp(const std::string& address,
                         const std::shared_ptr<grpc::ServerCredentials>& credentials,
                         grpc::ServerBuilder& builder);
  absl::Status ListenLocally(const std::string& path, grpc::ServerBuilder& builder);
  // Call it before the server shuts down.
  void Close();

  // Start it once the builder's server has started.
  Door& door() { return door_; }
  int64_t max_connections() const { return door_.limit(); }
  int port() const { return port_; }

 private:
  Door door_;
  std::string socket_path_;
  int port_ = 0;
};

}  // namespace quantd::server
