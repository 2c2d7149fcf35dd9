#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "common/request.h"
#include "server/backend/device.h"
#include "server/backend/slot_pool.h"
#include "server/engine/execution.h"
#include "server/engine/express.h"
#include "server/engine/regions.h"
#include "server/engine/room.h"
#include "server/engine/weights.h"

namespace quantd::server {

struct EngineOptions {
  BackendOptions backend;
  // For each device; 0 takes the driver's figure.
  int64_t device_memory_bytes = 0;
  // The share of that for resident weights; 0 takes three quarters.
  int64_t weights_bytes = 0;
  // For payload that waits outside the pool, over all calls.
  int64_t reorder_bytes = int64_t{1} << 30;
  // For all regions of shared memory.
  int64_t shared_memory_bytes = 0;
  // For any one tensor.
  int64_t max_tensor_bytes = int64_t{1} << 40;
  // Operations that may wait for the pool.
  int64_t max_queue = 256;
  // The most input that an operation keeps on the host before it may evict weights. See Room.
  int64_t earnest_bytes = reorder_bytes / 4;
  // How many of their allocations on a device clients may share.
  int64_t shared_allocations = 0;
};

// Checks operations, and places each on a device. Thread-safe.
class Engine {
 public:
  // Names the first option that cannot work within this much host memory.
  static absl::Status Check(const EngineOptions& options, int64_t host_memory_bytes);

  // `backend` must have been opened with `options.backend`. Executions must die before the engine.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(
      Backend backend, const EngineOptions& options,
      const Device::LossHandler& on_loss = [](const absl::Status&) {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // A put leaves its weights in `kept`, which must outlive it, and so safe from eviction.
  // Null for unknown weights, if the request has `report_missing`.
  absl::StatusOr<std::unique_ptr<Execution>> Start(const Request& request, Caller caller,
                                                   std::shared_ptr<const Weights>& kept);

  // Whether any device is.
  bool in_service() const;
  const EngineOptions& options() const { return options_; }
  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  const SlotPool& pool() const { return *pool_; }
  const Budget& reorder() const { return *reorder_; }
  const Express& express(size_t device) const { return *express_[device]; }
  WeightStore& weights() const { return *weights_; }
  Regions& regions() const { return *regions_; }

 private:
  using Started = absl::StatusOr<std::unique_ptr<Execution>>;

  Engine(std::shared_ptr<uint8_t> pool_memory, const EngineOptions& options);

  Started StartPlain(const Operation& operation, const Request& request, Caller& caller);
  // `info` is what the put leaves.
  template <class Put>
  Started StartPut(const Put& op, const ResidentInfo& info, const Request& request, Caller& caller,
                   std::shared_ptr<const Weights>& kept);
  template <class Op>
  Started StartResident(const Op& op, const Request& request, Caller& caller);
  Started StartPipeline(size_t device, const Program& program, const Signature& signature,
                        Caller& caller, const std::shared_ptr<const Weights>& weights);
  Room::Terms TermsFor(size_t device);
  // Checks the parts' sizes, and finds those in shared memory.
  absl::Status Admit(const Signature& signature, const ops::Operands& operands,
                     const Request& request, Caller& caller) const;
  // Tries the devices in service, by ascending `load`, until one has the memory. Only the one that
  // has the caller's parts will do, if any has.
  Started Place(const Caller& caller, const std::function<int64_t(size_t device)>& load,
                const std::function<Started(size_t device)>& start);

  EngineOptions options_;
  std::shared_ptr<Budget> reorder_;
  std::shared_ptr<SlotPool> pool_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<WeightStore> weights_;
  // For each device. See Room.
  std::deque<Budget> advances_;
  std::unique_ptr<Regions> regions_;
  std::vector<std::unique_ptr<Express>> express_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace quantd::server
