#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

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
    // Null if the work is no longer wanted.
    virtual const Work* work() const = 0;
    // Called on a lane's thread.
    virtual void Finish(absl::StatusOr<Phases> result) = 0;
  };

  // A `memory_limit` of 0 takes the driver's.
  Device(std::unique_ptr<Driver> driver, int64_t memory_limit);
  // Finishes the jobs in the queue.
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Driver& driver() const { return *driver_; }
  const Driver::Properties& properties() const { return properties_; }
  const Budget& memory() const { return memory_; }
  // The bytes, in and out, of the operations that are open on this device.
  Budget& load() { return load_; }
  const Budget& load() const { return load_; }

  // RESOURCE_EXHAUSTED past the limit.
  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes);

  // Jobs start in order and may finish in any.
  void Submit(std::shared_ptr<Job> job);

 private:
  struct Queued {
    std::shared_ptr<Job> job;
    std::chrono::steady_clock::time_point since;
  };

  // No job once the device stops.
  Queued Next();
  void Serve(int lane);

  std::unique_ptr<Driver> driver_;
  Driver::Properties properties_;
  Budget memory_;
  Budget load_;

  absl::Mutex mutex_;
  absl::CondVar ready_;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> lanes_;
};

}  // namespace quantd::server
