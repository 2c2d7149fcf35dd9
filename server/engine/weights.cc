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
  for (const Entry& entry : order_) stats.blocks += entry.weights->layout.info.recipe ? 1 : 0;
  return stats;
}

bool WeightStore::short_of_memory() const {
  return std::chrono::steady_clock::now() < short_until_.load();
}

absl::Status WeightStore::Note(absl::Status status) {
  // As long as a client keeps trying.
  constexpr std::chrono::seconds kRemembered(5);
  if (absl::IsResourceExhausted(status) && !IsPermanent(status)) {
    short_until_ = std::chrono::steady_clock::now() + kRemembered;
  }
  return status;
}

absl::StatusOr<std::shared_ptr<Weights>> WeightStore::Prepare(size_t device, WeightsLayout layout) {
  Budget& budget = budgets_[device];
  if (layout.bytes <= budget.limit()) {
    return std::make_shared<Weights>(std::move(layout), device, budget);
  }
  return Permanent(absl::ResourceExhaustedError(absl::StrCat(
      "the weights need ", layout.bytes, " bytes on ", devices_[device]->properties().id,
      ", but the limit is ", budget.limit(), " (--weights_mib)")));
}

bool WeightStore::CouldFit(size_t device, const Budget& budget, int64_t bytes) const {
  if (bytes <= budget.left()) return true;
  const Lock lock(mutex_);
  return Idle(device, bytes - budget.left()).has_value();
}

absl::Status WeightStore::CheckAllocate(size_t device, int64_t bytes) {
  if (CouldFit(device, devices_[device]->memory(), bytes)) return absl::OkStatus();
  return Note(devices_[device]->Refusal(bytes));
}

absl::StatusOr<std::shared_ptr<uint8_t>> WeightStore::Allocate(size_t device, int64_t bytes) {
  while (true) {
    auto memory = devices_[device]->Allocate(bytes);
    if (memory.ok()) return memory;
    const int64_t lack = bytes - devices_[device]->memory().left();
    // With no lack, the driver refused: another process has the memory.
    if (!absl::IsResourceExhausted(memory.status()) || !Evict(device, lack > 0 ? lack : bytes)) {
      return Note(memory.status());
    }
  }
}

auto WeightStore::Idle(size_t device, int64_t bytes) const
    -> std::optional<std::vector<std::list<Entry>::const_iterator>> {
  std::vector<std::list<Entry>::const_iterator> idle;
  for (auto entry = order_.begin(); entry != order_.end() && bytes > 0; ++entry) {
    // A new reference to idle weights can only be made under the lock.
    if (entry->weights->device != device || entry->weights.use_count() > 1) continue;
    idle.push_back(entry);
    bytes -= entry->weights->layout.bytes;
  }
  if (bytes > 0) return std::nullopt;
  return idle;
}

bool WeightStore::Evict(size_t device, int64_t bytes) {
  // Declared first, so that the memory is freed outside the lock.
  std::list<Entry> evicted;
  const Lock lock(mutex_);
  const auto idle = Idle(device, bytes);
  if (!idle) return false;
  for (const auto entry : *idle) {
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

absl::StatusOr<std::shared_ptr<const Weights>> WeightStore::Publish(
    const std::string& handle, std::shared_ptr<Weights> weights) {
  const Lock alone(publishing_);
  if (auto earlier = Peek(handle)) return earlier;
  const Budget& budget = budgets_[weights->device];
  const int64_t bytes = weights->layout.bytes;
  while (!weights->claim.Resize(bytes)) {
    if (Evict(weights->device, bytes - budget.left())) continue;
    return Note(absl::ResourceExhaustedError(
        absl::StrCat("the weights need ", bytes, " bytes on ",
                     devices_[weights->device]->properties().id, ", where ", budget.used(), " of ",
                     budget.limit(), " are taken, and too few are idle (--weights_mib)")));
  }
  const Lock lock(mutex_);
  index_[handle] = order_.insert(order_.end(), {handle, weights});
  return weights;
}

std::shared_ptr<const Weights> WeightStore::Peek(const std::string& handle) {
  const Lock lock(mutex_);
  return Touch(handle);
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
