// Weights that stay on a device between operations.
#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "server/backend/device.h"
#include "server/runtime/weights_layout.h"

namespace quantd::server {

// Whoever holds a pointer to these keeps their memory, whatever becomes of their handle. They count
// against the weights' share of it once they are published.
struct Weights {
  Weights(WeightsLayout the_layout, size_t device_number, Budget& budget)
      : layout(std::move(the_layout)), device(device_number), claim(budget) {}

  WeightsLayout layout;
  size_t device;
  Budget::Claim claim;
  std::shared_ptr<uint8_t> memory;
};

// The weights of all devices, by handle. When a device runs short, those that no operation is using
// go, least recently used first. Thread-safe.
class WeightStore {
 public:
  struct Stats {
    int64_t resident = 0;
    int64_t blocks = 0;
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t evictions = 0;
  };

  // `limit` is for each device; 0 takes three quarters of its memory.
  WeightStore(const std::vector<std::unique_ptr<Device>>& devices, int64_t limit);

  const Budget& budget(size_t device) const { return budgets_[device]; }
  Stats stats() const;

  // Whether memory has been refused in the last few seconds.
  bool short_of_memory() const;

  // Weights that have no memory yet. Fails if they could never be published.
  absl::StatusOr<std::shared_ptr<Weights>> Prepare(size_t device, WeightsLayout layout);
  // Whether so many more bytes would fit in `budget`, without the device's idle weights.
  bool CouldFit(size_t device, const Budget& budget, int64_t bytes) const;
  // What Allocate would now answer, short of asking the driver.
  absl::Status CheckAllocate(size_t device, int64_t bytes);
  // Device::Allocate, at the cost of idle weights if need be.
  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(size_t device, int64_t bytes);

  // Returns the copy that the handle now names. Idle weights make room, unless it is an earlier
  // one.
  absl::StatusOr<std::shared_ptr<const Weights>> Publish(const std::string& handle,
                                                         std::shared_ptr<Weights> weights);
  // Null if there are none on a device that is in service. Only Find counts as a lookup.
  std::shared_ptr<const Weights> Find(const std::string& handle);
  std::shared_ptr<const Weights> Peek(const std::string& handle);
  bool Drop(const std::string& handle);

 private:
  struct Entry {
    std::string handle;
    std::shared_ptr<const Weights> weights;
  };

  std::shared_ptr<const Weights> Touch(const std::string& handle)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The least recently used idle weights that add up to `bytes`, if there are enough.
  std::optional<std::vector<std::list<Entry>::const_iterator>> Idle(size_t device,
                                                                    int64_t bytes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Frees at least `bytes`, or else nothing.
  bool Evict(size_t device, int64_t bytes);
  // Returns the status, after noting a refusal that others could have prevented.
  absl::Status Note(absl::Status status);

  const std::vector<std::unique_ptr<Device>>& devices_;
  std::deque<Budget> budgets_;
  std::atomic<std::chrono::steady_clock::time_point> short_until_ = {};
  // So that of two puts of the same weights, the second finds the first.
  Mutex publishing_;

  mutable Mutex mutex_;
  // The least recently used first.
  std::list<Entry> order_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::list<Entry>::iterator> index_ ABSL_GUARDED_BY(mutex_);
  Stats stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
