#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/device_link.h"
#include "client/payload.h"
#include "client/region.h"
#include "common/mutex.h"

namespace quantd::client {

// The memory that a client shares with a server on its host: regions of its own making, and the
// program's allocations on a GPU. Thread-safe.
class Sharing {
 public:
  // `socket_path` is empty for a server that is elsewhere.
  Sharing(std::string socket_path, DeviceLink::Token token)
      : socket_path_(std::move(socket_path)), token_(std::move(token)) {}

  // One attempt to give the server a region.
  absl::Status Offer(const std::shared_ptr<Region>& region, const CallOptions& call);
  absl::Status Offer(const gpu::Allocation& allocation, const CallOptions& call);

  // Names in the request the parts that the server can reach by itself. Returns the link through
  // which it reaches those on a GPU, if there are any.
  absl::StatusOr<std::shared_ptr<DeviceLink>> Find(Segment& segment, Payload& payload,
                                                   const CallOptions& call);

  void TakeBackDeviceMemory();

 private:
  absl::StatusOr<std::shared_ptr<DeviceLink>> Link();

  const std::string socket_path_;
  const DeviceLink::Token token_;
  Mutex mutex_;
  std::vector<std::weak_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<DeviceLink> link_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::client
