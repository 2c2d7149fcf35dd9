#include "client/exchange.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include "common/status.h"
#include "proto/eager.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

// For the server to end a stream that we have closed, so that it counts as a success.
constexpr absl::Duration kFarewell = absl::Milliseconds(100);

}  // namespace

void Prepare(grpc::ClientContext& context, const Headers& headers, absl::Time deadline) {
  for (const auto& [name, value] : headers) context.AddMetadata(name, value);
  if (deadline != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline));
}

Exchange::Exchange(Channels::Lease channel, wire::Rpc rpc, const Headers& headers,
                   absl::Time deadline)
    : channel_(std::move(channel)), rpc_(rpc), opened_(absl::Now()) {
  Prepare(*context_, headers, deadline);
  // The headers go with the first message, and StartCall has no event of its own.
  context_->set_initial_metadata_corked(true);
  stream_ = grpc::GenericStub(*channel_).PrepareCall(
      context_.get(), absl::StrCat("/quantd.v1.Quantizer/", rpc), &queue_);
  stream_->StartCall(nullptr);
}

Exchange::~Exchange() {
  if (!finished_) {
    writing_ = true;
    stream_->WritesDone(&writing_);
    Finish(absl::Now() + kFarewell).IgnoreError();
  }
  queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue_.Next(&tag, &ok)) {
  }
}

absl::Duration Exchange::age() const { return absl::Now() - opened_; }

absl::StatusOr<Outcome> Exchange::Run(Segment& segment, Payload& payload, const CallOptions& call,
                                      bool last) {
  if (finished_) return absl::UnavailableError("the stream has ended");
  segment.request.timeout = last ? absl::InfiniteDuration() : call.deadline - absl::Now();
  Sender sender(rpc_, segment, payload);
  Receiver receiver(segment, payload);
  bool keep = false;
  const absl::Cleanup close = [&] {
    if (keep && !finished_ && sender.Repaid(absl::Seconds(1))) return;
    Finish(absl::InfinitePast()).IgnoreError();
    stream_ = nullptr;
    context_.reset();
  };
  const std::stop_callback on_stop(call.stop, [this] { Cancel(); });
  QUANTD_ASSIGN_OR_RETURN(const bool ended, Pump(sender, receiver, payload, call.deadline, last));
  const absl::Status status = ended ? Finish(call.deadline) : absl::OkStatus();
  if (!receiver.finished()) QUANTD_RETURN_IF_ERROR(status);
  absl::StatusOr<Outcome> outcome = receiver.Finish();
  keep = outcome.ok();
  return outcome;
}

absl::StatusOr<bool> Exchange::Pump(Sender& sender, Receiver& receiver, Payload& payload,
                                    absl::Time deadline, bool last) {
  QUANTD_RETURN_IF_ERROR(Write(sender, last));
  Read();
  bool ended = false;
  while (writing_ || reading_) {
    bool ok = false;
    // A stream's own deadline comes first, so that the server learns why it ended.
    const bool* side =
        Next(ok, last ? absl::InfiniteFuture() : deadline, !last && sender.finished());
    if (side == nullptr) return absl::DeadlineExceededError("Deadline Exceeded");
    ended |= !ok;
    if (!ok) continue;
    if (side == &reading_) {
      grpc::ByteBuffer message;
      message.Swap(&incoming_);
      QUANTD_RETURN_IF_ERROR(receiver.Accept(message));
      if (last || !receiver.finished()) Read();
    } else if (!ended && !sender.finished() && !receiver.finished()) {
      QUANTD_RETURN_IF_ERROR(Write(sender, last));
    }
    payload.Report();
  }
  return ended;
}

absl::Status Exchange::Write(Sender& sender, bool last) {
  QUANTD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, sender.NextMessage());
  grpc::WriteOptions options;
  if (last && sender.finished()) options.set_last_message();
  writing_ = true;
  stream_->Write(message, options, &writing_);
  return absl::OkStatus();
}

void Exchange::Read() {
  reading_ = true;
  stream_->Read(&incoming_, &reading_);
}

const bool* Exchange::Next(bool& ok, absl::Time deadline, bool eager) {
  void* tag = nullptr;
  const gpr_timespec limit = wire::TimeIn(deadline - absl::Now());
  if (!(eager && wire::PollBriefly(queue_, &tag, &ok)) &&
      queue_.AsyncNext(&tag, &ok, limit) != grpc::CompletionQueue::GOT_EVENT) {
    return nullptr;
  }
  *static_cast<bool*>(tag) = false;
  return static_cast<bool*>(tag);
}

void Exchange::Cancel() {
  cancelled_ = true;
  context_->TryCancel();
}

absl::Status Exchange::Finish(absl::Time deadline) {
  if (std::exchange(finished_, true)) return absl::OkStatus();
  if (deadline == absl::InfinitePast()) Cancel();
  grpc::Status status;
  bool finishing = true;
  bool ok = false;
  stream_->Finish(&status, &finishing);
  while (finishing || writing_ || reading_) {
    if (Next(ok, cancelled_ ? absl::InfiniteFuture() : deadline) == nullptr) Cancel();
  }
  return FromGrpc(status, *context_);
}

}  // namespace quantd::client
