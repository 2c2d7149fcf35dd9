#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "server/backend/device.h"
#include "server/backend/slot_pool.h"
#include "server/engine/execution.h"
#include "server/engine/plan.h"
#include "server/engine/room.h"

namespace quantd::server {

// Moves one operation through a device: it loads the inputs that do not stream, computes the
// pieces, and fetches the outputs that do not stream. Steps of one stage overlap; a stage waits for
// the one before. Loading and setup are gone through again for each of the program's turns.
class Pipeline : public Execution {
 public:
  struct Resources {
    Device& device;
    Room room;
    // Those that the plan reads or fills, if any.
    std::shared_ptr<const Weights> weights;
    std::unique_ptr<SlotPool::Lease> lease;
    int64_t slot_bytes;
    Budget& reorder;
  };

  Pipeline(Plan plan, Report report, Caller caller, Resources resources);
  ~Pipeline() override;

  absl::StatusOr<State> Advance(std::vector<Output>& outputs) override;
  bool holds_memory() const override;

 protected:
  const Room& room() const { return room_; }

 private:
  enum class Stage : uint8_t { kLoad, kStoreConstants, kSetup, kCompute, kFetch, kDone };
  // What came of an attempt to start a stage's next step.
  enum class Attempt : uint8_t { kStarted, kNeedsInput, kNeedsSlot, kNoneLeft };
  struct Shared;
  class Step;

  const Plan& plan() const;
  absl::Status UpdateRoom();
  void NextStage();
  absl::StatusOr<Attempt> StartNext();
  absl::StatusOr<Attempt> StartLoad();
  absl::StatusOr<Attempt> StartStoreConstants();
  absl::StatusOr<Attempt> StartSetup();
  absl::StatusOr<Attempt> StartPiece();
  absl::StatusOr<Attempt> StartFetch();
  // Null if there is no slot for it yet.
  absl::StatusOr<std::shared_ptr<Step>> NewStep();
  absl::StatusOr<std::shared_ptr<Step>> NewKernelStep();
  Attempt Submit(std::shared_ptr<Step> step);
  absl::Status Retire(Step& step, std::vector<Output>& outputs);

  std::shared_ptr<Shared> shared_;
  Device& device_;
  Room room_;
  Budget::Claim load_;
  std::unique_ptr<SlotPool::Lease> lease_;
  int64_t slot_bytes_;

  Stage stage_ = Stage::kLoad;
  int64_t turn_ = 0;
  // Steps of this stage that have started.
  int64_t started_ = 0;
  // For each output that does not stream, the bytes that steps have been started for.
  std::vector<int64_t> fetched_;
  std::deque<std::shared_ptr<Step>> in_flight_;
};

}  // namespace quantd::server
