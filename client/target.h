#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace quantd::client {

// A user's address, as gRPC wants it.
struct Target {
  std::string uri;
  // The first host of a list, whose URI has only numbers.
  std::string host = {};
  // Of a unix: address.
  std::string socket_path = {};
  // Whether to pass by any proxy, which could reach neither this host nor a list.
  bool direct = false;
};

absl::StatusOr<Target> TargetFor(absl::string_view address);

}  // namespace quantd::client
