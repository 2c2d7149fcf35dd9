#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace quantd::server {

// The lowest memory limit of this process's cgroup and those above it, in version 1 or 2.
// `root` stands for "/".
std::optional<int64_t> CgroupMemoryLimit(const std::string& root = "/");

// The machine's memory, or the cgroup's limit if that is lower.
int64_t HostMemoryBytes();

}  // namespace quantd::server
