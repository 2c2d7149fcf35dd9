#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "common/mutex.h"
#include "server/backend/budget.h"
#include "server/backend/driver.h"

namespace quantd::server {

// A driver with a queue of work, a thread for each lane, and a limit on memory. Thread-safe.
class Device {
 public:
  // A job keeps alive whatever its work points to, so it does not matter when its call ends.
  class Job {
   public:
    virtual ~Job() = default;
    // Asked just before the work would start. An error goes to Finish in its place.
    virtual absl::StatusOr<const Work*> work() const = 0;
    // Called on one of the device's threads.
    virtual void Finish(absl::StatusOr<Phases> result) = 0;
  };

  // Told, once and on any thread, why the device has gone out of service.
  using LossHandler = std::function<void(const absl::Status&)>;

  // A `memory_limit` of 0 takes the driver's.
  Device(std::unique_ptr<Driver> driver, int64_t memory_limit, LossHandler on_loss);
  ~Device() { Stop(); }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // Finishes the jobs in the queue, and takes no more.
  void Stop();

  Driver& driver() const { return *driver_; }
  bool in_service() const { return in_service_; }
  // UNAVAILABLE once it is not.
  absl::Status CheckInService() const;
  const Driver::Properties& properties() const { return properties_; }
  const Budget& memory() const { return memory_; }
  // The bytes, in and out, of the operations that are open on this device.
  Budget& load() { return load_; }
  const Budget& load() const { return load_; }

  // RESOURCE_EXHAUSTED past the limit.
  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes);
  // What that says when so many bytes do not fit.
  absl::Status Refusal(int64_t bytes) const;

  // Takes the device out of service if work has been on it for so long.
  void CheckForHang(absl::Duration patience);

  // Jobs start in order and may finish in any.
  void Submit(std::shared_ptr<Job> job);
  // Runs the job's work on the calling thread, if a lane is free, and does not call its Finish.
  std::optional<absl::StatusOr<Phases>> ExecuteIfIdle(const Job& job);
  // Runs work on the calling thread, ahead of the jobs. One caller at a time.
  absl::StatusOr<Phases> ExecuteExpress(const Work& work) {
    return Execute(properties_.lanes, work);
  }

 private:
  struct Queued {
    std::shared_ptr<Job> job;
    std::chrono::steady_clock::time_point since;
  };

  int TakeLane() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Serve();
  absl::StatusOr<Phases> Execute(int lane, const Job& job);
  absl::StatusOr<Phases> Execute(int lane, const Work& work);
  // Takes the device out of service if a status of the driver's says so.
  absl::Status Watch(const absl::Status& status);

  std::unique_ptr<Driver> driver_;
  Driver::Properties properties_;
  Budget memory_;
  Budget load_;
  LossHandler on_loss_;
  std::atomic<bool> in_service_ = true;
  // For each lane.
  std::vector<std::atomic<std::chrono::steady_clock::time_point>> running_since_;

  Mutex mutex_;
  std::condition_variable ready_;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<int> free_lanes_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_;
};

}  // namespace quantd::server
