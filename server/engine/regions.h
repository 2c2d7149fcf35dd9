// Memory that clients on this host share with the server.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "common/request.h"
#include "server/backend/budget.h"
#include "server/backend/driver.h"

namespace quantd::server {

// An operation's parts in shared memory, by name. Each pointer keeps its region mapped.
struct SharedParts {
  std::map<std::string, std::shared_ptr<uint8_t>> parts;

  // Null for a part that travels in chunks.
  uint8_t* Find(const std::string& name) const {
    const auto found = parts.find(name);
    return found == parts.end() ? nullptr : found->second.get();
  }
};

// Thread-safe. Its regions must die before it and before `driver`.
class Regions {
 public:
  Regions(Driver& driver, int64_t limit) : driver_(driver), budget_(limit) {}

  const Budget& budget() const { return budget_; }

  // Maps and pins a memfd that is sealed against shrinking, and returns an unguessable handle.
  absl::StatusOr<std::string> Register(int descriptor);
  // The memory stays until the last work that uses it has ended.
  void Release(const std::string& handle);

  // NOT_FOUND for an unknown region.
  absl::StatusOr<SharedParts> Resolve(const std::vector<SharedPart>& shared,
                                      const Signature& signature) const;

 private:
  struct Region;

  Driver& driver_;
  Budget budget_;
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
