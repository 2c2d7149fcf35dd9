#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace quantd::server {

// The arguments, with each --flagfile replaced by its files' lines. Abseil would keep a byte order
// mark or a carriage return as a part of the flag.
absl::StatusOr<std::vector<std::string>> ExpandFlagFiles(const std::vector<std::string>& arguments);

}  // namespace quantd::server
