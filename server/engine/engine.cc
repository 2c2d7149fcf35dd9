#include "server/engine/engine.h"

#include <algorithm>

#include "common/status.h"
#include "server/engine/pipeline.h"
#include "server/engine/upload.h"

namespace quantd::server {
namespace {

absl::Status CheckRuns(const Method& method, const Device& device) {
  const std::string lack = device.driver().sizer().Lacks(method);
  if (lack.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("on ", device.properties().id, ", the method ",
                                                    std::string(Name(method)), " needs ", lack));
}

}  // namespace

absl::Status Engine::Check(const EngineOptions& options, int64_t host_memory_bytes) {
  // The largest constants and the padding between parts take about a quarter of the least slot.
  constexpr int64_t kLeastSlot = 64 << 10;
  const BackendOptions& backend = options.backend;
  if (backend.slot_bytes < kLeastSlot || backend.slot_bytes % 1024 != 0) {
    return Invalid("--slot_kib is ", backend.slot_bytes / 1024, "; it must be at least 64");
  }
  if (backend.pool_bytes < backend.slot_bytes) {
    return Invalid("--pool_mib is ", backend.pool_bytes >> 20, ", which is less than one slot");
  }
  if (backend.pool_bytes >= host_memory_bytes) {
    return Invalid("--pool_mib is ", backend.pool_bytes >> 20, ", but this process may use only ",
                   host_memory_bytes >> 20, " MiB (its cgroup's limit, or the machine's memory)");
  }
  if (options.max_tensor_bytes <= 0) return Invalid("--max_tensor_mib must not be 0");
  if (backend.streams < 1 || backend.streams > 64) {
    return Invalid("--streams is ", backend.streams, "; it must be from 1 to 64");
  }
  if (backend.cpu_threads < 0 || backend.cpu_threads > 1024) {
    return Invalid("--cpu_threads is ", backend.cpu_threads, "; it must be from 0 to 1024");
  }
  return absl::OkStatus();
}

Engine::Engine(std::shared_ptr<uint8_t> pool_memory, const EngineOptions& options)
    : options_(options),
      reorder_(std::make_shared<Budget>(options.reorder_bytes)),
      pool_(std::make_shared<SlotPool>(std::move(pool_memory),
                                       options.backend.pool_bytes / options.backend.slot_bytes,
                                       options.backend.slot_bytes, options.max_queue, reorder_)) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Backend backend,
                                                       const EngineOptions& options,
                                                       const Device::LossHandler& on_loss) {
  std::unique_ptr<Engine> engine(new Engine(std::move(backend.pool_memory), options));
  for (auto& driver : backend.drivers) {
    Device& device = *engine->devices_.emplace_back(
        std::make_unique<Device>(std::move(driver), options.device_memory_bytes, on_loss));
    QUANTD_ASSIGN_OR_RETURN(engine->express_.emplace_back(),
                            Express::Create(device, options.backend.slot_bytes));
  }
  engine->weights_ = std::make_unique<WeightStore>(engine->devices_, options.weights_bytes);
  for (size_t i = 0; i < engine->devices_.size(); ++i) {
    // Half of what the weights leave.
    engine->advances_.emplace_back(
        (engine->devices_[i]->memory().limit() - engine->weights_->budget(i).limit()) / 2);
  }
  engine->regions_ = std::make_unique<Regions>(engine->devices_, options.shared_memory_bytes,
                                               options.shared_allocations);
  return engine;
}

// Jobs hold weights and regions, which need their stores and their drivers to the last.
Engine::~Engine() {
  express_.clear();
  for (const auto& device : devices_) device->Stop();
}

bool Engine::in_service() const {
  return std::any_of(devices_.begin(), devices_.end(),
                     [](const auto& device) { return device->in_service(); });
}

Engine::Started Engine::Start(const Request& request, Caller caller,
                              std::shared_ptr<const Weights>& kept) {
  QUANTD_RETURN_IF_ERROR(caller.CheckWanted(false));
  caller.origin = request.origin;
  if (const auto* put = std::get_if<PutWeightsOp>(&request.op)) {
    kept = nullptr;
    return StartPut(*put, {{put->weights}}, request, caller, kept);
  }
  if (const auto* put = std::get_if<PutBlockOp>(&request.op)) {
    kept = nullptr;
    return StartPut(*put, put->block, request, caller, kept);
  }
  const auto earlier = std::exchange(kept, nullptr);
  if (const auto* matmul = std::get_if<ResidentMatmulOp>(&request.op)) {
    return StartResident(*matmul, request, caller);
  }
  if (const auto* apply = std::get_if<ApplyOp>(&request.op)) {
    return StartResident(*apply, request, caller);
  }
  return StartPlain(std::get<Operation>(request.op), request, caller);
}

Engine::Started Engine::StartPlain(const Operation& operation, const Request& request,
                                   Caller& caller) {
  QUANTD_ASSIGN_OR_RETURN(const Program program, Checked([&] { return Program(operation); }));
  const Signature signature = program.operands().signature();
  QUANTD_RETURN_IF_ERROR(Admit(signature, program.operands(), request, caller));
  return Place(
      caller, [&](size_t device) { return devices_[device]->load().used(); },
      [&](size_t device) { return StartPipeline(device, program, signature, caller, nullptr); });
}

template <class Put>
Engine::Started Engine::StartPut(const Put& op, const ResidentInfo& info, const Request& request,
                                 Caller& caller, std::shared_ptr<const Weights>& kept) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          Checked([&] { return ops::WireSignature(op); }));
  // The parts that come back are hashed on their way, so only inputs can be shared.
  QUANTD_RETURN_IF_ERROR(Admit({signature.inputs, {}}, ops::Describe(op), request, caller));
  const auto start = [&](size_t number) -> Started {
    Device& device = *devices_[number];
    QUANTD_RETURN_IF_ERROR(CheckRuns(MethodOf(request), device));
    QUANTD_ASSIGN_OR_RETURN(auto lease, pool_->Join(caller.waker));
    QUANTD_ASSIGN_OR_RETURN(const std::shared_ptr<Weights> weights,
                            weights_->Prepare(number, {info, device.driver().sizer()}));
    Plan plan({op, weights->layout}, pool_->slot_bytes(), device.driver().sizer(), caller.shared);
    Room room(TermsFor(number), plan.held_bytes(), weights);
    // Only what can never fit is refused now, since these may turn out to be resident already.
    if (room.bytes() > device.memory().limit()) return device.Refusal(room.bytes());
    Report report = ReportFor(plan.program(), signature, device.properties().id);
    return std::make_unique<Upload>(
        std::move(plan), std::move(report), std::move(caller), weights,
        Pipeline::Resources{device, std::move(room), weights, std::move(lease), pool_->slot_bytes(),
                            *reorder_},
        *weights_, kept);
  };
  const auto load = [&](size_t device) {
    const Budget& budget = weights_->budget(device);
    const WeightsLayout layout(info, devices_[device]->driver().sizer());
    const bool fits = weights_->CouldFit(device, budget, layout.bytes) &&
                      weights_->CouldFit(device, devices_[device]->memory(), layout.bytes);
    return fits ? budget.used() : INT64_MAX;
  };
  return Place(caller, load, start);
}

template <class Op>
Engine::Started Engine::StartResident(const Op& op, const Request& request, Caller& caller) {
  std::shared_ptr<const Weights> weights = weights_->Find(op.handle);
  if (weights == nullptr) {
    if (op.report_missing) return nullptr;
    return absl::NotFoundError(
        absl::StrCat("handle ", Quoted(op.handle), " names no weights here; put them again"));
  }
  QUANTD_ASSIGN_OR_RETURN(Program program, Checked([&] { return Program(op, weights->layout); }));
  const Signature signature = program.operands().signature();
  QUANTD_RETURN_IF_ERROR(Admit(signature, program.operands(), request, caller));
  Express& express = *express_[weights->device];
  if (caller.shared.device.value_or(weights->device) != weights->device) {
    return absl::FailedPreconditionError("options.shared: the weights are on another GPU");
  }
  if (caller.shared.device || !express.Takes(program)) {
    return StartPipeline(weights->device, program, signature, caller, weights);
  }
  return express.Start(std::move(program), signature, std::move(weights), std::move(caller),
                       *reorder_);
}

Engine::Started Engine::StartPipeline(size_t number, const Program& program,
                                      const Signature& signature, Caller& caller,
                                      const std::shared_ptr<const Weights>& weights) {
  Device& device = *devices_[number];
  QUANTD_RETURN_IF_ERROR(CheckRuns(program.method(), device));
  QUANTD_ASSIGN_OR_RETURN(auto lease, pool_->Join(caller.waker));
  Plan plan(program, pool_->slot_bytes(), device.driver().sizer(), caller.shared);
  Room room(TermsFor(number), plan.held_bytes());
  QUANTD_RETURN_IF_ERROR(weights_->CheckAllocate(number, room.bytes()));
  return std::make_unique<Pipeline>(
      std::move(plan), ReportFor(program, signature, device.properties().id), std::move(caller),
      Pipeline::Resources{device, std::move(room), weights, std::move(lease), pool_->slot_bytes(),
                          *reorder_});
}

Room::Terms Engine::TermsFor(size_t device) {
  return {*weights_,         *devices_[device],   device,
          advances_[device], pool_->slot_bytes(), options_.earnest_bytes};
}

absl::Status Engine::Admit(const Signature& signature, const ops::Operands& operands,
                           const Request& request, Caller& caller) const {
  for (const auto* parts : {&signature.inputs, &signature.outputs}) {
    for (const Part& part : *parts) {
      if (part.bytes() <= options_.max_tensor_bytes) continue;
      return Invalid("part '", part.name, "' has ", part.bytes(), " bytes; the limit is ",
                     options_.max_tensor_bytes, " (--max_tensor_mib)");
    }
  }
  QUANTD_ASSIGN_OR_RETURN(caller.shared, regions_->Resolve(request.shared, signature));
  for (const ops::Operand& input : operands.inputs) {
    if (input.checked && caller.shared.Find(input.part.name).owner != nullptr) {
      return Invalid("options.shared: part '", input.part.name,
                     "' is checked on the host, so it cannot lie in device memory");
    }
  }
  return absl::OkStatus();
}

Engine::Started Engine::Place(const Caller& caller, const std::function<int64_t(size_t)>& load,
                              const std::function<Started(size_t)>& start) {
  // Loads change while this sorts, so they are read once. Equal devices take turns.
  std::vector<std::pair<int64_t, size_t>> order;
  const size_t first = turn_++;
  for (size_t i = 0; i < devices_.size(); ++i) {
    const size_t device = (first + i) % devices_.size();
    if (caller.shared.device.value_or(device) != device) continue;
    if (devices_[device]->in_service()) order.emplace_back(load(device), device);
  }
  std::stable_sort(order.begin(), order.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  absl::Status refusal;
  for (const auto& choice : order) {
    Started started = start(choice.second);
    if (started.ok()) return started;
    if (refusal.ok() || IsPermanent(refusal)) refusal = started.status();
  }
  if (refusal.ok() && in_service()) {
    return absl::FailedPreconditionError("options.shared: that GPU is out of service");
  }
  return refusal.ok() ? absl::UnavailableError("every device is out of service") : refusal;
}

}  // namespace quantd::server
