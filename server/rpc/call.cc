#include "server/rpc/call.h"

#include "common/status.h"

namespace quantd::server {
namespace {

// For a client that has had a reply to send its next operation, or to close the stream.
constexpr absl::Duration kMoment = absl::Milliseconds(100);
// In stall timeouts: how long a failed call's input is dropped while it keeps coming.
constexpr int kMaxDiscardTimeouts = 20;

}  // namespace

absl::Status Call::Serve() {
  try {
    return Loop();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of host memory");
  }
}

absl::Status Call::Loop() {
  Session session(rpc_, host_.engine, {stream_.waker(), stream_.deadline()});
  Metrics::Recorder recorder(host_.metrics);
  bool awaited = true;
  while (!stream_.broken()) {
    ticket_.seat->spare_from = Seat::kNever;
    if (ticket_.seat->displaced) {
      return absl::UnavailableError("the stream was unused, and gave way to another (--max_calls)");
    }
    awaited ? patience_.Note(stream_.progress()) : Restart();
    if (auto message = stream_.TakeMessage()) QUANTD_RETURN_IF_ERROR(Receive(session, *message));
    QUANTD_RETURN_IF_ERROR(session.Advance());
    if (!stream_.writing()) {
      if (const auto reply = session.TakeReply()) stream_.Write(*reply);
    }
    // After the write, which is what the client waits for.
    if (const auto finished = session.TakeFinished()) {
      recorder.Record(std::string(finished->rpc), finished->report);
      ++operations_;
      Restart();
    }
    if (session.wants_input()) {
      if (stream_.input_ended()) return session.Close();
      stream_.RequestRead();
    }
    if (Clock::now() >= session.deadline()) {
      return absl::DeadlineExceededError("the operation's deadline has passed");
    }
    Clock::time_point until = Clock::time_point::max();
    awaited = stream_.writing() || session.wants_input();
    if (awaited) {
      const bool idle = session.idle() && !stream_.writing();
      QUANTD_ASSIGN_OR_RETURN(
          until, idle ? AwaitIdle(session.holds_memory()) : AwaitStalled(session.holds_memory()));
    }
    // A caller that keeps its stream usually follows one operation with the next.
    const bool kept = rpc_ == MatmulOp::kRpc || rpc_ == ApplyOp::kRpc || operations_ > 1;
    const bool eager = kept && session.idle() && patience_.waited() < absl::Microseconds(100);
    stream_.Wait(std::min(session.deadline(), until), eager);
  }
  return absl::CancelledError("the call was cancelled");
}

absl::Status Call::Receive(Session& session, grpc::ByteBuffer& message) {
  if (!session.idle()) return session.Receive(message);
  if (host_.draining) return absl::UnavailableError("the server is stopping");
  // Not UNAUTHENTICATED, since the client may have a newer token for its next stream.
  if (!ticket_.pass.valid()) {
    return absl::UnavailableError("the bearer token that opened this stream is no longer valid");
  }
  QUANTD_RETURN_IF_ERROR(session.Receive(message));
  if (!session.idle()) Restart();
  return absl::OkStatus();
}

// Well within the five seconds for which a client that has been refused keeps trying.
absl::Duration Call::short_timeout() const {
  return std::min(host_.options.stall_timeout / 6, absl::Seconds(3));
}

bool Call::InTheWay(bool holds_memory) const {
  // The first test spares the pool's lock.
  return patience_.waited() >= short_timeout() &&
         ((holds_memory && host_.engine.weights().short_of_memory()) ||
          (stream_.writing() && host_.engine.pool().stats().clogged));
}

absl::StatusOr<Clock::time_point> Call::AwaitIdle(bool holds_memory) {
  const absl::Duration waited = patience_.waited();
  const absl::Duration limit = host_.options.idle_timeout;
  if (host_.draining && waited >= kMoment) return absl::UnavailableError("the server is stopping");
  if (waited >= limit) {
    return absl::UnavailableError(
        absl::StrCat("the stream was idle for ", absl::FormatDuration(limit), " (--idle_timeout)"));
  }
  if (InTheWay(holds_memory)) {
    return absl::UnavailableError(
        "the stream was idle, and kept weights that others need room for");
  }
  ticket_.seat->spare_from = After(patience_.since(), kMoment);
  return patience_.NextLook(holds_memory ? std::min(limit - waited, short_timeout() / 3)
                                         : limit - waited);
}

absl::StatusOr<Clock::time_point> Call::AwaitStalled(bool holds_memory) {
  const absl::Duration waited = patience_.waited();
  if (waited >= host_.options.stall_timeout || InTheWay(holds_memory)) {
    return absl::DeadlineExceededError(absl::StrCat(
        "the client stalled: it ", stream_.writing() ? "read no reply" : "sent too little", " for ",
        absl::FormatDuration(absl::Trunc(waited, absl::Milliseconds(100))), " (--stall_timeout)",
        stream_.writing() ? "; a client must read while it writes" : ""));
  }
  if (waited >= short_timeout()) ticket_.seat->spare_from = patience_.since();
  return patience_.NextLook(short_timeout() / 6);
}

// The status queues behind the reply being written. A client that writes everything before it
// reads gets to both only if its input is taken, so that is read and dropped.
absl::StatusCode Call::Finish(const absl::Status& status) {
  ticket_.seat->spare_from = Seat::kNever;
  const Clock::time_point start = Clock::now();
  for (Restart(); stream_.writing(); stream_.Wait(patience_.NextLook(short_timeout() / 6))) {
    stream_.TakeMessage();
    stream_.RequestRead();
    patience_.Note(stream_.progress());
    const absl::Duration spent = absl::FromChrono(Clock::now() - start);
    if (std::max(patience_.waited(), spent / kMaxDiscardTimeouts) >= host_.options.stall_timeout ||
        InTheWay(false) || (ticket_.seat->displaced && patience_.waited() >= kMoment)) {
      stream_.context()->TryCancel();
      End(status);
      return status.ok() ? absl::StatusCode::kDeadlineExceeded : status.code();
    }
  }
  return End(status);
}

// Not even a cancel ends a write that lies in the socket of a frozen client. Every other call on
// that connection is stuck behind it too.
absl::StatusCode Call::End(const absl::Status& status) {
  Restart();
  return stream_.Finish(status, [&] {
    patience_.Note(stream_.progress());
    if (patience_.waited() >= short_timeout()) ticket_.seat->spare_from = patience_.since();
    if (patience_.waited() >= std::max(host_.options.stall_timeout, absl::Seconds(1)) &&
        ticket_.link != nullptr) {
      ticket_.link->HangUp();
    }
    return patience_.NextLook(absl::Seconds(1));
  });
}

}  // namespace quantd::server
