#pragma once

#include <absl/time/time.h>

#include <string>

#include "server/engine/engine.h"

namespace quantd::server {

// Paths of files; empty for none.
struct SecurityOptions {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  // How often those are read again.
  absl::Duration reload_interval = absl::Seconds(10);
};

// docs/operations.md describes each of these, under its flag.
struct ServerOptions {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string unix_socket;
  int64_t max_calls = 2048;
  int64_t max_connections = 16384;
  int64_t buffer_bytes = int64_t{2} << 30;
  absl::Duration idle_timeout = absl::Minutes(5);
  absl::Duration stall_timeout = absl::Seconds(30);
  absl::Duration device_timeout = absl::Minutes(2);
  absl::Duration max_connection_age = absl::InfiniteDuration();
  absl::Duration shutdown_delay = absl::ZeroDuration();
  absl::Duration drain_timeout = absl::Seconds(20);
  SecurityOptions security;
  EngineOptions engine;
};

}  // namespace quantd::server
