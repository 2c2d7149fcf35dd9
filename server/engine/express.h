// The short way for small matmuls on resident weights.
#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "server/backend/device.h"
#include "server/engine/execution.h"
#include "server/engine/weights.h"

namespace quantd::server {

// It has memory and a lane of its own, so bulk work never stands in the way. A matmul that finds
// the lane free runs at once, on its caller's thread. Those that find it busy wait, and then run as
// one matmul with all that wait for the same weights. Thread-safe.
class Express {
 public:
  static absl::StatusOr<std::unique_ptr<Express>> Create(Device& device, int64_t slot_bytes);
  // Finishes the matmuls that wait.
  ~Express();
  Express(const Express&) = delete;
  Express& operator=(const Express&) = delete;

  struct Matmul {
    std::shared_ptr<const Weights> weights;
    Operation operation;
    // The parts that cross the wire.
    Signature signature;
    bool mergeable = false;
  };

  bool Takes(const Matmul& matmul) const;
  std::unique_ptr<Execution> Start(Matmul matmul, Caller caller, Budget& reorder);

  int64_t waiting() const;

 private:
  struct Job;
  class Ticket;
  using Batch = std::vector<std::shared_ptr<Job>>;

  Express(Device& device, int64_t slot_bytes) : device_(device), slot_bytes_(slot_bytes) {}

  // Whether `rows` rows like this matmul's fit the lane's memory.
  bool Fits(const Matmul& matmul, int64_t rows) const;
  void Submit(const std::shared_ptr<Job>& job);
  void Serve();
  Batch TakeBatch();
  // Leaves each job's result in it.
  void Run(Batch batch);

  Device& device_;
  const int64_t slot_bytes_;
  std::shared_ptr<uint8_t> slot_;
  std::shared_ptr<uint8_t> scratch_;

  mutable std::mutex mutex_;
  std::condition_variable ready_;
  std::list<std::shared_ptr<Job>> queue_;
  bool busy_ = false;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace quantd::server
