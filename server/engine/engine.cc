#include "server/engine/engine.h"

#include <algorithm>

#include "common/status.h"

namespace quantd::server {

absl::Status Engine::Check(const EngineOptions& options) {
  // The largest tables and the padding between parts take about a quarter of the least slot.
  constexpr int64_t kLeastSlot = 64 << 10;
  const BackendOptions& backend = options.backend;
  if (backend.slot_bytes < kLeastSlot || backend.slot_bytes % 1024 != 0) {
    return Invalid("--slot_kib is ", backend.slot_bytes / 1024, "; it must be at least 64");
  }
  if (backend.pool_bytes < backend.slot_bytes) {
    return Invalid("--pool_mib is ", backend.pool_bytes >> 20, ", which is less than one slot");
  }
  if (backend.streams < 1 || backend.streams > 64) {
    return Invalid("--streams is ", backend.streams, "; it must be from 1 to 64");
  }
  if (backend.cpu_threads < 0 || backend.cpu_threads > 1024) {
    return Invalid("--cpu_threads is ", backend.cpu_threads, "; it must be from 0 to 1024");
  }
  return absl::OkStatus();
}

Engine::Engine(Backend backend, const EngineOptions& options)
    : options_(options),
      pool_(std::make_shared<SlotPool>(std::move(backend.pool_memory),
                                       options.backend.pool_bytes / options.backend.slot_bytes,
                                       options.backend.slot_bytes, options.max_queue)),
      reorder_(options.reorder_bytes) {
  for (auto& driver : backend.drivers) {
    devices_.push_back(std::make_unique<Device>(std::move(driver), options.device_memory_bytes));
  }
}

absl::StatusOr<std::unique_ptr<Pipeline>> Engine::Start(const Operation& operation,
                                                        std::shared_ptr<Waker> waker) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          Checked([&] { return format::Describe(operation); }));
  QUANTD_ASSIGN_OR_RETURN(auto lease, pool_->Join(waker));
  absl::Status refusal;
  for (Device* device : LeastLoadedFirst()) {
    Plan plan(operation, signature, pool_->slot_bytes(), device->driver());
    auto held = device->Allocate(plan.held_bytes());
    if (held.ok()) {
      return std::make_unique<Pipeline>(
          std::move(plan), Pipeline::Resources{*device, *std::move(held), std::move(lease),
                                               std::move(waker), pool_->slot_bytes(), reorder_});
    }
    refusal.Update(held.status());
  }
  return refusal;
}

std::vector<Device*> Engine::LeastLoadedFirst() {
  // Loads change while this sorts, so they are read once. Equal devices take turns.
  std::vector<std::pair<int64_t, Device*>> loads;
  const size_t first = turn_++;
  for (size_t i = 0; i < devices_.size(); ++i) {
    Device* device = devices_[(first + i) % devices_.size()].get();
    loads.emplace_back(device->load().used(), device);
  }
  std::stable_sort(loads.begin(), loads.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Device*> order;
  order.reserve(loads.size());
  for (const auto& load : loads) order.push_back(load.second);
  return order;
}

}  // namespace quantd::server
