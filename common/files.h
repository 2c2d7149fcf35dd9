#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace quantd {

// The failure that errno describes, as "cannot VERB 'PATH': reason".
absl::Status FileError(absl::string_view verb, absl::string_view path);

// A small text file, such as a certificate or a config, without any byte order mark.
absl::StatusOr<std::string> ReadText(const std::string& path);

}  // namespace quantd
