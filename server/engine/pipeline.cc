#include "server/engine/pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/status.h"
#include "server/engine/fault.h"

namespace quantd::server {
namespace {

int64_t TotalBytes(const std::vector<Plan::Place>& places) {
  int64_t total = 0;
  for (const Plan::Place& place : places) total += place.bytes;
  return total;
}

// A ragged part is filled up with negative entries.
std::span<const uint8_t> TrimRagged(std::span<const uint8_t> bytes) {
  size_t end = 0;
  while (end < bytes.size() && format::LoadAligned<int64_t>(&bytes[end]) >= 0) end += 8;
  return bytes.first(end);
}

}  // namespace

// What steps need, for as long as any of them lives.
struct Pipeline::Shared {
  Plan plan;
  std::shared_ptr<uint8_t> held;
  std::shared_ptr<Waker> waker;
  std::atomic<bool> abandoned = false;

  Shared(Plan the_plan, Resources& resources)
      : plan(std::move(the_plan)),
        held(std::move(resources.held)),
        waker(std::move(resources.waker)) {}
};

class Pipeline::Step : public Device::Job {
 public:
  Step(std::shared_ptr<Shared> shared, SlotPool::Slot slot)
      : shared_(std::move(shared)), slot_(std::move(slot)) {
    todo.slot = slot_.get();
  }

  const Work* work() const override { return shared_->abandoned ? nullptr : &todo; }

  void Finish(absl::StatusOr<Phases> result) override {
    result_ = std::move(result);
    finished_.store(true, std::memory_order_release);
    shared_->waker->Wake();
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
  int64_t tile = 0;
  std::vector<Yield> yields;

 private:
  std::shared_ptr<Shared> shared_;
  SlotPool::Slot slot_;
  absl::StatusOr<Phases> result_;
  std::atomic<bool> finished_ = false;
};

Pipeline::Pipeline(Plan plan, Resources resources)
    : shared_(std::make_shared<Shared>(std::move(plan), resources)),
      device_(resources.device),
      load_(device_.load()),
      lease_(std::move(resources.lease)),
      slot_bytes_(resources.slot_bytes),
      // Each part may wait for a slot's worth, and a client may lead with one of them by 4 MiB.
      inbox_(shared_->plan.inputs(), std::ssize(shared_->plan.inputs()) * slot_bytes_ + (4 << 20),
             resources.reorder),
      fetched_(shared_->plan.outputs().size()) {
  load_.Resize(input_bytes() + output_bytes() + 1);
}

Pipeline::~Pipeline() { shared_->abandoned = true; }

const Plan& Pipeline::plan() const { return shared_->plan; }
int64_t Pipeline::input_bytes() const { return TotalBytes(plan().inputs()); }
int64_t Pipeline::output_bytes() const { return TotalBytes(plan().outputs()); }

double Pipeline::elapsed_seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

absl::Status Pipeline::Advance(std::vector<Output>& outputs) {
  starved_ = false;
  if (!admitted_) {
    admitted_ = lease_->admitted();
    if (!admitted_) return absl::OkStatus();
    phases_.queue += elapsed_seconds();
  }
  for (; !in_flight_.empty() && in_flight_.front()->finished(); in_flight_.pop_front()) {
    QUANTD_RETURN_IF_ERROR(Retire(*in_flight_.front(), outputs));
  }
  while (!done()) {
    QUANTD_ASSIGN_OR_RETURN(const Attempt attempt, StartNext());
    if (attempt == Attempt::kStarted) continue;
    starved_ = attempt == Attempt::kNeedsInput;
    if (attempt != Attempt::kNoneLeft || !in_flight_.empty()) break;
    stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
    started_ = 0;
  }
  return starved_ ? inbox_.Settle() : absl::OkStatus();
}

absl::StatusOr<Pipeline::Attempt> Pipeline::StartNext() {
  switch (stage_) {
    case Stage::kLoad:
      return StartLoad();
    case Stage::kPrepack:
      return StartPrepack();
    case Stage::kCompute:
      return StartTile();
    default:
      return StartFetch();
  }
}

// Held inputs are loaded in whatever order they come.
absl::StatusOr<Pipeline::Attempt> Pipeline::StartLoad() {
  Attempt attempt = Attempt::kNoneLeft;
  for (size_t i = 0; i < plan().inputs().size(); ++i) {
    const Plan::Place& input = plan().inputs()[i];
    const int64_t offset = inbox_.taken(i);
    const int64_t bytes = std::min(slot_bytes_, input.bytes - offset);
    if (!input.held || bytes == 0) continue;
    attempt = Attempt::kNeedsInput;
    if (inbox_.available(i) < bytes) continue;
    auto step = NewStep();
    if (step == nullptr) return Attempt::kNeedsSlot;
    inbox_.Take(i, bytes, step->todo.slot);
    QUANTD_RETURN_IF_ERROR(Checked([&] {
      format::CheckContent(plan().operation(), input.part, offset,
                           {step->todo.slot, static_cast<size_t>(bytes)});
    }));
    step->todo.mirror = shared_->held.get() + input.offset + offset;
    step->todo.upload_end = bytes;
    return Submit(std::move(step));
  }
  return attempt;
}

Pipeline::Attempt Pipeline::StartPrepack() {
  if (!plan().needs_prepack() || started_ > 0) return Attempt::kNoneLeft;
  auto step = NewKernelStep();
  if (step == nullptr) return Attempt::kNeedsSlot;
  step->todo.download_end = step->todo.upload_end;
  step->todo.bind = [shared = shared_.get()](uint8_t* mirror) {
    return shared->plan.PrepackTask(mirror, shared->held.get());
  };
  return Submit(std::move(step));
}

Pipeline::Attempt Pipeline::StartTile() {
  const int64_t tile = started_;
  if (tile == plan().tiles()) return Attempt::kNoneLeft;
  const auto& inputs = plan().inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].held && inbox_.available(i) < plan().ExtentOf(inputs[i], tile).bytes) {
      return Attempt::kNeedsInput;
    }
  }
  auto step = NewKernelStep();
  if (step == nullptr) return Attempt::kNeedsSlot;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].held) continue;
    inbox_.Take(i, plan().ExtentOf(inputs[i], tile).bytes, step->todo.slot + inputs[i].offset);
  }
  for (const Plan::Place& output : plan().outputs()) {
    if (output.held) continue;
    step->yields.push_back({&output.part, plan().ExtentOf(output, tile), output.offset});
  }
  step->tile = tile;
  step->todo.download_end = plan().slot_end();
  step->todo.scratch = plan().Scratch(tile, shared_->held.get());
  step->todo.bind = [shared = shared_.get(), tile](uint8_t* mirror) {
    return shared->plan.TileTask(tile, mirror, shared->held.get());
  };
  return Submit(std::move(step));
}

Pipeline::Attempt Pipeline::StartFetch() {
  for (size_t i = 0; i < plan().outputs().size(); ++i) {
    const Plan::Place& output = plan().outputs()[i];
    const int64_t bytes = std::min(slot_bytes_, output.bytes - fetched_[i]);
    if (!output.held || bytes == 0) continue;
    auto step = NewStep();
    if (step == nullptr) return Attempt::kNeedsSlot;
    step->todo.mirror = shared_->held.get() + output.offset + fetched_[i];
    step->todo.download_end = bytes;
    step->yields.push_back({&output.part, {fetched_[i], bytes}, 0});
    fetched_[i] += bytes;
    return Submit(std::move(step));
  }
  return Attempt::kNoneLeft;
}

std::shared_ptr<Pipeline::Step> Pipeline::NewStep() {
  SlotPool::Slot slot = lease_->TryTake();
  return slot == nullptr ? nullptr : std::make_shared<Step>(shared_, std::move(slot));
}

std::shared_ptr<Pipeline::Step> Pipeline::NewKernelStep() {
  auto step = NewStep();
  if (step == nullptr) return nullptr;
  std::copy(plan().tables().begin(), plan().tables().end(), step->todo.slot);
  format::StoreAligned(step->todo.slot + plan().fault_offset(), format::Fault());
  step->todo.download_begin = plan().fault_offset();
  step->todo.upload_end = plan().fault_offset() + static_cast<int64_t>(sizeof(format::Fault));
  return step;
}

Pipeline::Attempt Pipeline::Submit(std::shared_ptr<Step> step) {
  ++started_;
  in_flight_.push_back(step);
  device_.Submit(std::move(step));
  return Attempt::kStarted;
}

absl::Status Pipeline::Retire(Step& step, std::vector<Output>& outputs) {
  const SlotPool::Slot slot = step.TakeSlot();
  QUANTD_RETURN_IF_ERROR(step.result().status());
  phases_ += *step.result();
  if (step.todo.bind) {
    const auto fault = format::LoadAligned<format::Fault>(slot.get() + plan().fault_offset());
    if (fault.any()) return Explain(fault, plan(), step.tile);
  }
  for (const Step::Yield& yield : step.yields) {
    std::span<const uint8_t> bytes(slot.get() + yield.slot_offset, yield.extent.bytes);
    if (yield.part->ragged) bytes = TrimRagged(bytes);
    if (!bytes.empty()) outputs.push_back({yield.part->name, yield.extent.offset, bytes, slot});
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
