// The short way for small operations on resident weights.
#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "common/mutex.h"
#include "server/backend/device.h"
#include "server/engine/execution.h"
#include "server/engine/weights.h"

namespace quantd::server {

// It has memory and a lane of its own, so bulk work never stands in the way. An operation that
// finds the lane free runs at once, on its caller's thread. Those that find it busy wait, and then
// run as one piece with all the others that they can join. Thread-safe.
class Express {
 public:
  static absl::StatusOr<std::unique_ptr<Express>> Create(Device& device, int64_t slot_bytes);
  // Finishes the operations that wait.
  ~Express();
  Express(const Express&) = delete;
  Express& operator=(const Express&) = delete;

  bool Takes(const Program& program) const;
  // `signature` is the program's, and `weights` are those that it reads.
  std::unique_ptr<Execution> Start(Program program, const Signature& signature,
                                   std::shared_ptr<const Weights> weights, Caller caller,
                                   Budget& reorder);

  int64_t waiting() const;

 private:
  struct Job;
  class Ticket;
  using Batch = std::vector<std::shared_ptr<Job>>;

  Express(Device& device, int64_t slot_bytes) : device_(device), slot_bytes_(slot_bytes) {}

  // Whether so many units like the program's fit the lane's memory.
  bool Fits(const Program& program, int64_t units) const;
  void Submit(const std::shared_ptr<Job>& job);
  void Serve();
  Batch TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Leaves each job's result in it.
  void Run(Batch batch);

  Device& device_;
  const int64_t slot_bytes_;
  std::shared_ptr<uint8_t> slot_;
  std::shared_ptr<uint8_t> scratch_;

  mutable Mutex mutex_;
  std::condition_variable ready_;
  std::list<std::shared_ptr<Job>> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread worker_;
};

}  // namespace quantd::server
