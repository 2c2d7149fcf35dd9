#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace quantd::convert {

// `path` itself, unless nothing is there and it reads as a model's id on the Hugging Face hub. Then
// it is that model's directory in the local cache. Nothing is ever downloaded.
absl::StatusOr<std::string> ResolveHubId(const std::string& path);

}  // namespace quantd::convert
