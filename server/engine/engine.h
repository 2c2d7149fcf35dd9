#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "server/backend/device.h"
#include "server/backend/slot_pool.h"
#include "server/engine/pipeline.h"

namespace quantd::server {

struct EngineOptions {
  BackendOptions backend;
  // For each device; 0 takes the driver's figure.
  int64_t device_memory_bytes = 0;
  // For input that runs ahead of its operation's other parts, over all calls.
  int64_t reorder_bytes = int64_t{1} << 30;
  // Operations that may wait for the pool.
  int64_t max_queue = 256;
};

// Checks operations, places each on a device, and reserves its memory. Thread-safe.
class Engine {
 public:
  // Names the first option that cannot work.
  static absl::Status Check(const EngineOptions& options);

  // `backend` must have been opened with `options.backend`. Pipelines must die before the engine.
  Engine(Backend backend, const EngineOptions& options);

  // INVALID_ARGUMENT, or RESOURCE_EXHAUSTED if there is no memory for it and no place to wait.
  absl::StatusOr<std::unique_ptr<Pipeline>> Start(const Operation& operation,
                                                  std::shared_ptr<Waker> waker);

  const EngineOptions& options() const { return options_; }
  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  const SlotPool& pool() const { return *pool_; }
  const Budget& reorder() const { return reorder_; }

 private:
  std::vector<Device*> LeastLoadedFirst();

  EngineOptions options_;
  std::shared_ptr<SlotPool> pool_;
  Budget reorder_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace quantd::server
