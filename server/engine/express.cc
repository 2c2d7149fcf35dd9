#include "server/engine/express.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/cords.h"
#include "common/status.h"
#include "server/runtime/fault.h"
#include "server/runtime/offsets.h"

namespace quantd::server {
namespace {

// Input and output of one operation. A larger one would hold up the others for too long.
constexpr int64_t kMostBytes = 1 << 20;
constexpr int64_t kScratchSlots = 4;

// The slot for so many units: each input, a format::Fault, and each output.
struct SlotLayout {
  SlotLayout(const ops::Operands& operands, int64_t units) {
    const auto place = [&](const std::vector<ops::Operand>& list) {
      std::vector<int64_t> offsets;
      offsets.reserve(list.size());
      for (const auto& [part, role, checked] : list) {
        const bool streamed = role == ops::Role::kStreamed;
        offsets.push_back(Append(end, streamed ? part.unit_bytes * units : part.bytes()));
      }
      return offsets;
    };
    inputs = place(operands.inputs);
    fault = Append(end, sizeof(format::Fault));
    outputs = place(operands.outputs);
  }

  ops::Bindings Bind(const ops::Operands& operands, uint8_t* mirror) const {
    ops::Bindings at;
    for (size_t i = 0; i < inputs.size(); ++i) {
      at.Set(operands.inputs[i].part.name, mirror + inputs[i]);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      at.Set(operands.outputs[i].part.name, mirror + outputs[i]);
    }
    return at;
  }

  int64_t end = 0;
  std::vector<int64_t> inputs;
  int64_t fault = 0;
  std::vector<int64_t> outputs;
};

}  // namespace

struct Express::Job {
  Job(Program the_program, std::shared_ptr<const Weights> the_weights, Caller the_caller)
      : weights(std::move(the_weights)),
        program(std::move(the_program)),
        caller(std::move(the_caller)) {}

  int64_t units() const { return program.operands().units; }

  // Takes its share of each output, and moves `next` past it.
  void Deliver(const uint8_t* slot, std::vector<int64_t>& next) {
    for (size_t i = 0; i < next.size(); ++i) {
      const Part& part = program.operands().outputs[i].part;
      const int64_t size = part.bytes();
      const uint8_t* bytes = slot + std::exchange(next[i], next[i] + size);
      if (uint8_t* target = caller.shared.Find(part.name).start.get()) {
        std::memcpy(target, bytes, size);
        continue;
      }
      // Apart from the job, which would keep the weights for as long as the reply waits.
      const auto copy = std::make_shared<std::vector<uint8_t>>(bytes, bytes + size);
      outputs.push_back({part.name, 0, *copy, {copy, copy->data()}, false});
    }
  }

  std::shared_ptr<const Weights> weights;
  Program program;
  Caller caller;
  std::vector<absl::Cord> inputs;
  Clock::time_point since;
  std::atomic<bool> abandoned = false;

  std::atomic<bool> finished = false;
  absl::StatusOr<Phases> result;
  std::vector<Output> outputs;
  int batch_size = 1;
};

class Express::Ticket : public Execution {
 public:
  Ticket(Express& express, const std::shared_ptr<Job>& job, const Signature& signature,
         Budget& reorder)
      : Execution(ReportFor(job->program, signature, express.device_.properties().id),
                  Inbox(signature.inputs, job->caller.shared, kMostBytes, reorder)),
        express_(express),
        job_(job) {}
  ~Ticket() override { job_->abandoned = true; }

  absl::StatusOr<State> Advance(std::vector<Output>& outputs) override {
    if (!inbox().complete()) return State::kNeedsInput;
    if (!std::exchange(submitted_, true)) {
      job_->inputs = inbox().TakeAll();
      express_.Submit(job_);
    }
    if (!job_->finished.load(std::memory_order_acquire)) {
      QUANTD_RETURN_IF_ERROR(express_.device_.CheckInService());
      return State::kWorking;
    }
    QUANTD_RETURN_IF_ERROR(job_->result.status());
    report().phases = *job_->result;
    report().batch_size = job_->batch_size;
    std::ranges::move(job_->outputs, std::back_inserter(outputs));
    return State::kDone;
  }

  bool holds_memory() const override { return true; }

 private:
  Express& express_;
  std::shared_ptr<Job> job_;
  bool submitted_ = false;
};

absl::StatusOr<std::unique_ptr<Express>> Express::Create(Device& device, int64_t slot_bytes) {
  std::unique_ptr<Express> express(new Express(device, slot_bytes));
  QUANTD_ASSIGN_OR_RETURN(express->slot_, device.driver().AllocateHost(slot_bytes));
  QUANTD_ASSIGN_OR_RETURN(express->scratch_, device.driver().Allocate(kScratchSlots * slot_bytes));
  express->worker_ = std::thread(&Express::Serve, express.get());
  return express;
}

Express::~Express() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  ready_.notify_one();
  if (worker_.joinable()) worker_.join();
}

int64_t Express::waiting() const {
  const Lock lock(mutex_);
  return std::ssize(queue_);
}

bool Express::Takes(const Program& program) const {
  int64_t streamed = 0;
  for (const auto* list : {&program.operands().inputs, &program.operands().outputs}) {
    for (const auto& [part, role, checked] : *list) {
      const int64_t bytes = part.bytes();
      // The pipeline has the code for these.
      if (bytes == 0 || checked || part.ragged) return false;
      if (role == ops::Role::kStreamed) streamed += bytes;
    }
  }
  return streamed <= kMostBytes && program.WorkspaceBytes(device_.driver().sizer()) == 0 &&
         Fits(program, program.operands().units);
}

bool Express::Fits(const Program& program, int64_t units) const {
  return SlotLayout(program.operands(), units).end <= slot_bytes_ &&
         program.ScratchBytes(device_.driver().sizer(), {0, units}) <= kScratchSlots * slot_bytes_;
}

std::unique_ptr<Execution> Express::Start(Program program, const Signature& signature,
                                          std::shared_ptr<const Weights> weights, Caller caller,
                                          Budget& reorder) {
  const auto job = std::make_shared<Job>(std::move(program), std::move(weights), std::move(caller));
  return std::make_unique<Ticket>(*this, job, signature, reorder);
}

void Express::Submit(const std::shared_ptr<Job>& job) {
  job->since = Clock::now();
  Lock lock(mutex_);
  if (busy_ || !queue_.empty()) {
    queue_.push_back(job);
    return;
  }
  busy_ = true;
  lock.Release();
  Run({job});
  job->finished = true;
  lock.Reacquire();
  busy_ = false;
  if (!queue_.empty() || stopping_) ready_.notify_one();
}

void Express::Serve() {
  Lock lock(mutex_);
  while (true) {
    while (busy_ || (queue_.empty() && !stopping_)) ready_.wait(lock);
    if (queue_.empty()) return;
    Batch batch = TakeBatch();
    busy_ = true;
    lock.Release();
    Run(batch);
    for (const auto& job : batch) {
      job->finished.store(true, std::memory_order_release);
      job->caller.waker->Wake();
    }
    batch.clear();
    lock.Reacquire();
    busy_ = false;
  }
}

Express::Batch Express::TakeBatch() {
  Batch batch = {queue_.front()};
  const Program& first = batch[0]->program;
  queue_.pop_front();
  int64_t units = batch[0]->units();
  for (auto job = queue_.begin(); job != queue_.end();) {
    if (!first.JoinsWith((*job)->program)) {
      ++job;
    } else if (SlotLayout(first.operands(), units + (*job)->units()).end <= slot_bytes_) {
      units += (*job)->units();
      batch.push_back(*job);
      job = queue_.erase(job);
    } else {
      break;
    }
  }
  return batch;
}

void Express::Run(Batch batch) {
  const Clock::time_point start = Clock::now();
  std::erase_if(batch, [](const auto& job) {
    const absl::Status wanted = job->caller.CheckWanted(job->abandoned);
    if (!wanted.ok()) job->result = wanted;
    return !wanted.ok();
  });
  if (batch.empty()) return;
  const auto run_halves = [&] {
    const auto middle = batch.begin() + std::ssize(batch) / 2;
    Run({batch.begin(), middle});
    Run({middle, batch.end()});
  };
  const Program& first = batch[0]->program;
  int64_t units = 0;
  for (const auto& job : batch) units += job->units();
  if (batch.size() > 1 && !Fits(first, units)) return run_halves();

  const SlotLayout slot(first.operands(), units);
  for (size_t part = 0; part < slot.inputs.size(); ++part) {
    uint8_t* next = slot_.get() + slot.inputs[part];
    for (const auto& job : batch) next = CopyCord(job->inputs[part], next);
  }
  format::StoreAligned(slot_.get() + slot.fault, format::Fault());
  const auto bind = [&](uint8_t* mirror) {
    return first.Tasks({0, units}, {.operands = slot.Bind(first.operands(), mirror),
                                    .weights = batch[0]->weights->memory.get(),
                                    .scratch = scratch_.get()});
  };
  const absl::StatusOr<Phases> phases = device_.ExecuteExpress(
      {.slot = slot_.get(),
       .upload_end = slot.fault + static_cast<int64_t>(sizeof(format::Fault)),
       .download_begin = slot.fault,
       .download_end = slot.end,
       .bind = bind,
       .express = true});

  const auto fault = format::LoadAligned<format::Fault>(slot_.get() + slot.fault);
  if (phases.ok() && fault.any()) {
    // One caller's bad input must not fail the others.
    if (batch.size() > 1) return run_halves();
    batch[0]->result = Invalid(
        Explain(fault, first.operands(), first.WatchedBy(ops::Piece()), batch[0]->caller.origin));
    return;
  }
  std::vector<int64_t> next = slot.outputs;
  for (const auto& job : batch) {
    job->result = phases;
    if (!phases.ok()) continue;
    job->result->queue = std::chrono::duration<double>(start - job->since).count();
    job->batch_size = static_cast<int>(batch.size());
    job->Deliver(slot_.get(), next);
  }
}

}  // namespace quantd::server
