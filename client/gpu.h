// The little that the client needs of a GPU. It goes through the driver that the program has
// loaded already, so the library links nothing of CUDA's.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "quantd/client.h"

namespace quantd::client::gpu {

struct Allocation {
  uintptr_t base = 0;
  size_t bytes = 0;
  // No other allocation of this process ever has it, even at the same address.
  uint64_t id = 0;
  int device = 0;
  // Null for memory that belongs to no one context.
  void* context = nullptr;
};

// Empty unless the address is in a GPU's memory.
std::optional<Allocation> Find(const void* address);

// Waits for the work that has been queued on the call's stream so far.
absl::Status AwaitStream(const Allocation& allocation, const CallOptions& call);

// To or from `allocation`, on the call's stream. It has ended when this returns.
absl::Status Copy(void* to, const void* from, size_t bytes, const Allocation& allocation,
                  const CallOptions& call);

// What another process needs to map an allocation.
struct Exported {
  std::string gpu_uuid;
  std::string ipc_handle;
};
absl::StatusOr<Exported> Export(const Allocation& allocation);

}  // namespace quantd::client::gpu
