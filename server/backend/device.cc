#include "server/backend/device.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "common/status.h"

namespace quantd::server {
namespace {

constexpr std::chrono::steady_clock::time_point kNotRunning;

}  // namespace

Device::Device(std::unique_ptr<Driver> driver, int64_t memory_limit, LossHandler on_loss)
    : driver_(std::move(driver)),
      properties_(driver_->properties()),
      memory_(memory_limit > 0 ? memory_limit : properties_.memory_bytes),
      on_loss_(std::move(on_loss)),
      running_since_(properties_.lanes + 1) {
  const Lock lock(mutex_);
  for (int lane = 0; lane < properties_.lanes; ++lane) {
    free_lanes_.push_back(lane);
    threads_.emplace_back([this] { Serve(); });
  }
}

void Device::Stop() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
    ready_.notify_all();
  }
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

absl::StatusOr<std::shared_ptr<uint8_t>> Device::Allocate(int64_t bytes) {
  struct Allocation {
    explicit Allocation(Budget& budget) : claim(budget) {}
    Budget::Claim claim;
    std::shared_ptr<uint8_t> memory;
  };
  if (bytes == 0) return std::shared_ptr<uint8_t>();
  auto allocation = std::make_shared<Allocation>(memory_);
  if (!allocation->claim.Resize(bytes)) return Refusal(bytes);
  auto memory = driver_->Allocate(bytes);
  QUANTD_RETURN_IF_ERROR(Watch(memory.status()));
  allocation->memory = *std::move(memory);
  return std::shared_ptr<uint8_t>(allocation, allocation->memory.get());
}

absl::Status Device::CheckInService() const {
  if (in_service()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("device ", properties_.id, " is out of service: an earlier error disabled it"));
}

absl::Status Device::Refusal(int64_t bytes) const {
  const absl::Status refusal = absl::ResourceExhaustedError(
      absl::StrCat("the operation needs ", bytes, " bytes on ", properties_.id, ", where ",
                   memory_.used(), " of ", memory_.limit(), " are in use (--device_memory_mib)"));
  return bytes > memory_.limit() ? Permanent(refusal) : refusal;
}

void Device::CheckForHang(absl::Duration patience) {
  if (!properties_.can_hang) return;
  for (const auto& lane : running_since_) {
    const std::chrono::steady_clock::time_point since = lane;
    if (since == kNotRunning ||
        absl::FromChrono(std::chrono::steady_clock::now() - since) < patience) {
      continue;
    }
    Watch(
        absl::UnavailableError(absl::StrCat("a piece has not finished in ",
                                            absl::FormatDuration(patience), " (--device_timeout)")))
        .IgnoreError();
  }
}

void Device::Submit(std::shared_ptr<Job> job) {
  {
    const Lock lock(mutex_);
    queue_.push_back({std::move(job), std::chrono::steady_clock::now()});
  }
  ready_.notify_one();
}

std::optional<absl::StatusOr<Phases>> Device::ExecuteIfIdle(const Job& job) {
  Lock lock(mutex_);
  if (!queue_.empty() || free_lanes_.empty()) return std::nullopt;
  const int lane = TakeLane();
  lock.Release();
  absl::StatusOr<Phases> result = Execute(lane, job);
  lock.Reacquire();
  free_lanes_.push_back(lane);
  if (!queue_.empty()) ready_.notify_all();
  return result;
}

int Device::TakeLane() {
  const int lane = free_lanes_.back();
  free_lanes_.pop_back();
  return lane;
}

void Device::Serve() {
  Lock lock(mutex_);
  while (true) {
    while (queue_.empty() ? !stopping_ : free_lanes_.empty()) ready_.wait(lock);
    // Others may be waiting for a lane for the job that has just gone.
    if (queue_.empty()) return ready_.notify_all();
    Queued next = std::move(queue_.front());
    queue_.pop_front();
    const int lane = TakeLane();
    lock.Release();
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - next.since;
    absl::StatusOr<Phases> result = Execute(lane, *next.job);
    if (result.ok()) result->queue = waited.count();
    std::exchange(next.job, nullptr)->Finish(std::move(result));
    lock.Reacquire();
    free_lanes_.push_back(lane);
  }
}

absl::StatusOr<Phases> Device::Execute(int lane, const Job& job) {
  QUANTD_ASSIGN_OR_RETURN(const Work* work, job.work());
  return Execute(lane, *work);
}

absl::StatusOr<Phases> Device::Execute(int lane, const Work& work) {
  QUANTD_RETURN_IF_ERROR(CheckInService());
  running_since_[lane] = std::chrono::steady_clock::now();
  const absl::Cleanup done = [&] { running_since_[lane] = kNotRunning; };
  absl::StatusOr<Phases> phases;
  try {
    phases = driver_->Execute(lane, work);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of host memory");
  }
  QUANTD_RETURN_IF_ERROR(Watch(phases.status()));
  return phases;
}

absl::Status Device::Watch(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  absl::Status loss =
      Annotate(status, absl::StrCat("device ", properties_.id, " is out of service"));
  if (in_service_.exchange(false)) on_loss_(loss);
  return loss;
}

}  // namespace quantd::server
