#include "server/net/listen.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <set>
#include <system_error>

#include "common/status.h"

namespace quantd::server {
namespace {

using NameOfEnd = int (*)(int, sockaddr*, socklen_t*);

Peer EndOf(int socket, NameOfEnd name) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  Peer end;
  if (name(socket, address, &size) == 0 && address->sa_family != AF_UNIX &&
      getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) == 0 &&
      absl::SimpleAtoi(port.data(), &end.port)) {
    end.host = std::string(absl::StripPrefix(host.data(), "::ffff:"));
  }
  return end;
}

// Leaves the cause of a failure in errno.
bool Bind(const Descriptor& socket, const addrinfo& address, int port) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  if (!socket.valid()) return false;
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  // Connections inherit it.
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  if (address.ai_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Both families keep the port in the same place.
  reinterpret_cast<sockaddr_in*>(address.ai_addr)->sin_port = htons(port);
  return bind(socket.get(), address.ai_addr, address.ai_addrlen) == 0 &&
         listen(socket.get(), SOMAXCONN) == 0;
}

absl::StatusOr<Listening> ListenOn(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::NotFoundError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  Listening listening{{}, port};
  std::set<std::string> seen;
  int error = 0;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen).second) {
      continue;
    }
    Descriptor listener(socket(one->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (Bind(listener, *one, listening.port)) {
      listening.port = EndOf(listener.get(), getsockname).port;
      listening.sockets.push_back(std::move(listener));
    } else if (error = errno; error == EADDRINUSE) {
      return absl::UnavailableError("the port is taken");
    }
  }
  if (listening.sockets.empty()) return absl::NotFoundError(std::generic_category().message(error));
  return listening;
}

}  // namespace

absl::StatusOr<Listening> ListenTcp(const std::string& address) {
  const size_t colon = address.rfind(':');
  const absl::string_view written(address.data(), colon == std::string::npos ? 0 : colon);
  const std::string host(absl::StripSuffix(absl::StripPrefix(written, "["), "]"));
  uint32_t port = 0;
  if (!absl::SimpleAtoi(address.substr(colon + 1), &port) || port > 65535) {
    return Invalid("this is not a local HOST:PORT");
  }
  auto listening = ListenOn(host.empty() ? "::" : host, static_cast<int>(port));
  // The kernel may have no IPv6.
  if (absl::IsNotFound(listening.status()) && (host.empty() || host == "::")) {
    listening = ListenOn("0.0.0.0", static_cast<int>(port));
  }
  if (!absl::IsNotFound(listening.status())) return listening;
  return absl::UnavailableError(
      absl::StrCat("this is not a local HOST:PORT (", listening.status().message(), ")"));
}

Peer PeerOf(int socket) { return EndOf(socket, getpeername); }

}  // namespace quantd::server
