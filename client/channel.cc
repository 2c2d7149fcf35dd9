#include "client/channel.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <grpcpp/create_channel.h>
#include <netdb.h>

#include <array>
#include <vector>

#include "common/status.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

bool IsGrpcTarget(absl::string_view address) {
  for (const char* prefix : {"dns:", "ipv4:", "ipv6:", "unix:", "unix-abstract:", "xds:"}) {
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

// gRPC takes a list only of numeric addresses, all of one family.
absl::StatusOr<std::string> TargetFor(absl::string_view address) {
  address = absl::StripAsciiWhitespace(address);
  if (IsGrpcTarget(address)) return std::string(address);
  std::vector<HostPort> servers;
  for (const absl::string_view one : absl::StrSplit(address, ',')) {
    QUANTD_ASSIGN_OR_RETURN(servers.emplace_back(), SplitAddress(absl::StripAsciiWhitespace(one)));
  }
  if (servers.size() == 1) return absl::StrCat("dns:///", address);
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
      return absl::StrCat(family == AF_INET ? "ipv4:" : "ipv6:", absl::StrJoin(numeric, ","));
    }
  }
  return absl::UnavailableError(absl::StrCat("cannot resolve the host '", unknown, "'"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const std::string& address) {
  QUANTD_ASSIGN_OR_RETURN(const std::string target, TargetFor(address));
  grpc::ChannelArguments arguments;
  arguments.SetLoadBalancingPolicyName("round_robin");
  // Each client gets connections of its own, since one carries only about 2 GB/s.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  for (const auto& [name, value] : wire::kTransportArguments) arguments.SetInt(name, value);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

CallContext::CallContext(const CallOptions& options) : on_stop_(options.stop, Cancel{&context_}) {
  if (options.deadline != absl::InfiniteFuture()) {
    context_.set_deadline(absl::ToChronoTime(options.deadline));
  }
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace quantd::client
