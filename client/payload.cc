#include "client/payload.h"

#include "common/cords.h"
#include "common/status.h"

namespace quantd::client {

std::map<std::string, ByteView> InputsFor(const TensorView& values, const MethodView& method) {
  std::map<std::string, ByteView> inputs = {{"values", values.data}};
  if (const auto part = method::InputOf(method.method)) inputs[part->name] = method.data;
  return inputs;
}

template <class F>
absl::Status Payload::Guarded(const F& call) {
  const Lock lock(mutex_);
  QUANTD_RETURN_IF_ERROR(failure_);
  try {
    const absl::Status status = call();
    if (!status.ok()) failure_ = Permanent(status);
  } catch (...) {
    failure_ = Permanent(absl::AbortedError("the caller's own code threw"));
    throw;
  }
  return failure_;
}

absl::Status Payload::Open() {
  Lock lock(mutex_);
  for (const Part& part : signature_.inputs) {
    QUANTD_RETURN_IF_ERROR(source_.Open(part));
    progress_.bytes_to_send += part.bytes();
  }
  for (const Part& part : signature_.outputs) {
    QUANTD_RETURN_IF_ERROR(sink_.Open(part));
    progress_.bytes_to_receive += part.bytes();
  }
  lock.Release();
  return call_.cuda_stream ? AwaitGpu() : absl::OkStatus();
}

std::optional<gpu::Allocation> Payload::OnGpu(const void* address) const {
  return call_.cuda_stream ? gpu::Find(address) : std::nullopt;
}

// Outputs count too: earlier work on the stream may still be reading that memory.
absl::Status Payload::AwaitGpu() {
  std::optional<gpu::Allocation> first;
  for (const auto* parts : {&signature_.inputs, &signature_.outputs}) {
    for (const Part& part : *parts) {
      const auto found = OnGpu(Locate({&part, 0, part.bytes()}, parts == &signature_.inputs));
      if (!first) first = found;
      if (found && found->device != first->device) {
        return Invalid("part '", part.name, "' is on GPU ", found->device,
                       ", but another is on GPU ", first->device);
      }
    }
  }
  may_share_gpu_ = first.has_value();
  return first ? gpu::AwaitStream(*first, call_) : absl::OkStatus();
}

Segment Payload::Whole(Request request) const {
  Segment segment{std::move(request)};
  for (const Part& part : signature_.inputs) segment.inputs.push_back({&part, 0, part.bytes()});
  for (const Part& part : signature_.outputs) segment.outputs.push_back({&part, 0, part.bytes()});
  return segment;
}

const uint8_t* Payload::Locate(const Stretch& stretch, bool input) {
  if (stretch.bytes == 0 || stretch.part->ragged) return nullptr;
  if (input) return Borrow(stretch, 0, stretch.bytes);
  const uint8_t* room = nullptr;
  // A failure shows in the Deliver that follows.
  Guarded([&] {
    room = sink_.Receive(*stretch.part, stretch.offset, stretch.bytes);
    return absl::OkStatus();
  }).IgnoreError();
  return room;
}

const uint8_t* Payload::Lend(const Stretch& stretch, int64_t at, int64_t bytes) {
  const uint8_t* lent = Borrow(stretch, at, bytes);
  return OnGpu(lent) ? nullptr : lent;
}

const uint8_t* Payload::Borrow(const Stretch& stretch, int64_t at, int64_t bytes) {
  const uint8_t* lent = nullptr;
  // A failure shows in the Read that follows.
  Guarded([&] {
    lent = source_.Lend(*stretch.part, stretch.offset + at, bytes);
    return absl::OkStatus();
  }).IgnoreError();
  return lent;
}

absl::Status Payload::Read(const Stretch& stretch, int64_t at, MutableByteView out) {
  const uint8_t* lent = call_.cuda_stream ? Borrow(stretch, at, std::ssize(out)) : nullptr;
  if (const auto allocation = OnGpu(lent)) {
    return gpu::Copy(out.data(), lent, out.size(), *allocation, call_);
  }
  return Guarded([&] { return source_.Read(*stretch.part, stretch.offset + at, out); });
}

absl::Status Payload::Deliver(Stretch& stretch, const absl::Cord& elements) {
  const auto bytes = static_cast<int64_t>(elements.size());
  const int64_t offset = stretch.offset + std::exchange(stretch.reached, stretch.reached + bytes);
  uint8_t* room = nullptr;
  QUANTD_RETURN_IF_ERROR(Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    room = sink_.Receive(*stretch.part, offset, bytes);
    progress_.bytes_received += bytes;
    return absl::OkStatus();
  }));
  const std::optional<gpu::Allocation> allocation = OnGpu(room);
  if (room != nullptr && !allocation) {
    CopyCord(elements, room);
    return absl::OkStatus();
  }
  const auto write = [&](ByteView flat) {
    if (allocation) return gpu::Copy(room, flat.data(), flat.size(), *allocation, call_);
    return Guarded([&] { return sink_.Write(*stretch.part, offset, flat); });
  };
  if (const auto flat = elements.TryFlat()) return write(AsBytes(*flat));
  // gRPC's slices end anywhere, even inside an element.
  const auto joined = std::make_unique_for_overwrite<uint8_t[]>(bytes);
  CopyCord(elements, joined.get());
  return write({joined.get(), elements.size()});
}

void Payload::Count(int64_t sent, int64_t received) {
  const Lock lock(mutex_);
  progress_.bytes_sent += sent;
  progress_.bytes_received += received;
}

void Payload::Report() {
  if (!call_.progress) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    call_.progress(progress_);
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status Payload::Warn(const std::string& warning) {
  return Guarded([&] {
    if (call_.warn) call_.warn(warning);
    return absl::OkStatus();
  });
}

}  // namespace quantd::client
