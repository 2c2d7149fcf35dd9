#include "server/engine/pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/status.h"
#include "server/runtime/fault.h"

namespace quantd::server {
namespace {

// Only a block has more parts, and it sends them one after another.
constexpr int64_t kMostWaitingParts = format::kMaxParts;

std::vector<Part> PartsOf(const std::vector<Plan::Place>& places) {
  std::vector<Part> parts;
  parts.reserve(places.size());
  for (const Plan::Place& place : places) parts.push_back(place.part);
  return parts;
}

}  // namespace

// What steps need, for as long as any of them lives.
struct Pipeline::Shared {
  Plan plan;
  Caller caller;
  std::shared_ptr<uint8_t> held;
  std::shared_ptr<const Weights> weights;
  std::atomic<bool> abandoned = false;

  Shared(Plan the_plan, Caller the_caller, Resources& resources)
      : plan(std::move(the_plan)),
        caller(std::move(the_caller)),
        weights(std::move(resources.weights)) {}

  Plan::Bases BasesFor(uint8_t* mirror = nullptr) const {
    return {mirror, held.get(), weights != nullptr ? weights->memory.get() : nullptr};
  }
};

class Pipeline::Step : public Device::Job {
 public:
  Step(std::shared_ptr<Shared> shared, SlotPool::Slot slot)
      : shared_(std::move(shared)), slot_(std::move(slot)) {
    todo.slot = slot_.get();
  }

  absl::StatusOr<const Work*> work() const override {
    QUANTD_RETURN_IF_ERROR(shared_->caller.CheckWanted(shared_->abandoned));
    return &todo;
  }

  void Finish(absl::StatusOr<Phases> result) override {
    SetResult(std::move(result));
    shared_->caller.waker->Wake();
  }
  void SetResult(absl::StatusOr<Phases> result) {
    result_ = std::move(result);
    finished_.store(true, std::memory_order_release);
  }

  bool finished() const { return finished_.load(std::memory_order_acquire); }
  const absl::StatusOr<Phases>& result() const { return result_; }
  // Only once it has finished.
  SlotPool::Slot TakeSlot() { return std::move(slot_); }

  // An output that the step leaves in its slot.
  struct Yield {
    const Part* part;
    Plan::Extent extent;
    int64_t slot_offset;
  };

  Work todo;
  int64_t piece = 0;
  // Whether it leaves a note in its slot.
  bool noted = false;
  std::vector<Yield> yields;

 private:
  std::shared_ptr<Shared> shared_;
  SlotPool::Slot slot_;
  absl::StatusOr<Phases> result_;
  std::atomic<bool> finished_ = false;
};

Pipeline::Pipeline(Plan plan, Report report, Caller caller, Resources resources)
    // Each part may wait for a slot's worth, and a client may lead with one of them by 4 MiB.
    : Execution(std::move(report), Inbox(PartsOf(plan.inputs()), caller.shared,
                                         std::min(std::ssize(plan.inputs()), kMostWaitingParts) *
                                                 resources.slot_bytes +
                                             (4 << 20),
                                         resources.reorder)),
      shared_(std::make_shared<Shared>(std::move(plan), std::move(caller), resources)),
      device_(resources.device),
      room_(std::move(resources.room)),
      load_(device_.load()),
      lease_(std::move(resources.lease)),
      slot_bytes_(resources.slot_bytes),
      fetched_(shared_->plan.outputs().size()) {
  load_.Resize(this->report().input_bytes + this->report().output_bytes + 1);
}

Pipeline::~Pipeline() { shared_->abandoned = true; }

const Plan& Pipeline::plan() const { return shared_->plan; }

absl::StatusOr<Execution::State> Pipeline::Advance(std::vector<Output>& outputs) {
  QUANTD_RETURN_IF_ERROR(UpdateRoom());
  if (!room_.taken()) {
    if (inbox().Settle().ok()) return State::kNeedsInput;
    return absl::ResourceExhaustedError(
        "the server has no room to keep the input until it has device memory (--reorder_mib)");
  }
  while (stage_ != Stage::kDone) {
    for (; !in_flight_.empty() && in_flight_.front()->finished(); in_flight_.pop_front()) {
      QUANTD_RETURN_IF_ERROR(Retire(*in_flight_.front(), outputs));
    }
    // Steps on a device that has hung never finish.
    QUANTD_RETURN_IF_ERROR(device_.CheckInService());
    QUANTD_ASSIGN_OR_RETURN(const Attempt attempt, StartNext());
    if (attempt == Attempt::kStarted) continue;
    if (attempt == Attempt::kNeedsInput) {
      QUANTD_RETURN_IF_ERROR(inbox().Settle());
      return State::kNeedsInput;
    }
    if (attempt == Attempt::kNeedsSlot || !in_flight_.empty()) return State::kWorking;
    NextStage();
  }
  report().phases.queue += lease_->seconds_waited();
  return State::kDone;
}

void Pipeline::NextStage() {
  const bool again = stage_ == Stage::kSetup && ++turn_ < plan().turns();
  stage_ = again ? Stage::kLoad : static_cast<Stage>(static_cast<int>(stage_) + 1);
  started_ = 0;
}

bool Pipeline::holds_memory() const {
  return shared_->held != nullptr ||
         (shared_->weights != nullptr && shared_->weights->memory != nullptr);
}

absl::Status Pipeline::UpdateRoom() {
  int64_t arrived = 0;
  int64_t expected = 0;
  for (size_t i = 0; i < plan().inputs().size(); ++i) {
    const int64_t first = plan().ExtentOf(plan().inputs()[i], 0).bytes;
    arrived += std::min(first, inbox().received(i));
    expected += first;
  }
  const bool had = room_.taken();
  QUANTD_RETURN_IF_ERROR(room_.Update(arrived, expected));
  // Steps read this on other threads, and there are none before.
  if (!had) shared_->held = room_.held();
  return absl::OkStatus();
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartNext() {
  switch (stage_) {
    case Stage::kLoad:
      return StartLoad();
    case Stage::kStoreConstants:
      return StartStoreConstants();
    case Stage::kSetup:
      return StartSetup();
    case Stage::kCompute:
      return StartPiece();
    default:
      return StartFetch();
  }
}

// Inputs that do not stream are loaded in whatever order they come.
absl::StatusOr<Pipeline::Attempt> Pipeline::StartLoad() {
  Attempt attempt = Attempt::kNoneLeft;
  const bool accumulating = plan().program().BatchOf(turn_).has_value();
  for (size_t i = 0; i < plan().inputs().size(); ++i) {
    const Plan::Place& input = plan().inputs()[i];
    const int64_t offset = inbox().taken(i);
    const Plan::Extent due = plan().LoadedFor(input, turn_);
    const int64_t bytes = std::min(slot_bytes_, due.offset + due.bytes - offset);
    if (!input.moves_whole() || bytes == 0) continue;
    if (!accumulating || input.batch_bytes > 0) attempt = Attempt::kNeedsInput;
    if (inbox().available(i) < bytes) continue;
    QUANTD_ASSIGN_OR_RETURN(auto step, NewStep());
    if (step == nullptr) return Attempt::kNeedsSlot;
    // Indices are checked in the slot, where their owner cannot change them afterwards.
    if (input.shared != nullptr && !input.checked) {
      inbox().Skip(i, bytes);
      step->todo.slot = input.shared + offset;
    } else {
      inbox().Take(i, bytes, step->todo.slot);
    }
    if (input.checked) {
      const std::span loaded(step->todo.slot, bytes);
      QUANTD_RETURN_IF_ERROR(Checked([&] { plan().program().Check(input.part, offset, loaded); }));
    }
    step->todo.mirror = shared_->BasesFor().Of(input) + (offset - due.offset);
    step->todo.upload_end = bytes;
    return Submit(std::move(step));
  }
  return attempt;
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartStoreConstants() {
  const std::vector<uint8_t>& constants = plan().program().constants();
  const std::optional<int64_t> offset = plan().program().constants_offset();
  const int64_t done = started_ * slot_bytes_;
  if (!offset || done >= std::ssize(constants) || turn_ > 0) return Attempt::kNoneLeft;
  QUANTD_ASSIGN_OR_RETURN(auto step, NewStep());
  if (step == nullptr) return Attempt::kNeedsSlot;
  step->todo.mirror = shared_->BasesFor().weights + *offset + done;
  step->todo.upload_end = std::min(slot_bytes_, std::ssize(constants) - done);
  std::memcpy(step->todo.slot, constants.data() + done, step->todo.upload_end);
  return Submit(std::move(step));
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartSetup() {
  if (plan().turns() == 0 || started_ > 0) return Attempt::kNoneLeft;
  QUANTD_ASSIGN_OR_RETURN(auto step, NewKernelStep());
  if (step == nullptr) return Attempt::kNeedsSlot;
  const int64_t note = turn_ + 1 == plan().turns() ? plan().program().NoteBytes() : 0;
  step->todo.download_end = note > 0 ? plan().note_offset() + note : step->todo.upload_end;
  step->noted = note > 0;
  step->todo.bind = [shared = shared_.get(), turn = turn_](uint8_t* mirror) {
    const Plan& plan = shared->plan;
    return plan.program().Setup(plan.MemoryOfTurn(turn, shared->BasesFor(mirror)), turn);
  };
  return Submit(std::move(step));
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartPiece() {
  const int64_t piece = started_;
  if (piece == plan().pieces()) return Attempt::kNoneLeft;
  const auto& inputs = plan().inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].streams() && inbox().available(i) < plan().ExtentOf(inputs[i], piece).bytes) {
      return Attempt::kNeedsInput;
    }
  }
  QUANTD_ASSIGN_OR_RETURN(auto step, NewKernelStep());
  if (step == nullptr) return Attempt::kNeedsSlot;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].streams()) continue;
    const auto [offset, bytes] = plan().ExtentOf(inputs[i], piece);
    if (inputs[i].shared == nullptr) {
      inbox().Take(i, bytes, step->todo.slot + inputs[i].offset);
    } else {
      inbox().Skip(i, bytes);
      step->todo.uploads.push_back({inputs[i].shared + offset, inputs[i].offset, bytes});
    }
  }
  for (const Plan::Place& output : plan().outputs()) {
    if (!output.streams()) continue;
    const Plan::Extent extent = plan().ExtentOf(output, piece);
    if (output.shared == nullptr) {
      step->yields.push_back({&output.part, extent, output.offset});
    } else {
      step->todo.downloads.push_back({output.shared + extent.offset, output.offset, extent.bytes});
    }
  }
  step->piece = piece;
  step->todo.download_end = plan().slot_end();
  step->todo.bind = [shared = shared_.get(), piece](uint8_t* mirror) {
    const Plan& plan = shared->plan;
    return plan.program().Tasks(plan.UnitsOf(piece),
                                plan.MemoryOf(piece, shared->BasesFor(mirror)));
  };
  return Submit(std::move(step));
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartFetch() {
  for (size_t i = 0; i < plan().outputs().size(); ++i) {
    const Plan::Place& output = plan().outputs()[i];
    const int64_t bytes = std::min(slot_bytes_, output.bytes - fetched_[i]);
    if (!output.moves_whole() || bytes == 0) continue;
    QUANTD_ASSIGN_OR_RETURN(auto step, NewStep());
    if (step == nullptr) return Attempt::kNeedsSlot;
    step->todo.mirror = shared_->BasesFor().Of(output) + fetched_[i];
    step->todo.download_end = bytes;
    if (output.shared == nullptr) {
      step->yields.push_back({&output.part, {fetched_[i], bytes}, 0});
    } else {
      step->todo.slot = output.shared + fetched_[i];
    }
    fetched_[i] += bytes;
    return Submit(std::move(step));
  }
  return Attempt::kNoneLeft;
}

absl::StatusOr<std::shared_ptr<Pipeline::Step>> Pipeline::NewStep() {
  QUANTD_ASSIGN_OR_RETURN(SlotPool::Slot slot, lease_->TryTake());
  return slot == nullptr ? nullptr : std::make_shared<Step>(shared_, std::move(slot));
}

absl::StatusOr<std::shared_ptr<Pipeline::Step>> Pipeline::NewKernelStep() {
  QUANTD_ASSIGN_OR_RETURN(auto step, NewStep());
  if (step == nullptr) return nullptr;
  std::ranges::copy(plan().slot_constants(), step->todo.slot);
  format::StoreAligned(step->todo.slot + plan().fault_offset(), format::Fault());
  step->todo.download_begin = plan().fault_offset();
  step->todo.upload_end = plan().fault_offset() + static_cast<int64_t>(sizeof(format::Fault));
  return step;
}

Pipeline::Attempt Pipeline::Submit(std::shared_ptr<Step> step) {
  ++started_;
  in_flight_.push_back(step);
  // With its parts on the device, a lone step takes less time than to wake two threads.
  const bool brief = shared_->caller.shared.device && plan().pieces() == 1 && step->todo.bind &&
                     plan().turns() <= 1;
  if (auto result = brief ? device_.ExecuteIfIdle(*step) : std::nullopt) {
    step->SetResult(*std::move(result));
  } else {
    device_.Submit(std::move(step));
  }
  return Attempt::kStarted;
}

absl::Status Pipeline::Retire(Step& step, std::vector<Output>& outputs) {
  SlotPool::Slot slot = step.TakeSlot();
  QUANTD_RETURN_IF_ERROR(step.result().status());
  report().phases += *step.result();
  if (step.todo.bind) {
    const auto fault = format::LoadAligned<format::Fault>(slot.get() + plan().fault_offset());
    if (fault.any()) {
      const Program& program = plan().program();
      const ops::Watched watched = stage_ == Stage::kSetup
                                       ? program.WatchedBy(turn_)
                                       : program.WatchedBy(plan().UnitsOf(step.piece));
      return Invalid(Explain(fault, program.operands(), watched, shared_->caller.origin));
    }
  }
  if (step.noted) report().warnings = plan().program().Warnings(slot.get() + plan().note_offset());
  if (step.yields.empty()) return absl::OkStatus();
  // They lie in the slot in their order.
  const int64_t begin = step.yields.front().slot_offset;
  const int64_t end = step.yields.back().slot_offset + step.yields.back().extent.bytes;
  const SlotPool::Slot parked = lease_->Park(std::move(slot), begin, end - begin);
  for (const Step::Yield& yield : step.yields) {
    const auto bytes = Trimmed(
        *yield.part, std::span(parked.get() + (yield.slot_offset - begin), yield.extent.bytes));
    if (!bytes.empty()) outputs.push_back({yield.part->name, yield.extent.offset, bytes, parked});
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
