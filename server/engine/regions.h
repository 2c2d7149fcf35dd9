// Memory that clients on this host share with the server: their own, or that of a GPU.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/local_socket.h"
#include "common/mutex.h"
#include "common/request.h"
#include "server/backend/budget.h"
#include "server/backend/device.h"

namespace quantd::server {

// An operation's parts in shared memory, by name.
struct SharedParts {
  struct Place {
    // It keeps its region mapped.
    std::shared_ptr<uint8_t> start = nullptr;
    // Set for device memory: the connection of the client that owns it.
    const Descriptor* owner = nullptr;
    // Whether it lies on the device as kernels need it to. See format::kAlignment.
    bool usable_in_place = false;
  };

  std::map<std::string, Place> parts;
  // The device that has some of them, if one does.
  std::optional<size_t> device;

  // Its start is null for a part that travels in chunks.
  Place Find(const std::string& name) const {
    const auto found = parts.find(name);
    return found == parts.end() ? Place() : found->second;
  }
  // Fails once a client has hung up, and so may be using its device memory for something else.
  absl::Status CheckOwners() const;
};

// Thread-safe. Its regions must die before it and before the devices.
class Regions {
 public:
  using Devices = std::vector<std::unique_ptr<Device>>;

  Regions(const Devices& devices, int64_t host_bytes, int64_t allocations)
      : devices_(devices), budget_(host_bytes), allocations_(allocations) {}

  // In bytes of host memory, and in allocations on the devices.
  const Budget& budget() const { return budget_; }
  const Budget& allocations() const { return allocations_; }

  // These return an unguessable handle.

  // Maps and pins a memfd that is sealed against shrinking.
  absl::StatusOr<std::string> Register(int descriptor);
  // Maps a client's allocation. `owner` stays open for as long as that is mapped.
  absl::StatusOr<std::string> Import(const std::string& gpu_uuid, const std::string& ipc_handle,
                                     std::shared_ptr<const Descriptor> owner);
  // The memory stays until the last work that uses it has ended.
  void Release(const std::string& handle);

  // NOT_FOUND for an unknown region.
  absl::StatusOr<SharedParts> Resolve(const std::vector<SharedPart>& shared,
                                      const Signature& signature) const;

 private:
  struct Region;

  absl::StatusOr<std::string> Add(std::shared_ptr<Region> region);

  const Devices& devices_;
  Budget budget_;
  Budget allocations_;
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
