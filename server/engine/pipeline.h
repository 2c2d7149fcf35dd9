#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "server/backend/device.h"
#include "server/backend/slot_pool.h"
#include "server/engine/inbox.h"
#include "server/engine/plan.h"

namespace quantd::server {

// Some bytes of an output part, still in their slot.
struct Output {
  std::string part;
  int64_t offset = 0;
  std::span<const uint8_t> bytes;
  SlotPool::Slot slot;
};

// Moves one operation through a device: it loads the held inputs, prepacks weights, computes the
// tiles, and fetches the held outputs. Steps of one stage overlap; a stage waits for the one
// before.
//
// Nothing here blocks. The owner calls Advance after it adds input and whenever its waker fires.
// To cancel, destroy the pipeline: work under way keeps its own memory until it ends.
class Pipeline {
 public:
  struct Resources {
    Device& device;
    std::shared_ptr<uint8_t> held;
    std::unique_ptr<SlotPool::Lease> lease;
    std::shared_ptr<Waker> waker;
    int64_t slot_bytes;
    Budget& reorder;
  };

  Pipeline(Plan plan, Resources resources);
  ~Pipeline();
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  const Plan& plan() const;
  const Device& device() const { return device_; }
  Inbox& inbox() { return inbox_; }

  // Starts what can start, and appends what has finished, in order. A failure is final.
  absl::Status Advance(std::vector<Output>& outputs);

  // Whether the pool has promised the operation a slot.
  bool admitted() const { return admitted_; }
  // Whether the next step lacks input. Until then more input would only pile up.
  bool wants_input() const { return starved_; }
  bool done() const { return stage_ == Stage::kDone; }

  const Phases& phases() const { return phases_; }
  double elapsed_seconds() const;
  int64_t input_bytes() const;
  int64_t output_bytes() const;

 private:
  enum class Stage : uint8_t { kLoad, kPrepack, kCompute, kFetch, kDone };
  // What came of an attempt to start a stage's next step.
  enum class Attempt : uint8_t { kStarted, kNeedsInput, kNeedsSlot, kNoneLeft };
  struct Shared;
  class Step;

  absl::StatusOr<Attempt> StartNext();
  absl::StatusOr<Attempt> StartLoad();
  Attempt StartPrepack();
  Attempt StartTile();
  Attempt StartFetch();
  std::shared_ptr<Step> NewStep();
  std::shared_ptr<Step> NewKernelStep();
  Attempt Submit(std::shared_ptr<Step> step);
  absl::Status Retire(Step& step, std::vector<Output>& outputs);

  std::shared_ptr<Shared> shared_;
  Device& device_;
  Budget::Claim load_;
  std::unique_ptr<SlotPool::Lease> lease_;
  int64_t slot_bytes_;
  Inbox inbox_;

  Stage stage_ = Stage::kLoad;
  // Steps of this stage that have started.
  int64_t started_ = 0;
  // For each held output, the bytes that steps have been started for.
  std::vector<int64_t> fetched_;
  std::deque<std::shared_ptr<Step>> in_flight_;
  bool admitted_ = false;
  bool starved_ = false;
  Phases phases_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace quantd::server
