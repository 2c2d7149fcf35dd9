#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/local_socket.h"

namespace quantd::server {

struct Listening {
  std::vector<Descriptor> sockets;
  int port = 0;
};

// On each of the local addresses that HOST:PORT names. No host, or [::], is every address of both
// families. Port 0 takes a free one.
absl::StatusOr<Listening> ListenTcp(const std::string& address);

struct Peer {
  // In numbers, and as IPv4 if it is that mapped into IPv6.
  std::string host;
  int port = 0;
};

// Of a connected TCP socket; empty for any other.
Peer PeerOf(int socket);

}  // namespace quantd::server
