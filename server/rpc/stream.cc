#include "server/rpc/stream.h"

#include <absl/time/clock.h>

#include <chrono>
#include <string>

#include "common/status.h"
#include "proto/eager.h"
#include "proto/transport.h"

namespace quantd::server {

Stream::Stream()
    : waker_(std::make_shared<Waker>([this] {
        if (alarm_set_.exchange(true)) return;
        alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), Tag(Event::kWoken));
      })) {
  context_.AsyncNotifyWhenDone(Tag(Event::kEnded));
}

Stream::~Stream() {
  waker_->Detach();
  queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue_.Next(&tag, &ok)) {
  }
}

void* Stream::Tag(Event event) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a tag is never dereferenced
  return reinterpret_cast<void*>(static_cast<uintptr_t>(event));
}

void Stream::RequestRead() {
  if (reading_ || has_message_ || input_ended_) return;
  reading_ = true;
  raw_.Read(&incoming_, Tag(Event::kRead));
}

std::optional<grpc::ByteBuffer> Stream::TakeMessage() {
  if (!has_message_) return std::nullopt;
  has_message_ = false;
  std::optional<grpc::ByteBuffer> message(std::in_place);
  message->Swap(&incoming_);
  return message;
}

void Stream::Write(const grpc::ByteBuffer& message) {
  writing_ = true;
  outgoing_bytes_ = static_cast<int64_t>(message.Length());
  raw_.Write(message, Tag(Event::kWritten));
}

Clock::time_point Stream::deadline() const {
  return After(Clock::now(), absl::FromChrono(context_.deadline()) - absl::Now());
}

void Stream::Wait(Clock::time_point until, bool eager) {
  void* tag = nullptr;
  bool ok = false;
  const gpr_timespec limit = wire::TimeIn(absl::FromChrono(until - Clock::now()));
  if (!(eager && wire::PollBriefly(queue_, &tag, &ok)) &&
      queue_.AsyncNext(&tag, &ok, limit) != grpc::CompletionQueue::GOT_EVENT) {
    return;
  }
  switch (static_cast<Event>(reinterpret_cast<uintptr_t>(tag))) {
    case Event::kRead:
      reading_ = false;
      has_message_ = ok;
      input_ended_ = !ok;
      progress_ += static_cast<int64_t>(incoming_.Length());
      break;
    case Event::kWritten:
    case Event::kFinished:
      writing_ = false;
      broken_ |= !ok;
      progress_ += outgoing_bytes_;
      break;
    case Event::kWoken:
      // An exchange, so that this thread sees all that came before a wake that found the flag set.
      alarm_set_.exchange(false);
      break;
    case Event::kEnded:
      ended_ = true;
      broken_ |= context_.IsCancelled();
      break;
  }
}

absl::StatusCode Stream::Finish(const absl::Status& status,
                                const std::function<Clock::time_point()>& meanwhile) {
  while (writing_) Wait(meanwhile());
  writing_ = true;
  if (IsPermanent(status)) context_.AddTrailingMetadata(wire::kPushbackHeader, "-1");
  raw_.Finish(wire::ToGrpc(status), Tag(Event::kFinished));
  while (writing_ || reading_ || !ended_) Wait(meanwhile());
  if (!context_.IsCancelled()) return status.code();
  // The client's timer and this one are rounded apart, and the client's often fires first.
  const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(10);
  return context_.deadline() <= soon ? absl::StatusCode::kDeadlineExceeded
                                     : absl::StatusCode::kCancelled;
}

}  // namespace quantd::server
