#include "client/exchange.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <thread>

#include "common/status.h"
#include "proto/eager.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

// For the server to end a stream that we have closed, so that it counts as a success.
constexpr absl::Duration kFarewell = absl::Milliseconds(100);
// For gRPC to end an operation that has been cancelled or has passed its deadline.
constexpr absl::Duration kGrace = absl::Milliseconds(100);

}  // namespace

void Prepare(grpc::ClientContext& context, const Headers& headers, absl::Time deadline) {
  for (const auto& [name, value] : headers) context.AddMetadata(name, value);
  if (deadline != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline));
}

Exchange::Stream::~Stream() {
  for (bool ok = false; busy();) Next(ok, absl::InfiniteDuration());
}

const bool* Exchange::Stream::Next(bool& ok, absl::Duration time, bool eager) {
  void* tag = nullptr;
  if (!(eager && wire::PollBriefly(queue, &tag, &ok)) &&
      queue.AsyncNext(&tag, &ok, wire::TimeIn(time)) != grpc::CompletionQueue::GOT_EVENT) {
    return nullptr;
  }
  *static_cast<bool*>(tag) = false;
  return static_cast<bool*>(tag);
}

Exchange::Exchange(Watch& watch, Channels::Lease channel, wire::Rpc rpc, const Headers& headers,
                   absl::Time deadline)
    : watch_(watch), channel_(std::move(channel)), rpc_(rpc), opened_(absl::Now()) {
  Prepare(stream_->context, headers, deadline);
  // The headers go with the first message, and StartCall has no event of its own.
  stream_->context.set_initial_metadata_corked(true);
  stream_->call = grpc::GenericStub(channel_->channel)
                      .PrepareCall(&stream_->context, MethodOf(rpc), &stream_->queue);
  stream_->call->StartCall(nullptr);
}

Exchange::~Exchange() {
  if (open()) {
    stream_->writing = true;
    stream_->call->WritesDone(&stream_->writing);
  }
  Finish(absl::Now() + kFarewell).IgnoreError();
  for (bool ok = false; stream_->busy() && stream_->Next(ok, kGrace) != nullptr;) {
  }
  if (!stream_->busy()) return;
  try {
    std::thread([stuck = std::move(stream_)] {}).detach();
    // NOLINTNEXTLINE(bugprone-empty-catch): this thread has waited instead
  } catch (const std::system_error&) {
  }
}

absl::Duration Exchange::age() const { return absl::Now() - opened_; }

bool Exchange::Carries(wire::Rpc rpc) const {
  return rpc == rpc_ || (rpc == MatmulOp::kRpc && rpc_ == ApplyOp::kRpc);
}

absl::StatusOr<Outcome> Exchange::Run(Segment& segment, Payload& payload, const CallOptions& call,
                                      bool last) {
  if (finished_) return absl::UnavailableError("the stream has ended");
  segment.request.timeout = last ? absl::InfiniteDuration() : call.deadline - absl::Now();
  Sender sender(rpc_, segment, payload);
  Receiver receiver(segment, payload);
  bool keep = false;
  const absl::Cleanup close = [&] {
    if (!keep) Finish(absl::InfinitePast()).IgnoreError();
  };
  const std::stop_callback on_stop(call.stop, [this] { Cancel(); });
  Watch::Attempt attempt(watch_, generation(), [this] { Cancel(); });
  QUANTD_ASSIGN_OR_RETURN(const bool ended, Pump(sender, receiver, payload, attempt, call, last));
  const absl::Status status = ended ? Finish(call.deadline) : absl::OkStatus();
  if (!receiver.finished()) QUANTD_RETURN_IF_ERROR(attempt.Explain(status));
  absl::StatusOr<Outcome> outcome = receiver.Finish();
  keep = outcome.ok();
  return outcome;
}

absl::StatusOr<bool> Exchange::Pump(Sender& sender, Receiver& receiver, Payload& payload,
                                    Watch::Attempt& attempt, const CallOptions& call, bool last) {
  // A stream's own deadline comes first, so that the server learns why it ended.
  const absl::Time deadline = call.deadline + (last ? kGrace : absl::ZeroDuration());
  QUANTD_RETURN_IF_ERROR(Write(sender, last));
  Read();
  bool ended = false;
  while (stream_->busy()) {
    if (call.tick) call.tick();
    bool ok = false;
    const bool eager = !last && sender.finished();
    const bool* side = stream_->Next(ok, std::min(deadline - absl::Now(), kGrace), eager);
    if (side == nullptr && cancelled_) return true;
    if (side == nullptr && absl::Now() >= deadline) {
      return absl::DeadlineExceededError("Deadline Exceeded");
    }
    if (side == nullptr) continue;
    if (!ok && side == &stream_->reading) return true;
    ended |= !ok;
    if (!ok) continue;
    if (side == &stream_->reading) {
      grpc::ByteBuffer message;
      message.Swap(&stream_->incoming);
      QUANTD_RETURN_IF_ERROR(receiver.Accept(message));
      if (last || !receiver.finished()) Read();
    } else if (!ended && !sender.finished() && !receiver.finished()) {
      QUANTD_RETURN_IF_ERROR(Write(sender, last));
    }
    payload.Report();
    attempt.Hear();
  }
  return ended;
}

absl::Status Exchange::Write(Sender& sender, bool last) {
  QUANTD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, sender.NextMessage());
  grpc::WriteOptions options;
  if (last && sender.finished()) options.set_last_message();
  stream_->writing = true;
  stream_->call->Write(message, options, &stream_->writing);
  return absl::OkStatus();
}

void Exchange::Read() {
  stream_->reading = true;
  stream_->call->Read(&stream_->incoming, &stream_->reading);
}

void Exchange::Cancel() {
  cancelled_ = true;
  stream_->context.TryCancel();
}

absl::Status Exchange::Finish(absl::Time deadline) {
  if (std::exchange(finished_, true)) return absl::OkStatus();
  if (deadline == absl::InfinitePast()) Cancel();
  stream_->finishing = true;
  stream_->call->Finish(&stream_->status, &stream_->finishing);
  for (bool ok = false; stream_->finishing;) {
    const bool was_cancelled = cancelled_;
    if (stream_->Next(ok, kGrace) != nullptr) continue;
    if (was_cancelled) return absl::CancelledError("the call was cancelled");
    if (absl::Now() >= deadline) Cancel();
  }
  return FromGrpc(stream_->status, stream_->context);
}

}  // namespace quantd::client
