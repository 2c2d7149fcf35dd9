#include "server/backend/host_memory.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

namespace quantd::server {

std::optional<int64_t> CgroupMemoryLimit(const std::string& root) {
  namespace fs = std::filesystem;
  std::optional<int64_t> lowest;
  std::ifstream memberships(fs::path(root) / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // ID:CONTROLLERS:PATH, where version 2 names no controller.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    const fs::path mount = fs::path(root) / "sys/fs/cgroup" / fields[1];
    const char* file = fields[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      int64_t limit = 0;
      if (std::ifstream(mount / group / file) >> limit) {
        lowest = std::min(limit, lowest.value_or(limit));
      }
      if (group.empty()) break;
    }
  }
  return lowest;
}

int64_t HostMemoryBytes() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(physical, CgroupMemoryLimit().value_or(physical));
}

}  // namespace quantd::server
