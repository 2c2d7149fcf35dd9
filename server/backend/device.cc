#include "server/backend/device.h"

#include <absl/strings/str_cat.h>

#include "common/status.h"

namespace quantd::server {

Device::Device(std::unique_ptr<Driver> driver, int64_t memory_limit)
    : driver_(std::move(driver)),
      properties_(driver_->properties()),
      memory_(memory_limit > 0 ? memory_limit : properties_.memory_bytes) {
  for (int lane = 0; lane < properties_.lanes; ++lane) {
    lanes_.emplace_back([this, lane] { Serve(lane); });
  }
}

Device::~Device() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    ready_.SignalAll();
  }
  for (std::thread& lane : lanes_) lane.join();
}

absl::StatusOr<std::shared_ptr<uint8_t>> Device::Allocate(int64_t bytes) {
  struct Allocation {
    explicit Allocation(Budget& budget) : claim(budget) {}
    Budget::Claim claim;
    std::shared_ptr<uint8_t> memory;
  };
  if (bytes == 0) return std::shared_ptr<uint8_t>();
  auto allocation = std::make_shared<Allocation>(memory_);
  if (!allocation->claim.Resize(bytes)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the operation needs ", bytes, " bytes on ", properties_.id, ", where ",
                     memory_.used(), " of ", memory_.limit(), " are in use (--device_memory_mib)"));
  }
  QUANTD_ASSIGN_OR_RETURN(allocation->memory, driver_->Allocate(bytes));
  return std::shared_ptr<uint8_t>(allocation, allocation->memory.get());
}

void Device::Submit(std::shared_ptr<Job> job) {
  const absl::MutexLock lock(&mutex_);
  queue_.push_back({std::move(job), std::chrono::steady_clock::now()});
  ready_.Signal();
}

Device::Queued Device::Next() {
  const absl::MutexLock lock(&mutex_);
  while (queue_.empty() && !stopping_) ready_.Wait(&mutex_);
  if (queue_.empty()) return {};
  Queued next = std::move(queue_.front());
  queue_.pop_front();
  return next;
}

void Device::Serve(int lane) {
  while (true) {
    const Queued next = Next();
    if (next.job == nullptr) return;
    const Work* work = next.job->work();
    if (work == nullptr) continue;
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - next.since;
    absl::StatusOr<Phases> result = driver_->Execute(lane, *work);
    if (result.ok()) result->queue = waited.count();
    next.job->Finish(std::move(result));
  }
}

}  // namespace quantd::server
