#include "server/engine/weights.h"

#include "common/status.h"

namespace quantd::server {

WeightStore::WeightStore(const std::vector<std::unique_ptr<Device>>& devices, int64_t limit)
    : devices_(devices) {
  for (const auto& device : devices) {
    const int64_t memory = device->memory().limit();
    budgets_.emplace_back(limit > 0 ? std::min(limit, memory) : memory / 4 * 3);
  }
}

WeightStore::Stats WeightStore::stats() const {
  const Lock lock(mutex_);
  Stats stats = stats_;
  stats.resident = std::ssize(order_);
  return stats;
}

absl::StatusOr<std::shared_ptr<Weights>> WeightStore::Reserve(size_t device, WeightsLayout layout) {
  Budget& budget = budgets_[device];
  const int64_t bytes = layout.bytes;
  auto weights = std::make_shared<Weights>(std::move(layout), device, budget);
  while (!weights->claim.Resize(bytes)) {
    if (Evict(device, bytes - (budget.limit() - budget.used()))) continue;
    const std::string need =
        absl::StrCat("the weights need ", bytes, " bytes on ", devices_[device]->properties().id);
    if (bytes > budget.limit()) {
      return Permanent(absl::ResourceExhaustedError(
          absl::StrCat(need, ", but the limit is ", budget.limit(), " (--weights_mib)")));
    }
    return absl::ResourceExhaustedError(
        absl::StrCat(need, ", where ", budget.used(), " of ", budget.limit(),
                     " are taken, and too few are idle (--weights_mib)"));
  }
  QUANTD_ASSIGN_OR_RETURN(weights->memory, Allocate(device, bytes));
  return weights;
}

absl::StatusOr<std::shared_ptr<uint8_t>> WeightStore::Allocate(size_t device, int64_t bytes) {
  const Budget& budget = devices_[device]->memory();
  while (true) {
    auto memory = devices_[device]->Allocate(bytes);
    const int64_t lack = bytes - (budget.limit() - budget.used());
    // With no lack, the driver refused: another process has the memory.
    if (!absl::IsResourceExhausted(memory.status()) || !Evict(device, lack > 0 ? lack : bytes)) {
      return memory;
    }
  }
}

bool WeightStore::Evict(size_t device, int64_t bytes) {
  // Declared first, so that the memory is freed outside the lock.
  std::list<Entry> evicted;
  const Lock lock(mutex_);
  std::vector<std::list<Entry>::iterator> idle;
  for (auto entry = order_.begin(); entry != order_.end() && bytes > 0; ++entry) {
    // A new reference to idle weights can only be made under the lock.
    if (entry->weights->device != device || entry->weights.use_count() > 1) continue;
    idle.push_back(entry);
    bytes -= entry->weights->layout.bytes;
  }
  if (bytes > 0) return false;
  for (const auto entry : idle) {
    index_.erase(entry->handle);
    evicted.splice(evicted.end(), order_, entry);
    ++stats_.evictions;
  }
  return true;
}

std::shared_ptr<const Weights> WeightStore::Touch(const std::string& handle) {
  const auto found = index_.find(handle);
  if (found == index_.end()) return nullptr;
  if (!devices_[found->second->weights->device]->in_service()) {
    order_.erase(found->second);
    index_.erase(found);
    return nullptr;
  }
  order_.splice(order_.end(), order_, found->second);
  return found->second->weights;
}

std::shared_ptr<const Weights> WeightStore::Publish(const std::string& handle,
                                                    std::shared_ptr<const Weights> weights) {
  const Lock lock(mutex_);
  if (auto earlier = Touch(handle)) return earlier;
  index_[handle] = order_.insert(order_.end(), {handle, weights});
  return weights;
}

std::shared_ptr<const Weights> WeightStore::Find(const std::string& handle) {
  const Lock lock(mutex_);
  auto weights = Touch(handle);
  ++(weights != nullptr ? stats_.hits : stats_.misses);
  return weights;
}

bool WeightStore::Drop(const std::string& handle) {
  std::list<Entry> dropped;
  const Lock lock(mutex_);
  const auto found = index_.extract(handle);
  if (found) dropped.splice(dropped.end(), order_, found.mapped());
  return !found.empty();
}

}  // namespace quantd::server
