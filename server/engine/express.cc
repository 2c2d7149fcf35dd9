#include "server/engine/express.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/cords.h"
#include "common/status.h"
#include "server/engine/fault.h"
#include "server/engine/offsets.h"

namespace quantd::server {
namespace {

// Input and output of one matmul. A larger one would hold up the others for too long.
constexpr int64_t kMostBytes = 1 << 20;
constexpr int64_t kScratchSlots = 4;

// The slot for `rows` rows: each input, a format::Fault, and y.
struct SlotLayout {
  SlotLayout(const Signature& signature, int64_t rows) {
    for (const Part& part : signature.inputs) {
      inputs.push_back(Append(end, part.unit_bytes > 0 ? part.unit_bytes * rows : part.bytes()));
    }
    fault = Append(end, sizeof(format::Fault));
    y = Append(end, signature.outputs[0].unit_bytes * rows);
  }

  int64_t end = 0;
  std::vector<int64_t> inputs;
  int64_t fault = 0;
  int64_t y = 0;
};

format::Task TaskFor(const Express::Matmul& matmul, int64_t rows, const SlotLayout& slot,
                     uint8_t* mirror) {
  const WeightsLayout& layout = matmul.weights->layout;
  uint8_t* weights = matmul.weights->memory.get();
  std::vector<void*> inputs;
  for (const WeightsLayout::Item& item : layout.items) {
    // The first part on the wire is the bias, if the caller sends its own.
    if (item.part.name != matmul.signature.inputs[0].name) inputs.push_back(weights + item.offset);
  }
  for (const int64_t offset : slot.inputs) inputs.push_back(format::At(mirror, offset));
  void* y = format::At(mirror, slot.y);
  format::Task task =
      format::Bind(matmul.operation, 0, rows, inputs, {&y, 1}, weights + layout.tables_offset);
  std::get<format::MatmulTask>(task).packed = weights + layout.packed_offset;
  return task;
}

bool Alike(const Express::Matmul& a, const Express::Matmul& b) {
  const auto types = [](const Signature& signature) {
    return std::pair(signature.inputs.back().tensor.dtype, signature.outputs[0].tensor.dtype);
  };
  return a.mergeable && b.mergeable && a.weights == b.weights &&
         types(a.signature) == types(b.signature);
}

}  // namespace

struct Express::Job {
  Job(Matmul the_matmul, Caller the_caller)
      : matmul(std::move(the_matmul)), caller(std::move(the_caller)) {}

  int64_t rows() const { return matmul.signature.units; }

  void Deliver(const uint8_t* bytes) {
    const int64_t size = matmul.signature.outputs[0].bytes();
    uint8_t* target = caller.shared.Find("y");
    if (target == nullptr) {
      y.assign(bytes, bytes + size);
    } else {
      std::memcpy(target, bytes, size);
    }
  }

  Matmul matmul;
  Caller caller;
  std::vector<absl::Cord> inputs;
  Clock::time_point since;
  std::atomic<bool> abandoned = false;

  std::atomic<bool> finished = false;
  absl::StatusOr<Phases> result;
  std::vector<uint8_t> y;
  int batch_size = 1;
};

class Express::Ticket : public Execution {
 public:
  Ticket(Express& express, const std::shared_ptr<Job>& job, Budget& reorder)
      : Execution(ReportFor(job->matmul.operation, job->matmul.signature,
                            express.device_.properties().id),
                  Inbox(job->matmul.signature.inputs, job->caller.shared, kMostBytes, reorder)),
        express_(express),
        job_(job) {}
  ~Ticket() override { job_->abandoned = true; }

  absl::StatusOr<State> Advance(std::vector<Output>& outputs) override {
    if (!inbox().complete()) return State::kNeedsInput;
    if (!std::exchange(submitted_, true)) {
      job_->inputs = inbox().TakeAll();
      express_.Submit(job_);
    }
    if (!job_->finished.load(std::memory_order_acquire)) return State::kWorking;
    QUANTD_RETURN_IF_ERROR(job_->result.status());
    report().phases = *job_->result;
    report().batch_size = job_->batch_size;
    if (!job_->y.empty()) {
      // Apart from the job, which would keep the weights for as long as the reply waits.
      const auto y = std::make_shared<std::vector<uint8_t>>(std::move(job_->y));
      outputs.push_back({"y", 0, *y, {y, y->data()}, false});
    }
    return State::kDone;
  }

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
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  ready_.notify_one();
  if (worker_.joinable()) worker_.join();
}

int64_t Express::waiting() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(queue_);
}

bool Express::Takes(const Matmul& matmul) const {
  const int64_t x = matmul.signature.inputs.back().bytes();
  const int64_t y = matmul.signature.outputs[0].bytes();
  return x > 0 && y > 0 && x + y <= kMostBytes && Fits(matmul, matmul.signature.units);
}

bool Express::Fits(const Matmul& matmul, int64_t rows) const {
  const SlotLayout slot(matmul.signature, rows);
  return slot.end <= slot_bytes_ &&
         device_.driver().ScratchBytes(TaskFor(matmul, rows, slot, nullptr)) <=
             kScratchSlots * slot_bytes_;
}

std::unique_ptr<Execution> Express::Start(Matmul matmul, Caller caller, Budget& reorder) {
  return std::make_unique<Ticket>(
      *this, std::make_shared<Job>(std::move(matmul), std::move(caller)), reorder);
}

void Express::Submit(const std::shared_ptr<Job>& job) {
  job->since = Clock::now();
  std::unique_lock lock(mutex_);
  if (busy_ || !queue_.empty()) {
    queue_.push_back(job);
    return;
  }
  busy_ = true;
  lock.unlock();
  Run({job});
  job->finished = true;
  lock.lock();
  busy_ = false;
  if (!queue_.empty() || stopping_) ready_.notify_one();
}

void Express::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    ready_.wait(lock, [this] { return !busy_ && (!queue_.empty() || stopping_); });
    if (queue_.empty()) return;
    Batch batch = TakeBatch();
    busy_ = true;
    lock.unlock();
    Run(batch);
    for (const auto& job : batch) {
      job->finished.store(true, std::memory_order_release);
      job->caller.waker->Wake();
    }
    batch.clear();
    lock.lock();
    busy_ = false;
  }
}

Express::Batch Express::TakeBatch() {
  Batch batch = {queue_.front()};
  const Matmul& first = batch[0]->matmul;
  queue_.pop_front();
  int64_t rows = batch[0]->rows();
  for (auto job = queue_.begin(); job != queue_.end();) {
    if (!Alike(first, (*job)->matmul)) {
      ++job;
    } else if (SlotLayout(first.signature, rows + (*job)->rows()).end <= slot_bytes_) {
      rows += (*job)->rows();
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
  const Matmul& first = batch[0]->matmul;
  int64_t rows = 0;
  for (const auto& job : batch) rows += job->rows();
  if (batch.size() > 1 && !Fits(first, rows)) return run_halves();

  const SlotLayout slot(first.signature, rows);
  for (size_t part = 0; part < slot.inputs.size(); ++part) {
    uint8_t* next = slot_.get() + slot.inputs[part];
    for (const auto& job : batch) next = CopyCord(job->inputs[part], next);
  }
  format::StoreAligned(slot_.get() + slot.fault, format::Fault());
  const absl::StatusOr<Phases> phases = device_.ExecuteExpress(
      {.slot = slot_.get(),
       .upload_end = slot.fault + static_cast<int64_t>(sizeof(format::Fault)),
       .download_begin = slot.fault,
       .download_end = slot.end,
       .bind = [&](uint8_t* mirror) { return TaskFor(first, rows, slot, mirror); },
       .scratch = scratch_.get(),
       .split_phases = false});

  const auto fault = format::LoadAligned<format::Fault>(slot_.get() + slot.fault);
  if (phases.ok() && fault.any()) {
    // One caller's bad input must not fail the others.
    if (batch.size() > 1) return run_halves();
    batch[0]->result = Explain(fault, first.signature.inputs.back(), 0, batch[0]->caller.origin);
    return;
  }
  const uint8_t* y = slot_.get() + slot.y;
  for (const auto& job : batch) {
    job->result = phases;
    if (!phases.ok()) continue;
    job->result->queue = std::chrono::duration<double>(start - job->since).count();
    job->batch_size = static_cast<int>(batch.size());
    job->Deliver(y);
    y += job->matmul.signature.outputs[0].bytes();
  }
}

}  // namespace quantd::server
