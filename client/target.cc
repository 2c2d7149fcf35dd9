#include "client/target.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <optional>
#include <vector>

#include "common/status.h"

namespace quantd::client {
namespace {

bool IsGrpcTarget(absl::string_view address) {
  for (const char* prefix : {"dns:", "ipv4:", "ipv6:", "unix-abstract:", "xds:"}) {
    if (absl::StartsWith(address, prefix)) return true;
  }
  return false;
}

struct HostPort {
  std::string host;
  uint32_t port = 0;
};

absl::StatusOr<HostPort> SplitAddress(absl::string_view address) {
  const size_t colon = address.rfind(':');
  HostPort result;
  if (colon == absl::string_view::npos || colon == 0 || absl::StrContains(address, '/') ||
      !absl::SimpleAtoi(address.substr(colon + 1), &result.port) || result.port == 0 ||
      result.port > 65535) {
    return Invalid("the server address '", address, "' is not HOST:PORT");
  }
  result.host =
      std::string(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  return result;
}

// The numeric form of a host in one address family, if it has one.
std::optional<std::string> Resolve(const HostPort& address, int family) {
  addrinfo hints{};
  hints.ai_family = family;
  hints.ai_flags = AI_V4MAPPED;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), nullptr, &hints, &found) != 0) return std::nullopt;
  std::array<char, NI_MAXHOST> host{};
  const int error = getnameinfo(found->ai_addr, found->ai_addrlen, host.data(), host.size(),
                                nullptr, 0, NI_NUMERICHOST);
  freeaddrinfo(found);
  if (error != 0) return std::nullopt;
  return family == AF_INET ? absl::StrCat(host.data(), ":", address.port)
                           : absl::StrCat("[", host.data(), "]:", address.port);
}

bool IsThisHost(const std::string& host) {
  in6_addr numbers{};
  if (inet_pton(AF_INET6, host.c_str(), &numbers) != 1 &&
      inet_pton(AF_INET6, ("::ffff:" + host).c_str(), &numbers) != 1) {
    return absl::EndsWithIgnoreCase(absl::StrCat(".", absl::StripSuffix(host, ".")), ".localhost");
  }
  if (IN6_IS_ADDR_V4MAPPED(&numbers)) return numbers.s6_addr[12] == 127 || numbers.s6_addr[12] == 0;
  return IN6_IS_ADDR_LOOPBACK(&numbers) || IN6_IS_ADDR_UNSPECIFIED(&numbers);
}

bool IsDirect(absl::string_view uri) {
  if (absl::StartsWith(uri, "unix") || absl::StrContains(uri, ',')) return true;
  const size_t slash = uri.rfind('/');
  const auto address =
      SplitAddress(uri.substr((slash != absl::string_view::npos ? slash : uri.find(':')) + 1));
  return address.ok() && IsThisHost(address->host);
}

// gRPC takes a list only of numeric addresses, all of one family.
absl::StatusOr<Target> Translate(absl::string_view address) {
  if (absl::string_view path = address; absl::ConsumePrefix(&path, "unix:")) {
    return Target{std::string(address), "", std::string(absl::StripPrefix(path, "//"))};
  }
  if (IsGrpcTarget(address)) return Target{std::string(address)};
  std::vector<HostPort> servers;
  for (const absl::string_view one : absl::StrSplit(address, ',')) {
    QUANTD_ASSIGN_OR_RETURN(servers.emplace_back(), SplitAddress(absl::StripAsciiWhitespace(one)));
  }
  if (servers.size() == 1) return Target{absl::StrCat("dns:///", address)};
  std::string unknown;
  for (const int family : {AF_INET, AF_INET6}) {
    std::vector<std::string> numeric;
    for (const HostPort& server : servers) {
      if (const auto resolved = Resolve(server, family)) {
        numeric.push_back(*resolved);
      } else {
        unknown = server.host;
      }
    }
    if (numeric.size() == servers.size()) {
      return Target{
          absl::StrCat(family == AF_INET ? "ipv4:" : "ipv6:", absl::StrJoin(numeric, ",")),
          servers[0].host};
    }
  }
  return absl::UnavailableError(absl::StrCat("cannot resolve the host '", unknown, "'"));
}

}  // namespace

absl::StatusOr<Target> TargetFor(absl::string_view address) {
  QUANTD_ASSIGN_OR_RETURN(Target target, Translate(absl::StripAsciiWhitespace(address)));
  target.direct = IsDirect(target.uri);
  return target;
}

}  // namespace quantd::client
