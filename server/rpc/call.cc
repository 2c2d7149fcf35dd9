#include "server/rpc/call.h"

#include "common/status.h"
#include "server/rpc/session.h"

namespace quantd::server {
namespace {

// How often a waiting call looks at its clocks.
constexpr std::chrono::milliseconds kTick(100);
// A client that moves less than this in a stall timeout has stalled.
constexpr int64_t kLeastProgress = 64 << 10;
// The stall timeout is divided by this while others wait for the pool.
constexpr int kCrowdedDivisor = 6;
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
    NoteProgress(awaited);
    if (auto message = stream_.TakeMessage()) {
      if (session.idle() && host_.draining) return absl::UnavailableError("the server is stopping");
      const bool was_idle = session.idle();
      QUANTD_RETURN_IF_ERROR(session.Receive(*message));
      if (was_idle && !session.idle()) NoteProgress(false);
    }
    QUANTD_RETURN_IF_ERROR(session.Advance());
    if (!stream_.writing()) {
      if (const auto reply = session.TakeReply()) stream_.Write(*reply);
    }
    // After the write, which is what the client waits for.
    if (const auto finished = session.TakeFinished()) {
      recorder.Record(std::string(finished->rpc), finished->report);
      ++operations_;
      NoteProgress(false);
    }
    if (session.wants_input()) {
      if (stream_.input_ended()) return session.Close();
      stream_.RequestRead();
    }
    if (Clock::now() >= session.deadline()) {
      return absl::DeadlineExceededError("the operation's deadline has passed");
    }
    awaited = stream_.writing() || session.wants_input();
    if (awaited) {
      QUANTD_RETURN_IF_ERROR(session.idle() && !stream_.writing() ? CheckIdle() : CheckStall());
    }
    // A caller of matmuls usually follows one with the next.
    const bool eager =
        rpc_ == MatmulOp::kRpc && session.idle() && Waited() < absl::Microseconds(100);
    stream_.Wait(std::min(session.deadline(), Clock::now() + kTick), eager);
  }
  return absl::CancelledError("the call was cancelled");
}

void Call::NoteProgress(bool awaited) {
  if (awaited && stream_.progress() - progress_ < kLeastProgress) return;
  progress_ = stream_.progress();
  since_ = Clock::now();
}

absl::Status Call::CheckIdle() const {
  // A client that has had its last reply gets a moment to close the stream itself.
  if (host_.draining && Waited() >= absl::FromChrono(kTick)) {
    return absl::UnavailableError("the server is stopping");
  }
  if (Waited() < host_.options.idle_timeout) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the stream was idle for ",
                                             absl::FormatDuration(host_.options.idle_timeout),
                                             " (--idle_timeout)"));
}

absl::Status Call::CheckStall() const {
  // The first test spares the pool's lock.
  if (Waited() < host_.options.stall_timeout / kCrowdedDivisor || Waited() < StallTimeout()) {
    return absl::OkStatus();
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "the client stalled: it ", stream_.writing() ? "read no reply" : "sent too little", " for ",
      absl::FormatDuration(absl::Trunc(Waited(), absl::Milliseconds(100))), " (--stall_timeout)",
      stream_.writing() ? "; a client must read while it writes" : ""));
}

absl::Duration Call::StallTimeout() const {
  return host_.options.stall_timeout /
         (host_.engine.pool().stats().waiting > 0 ? kCrowdedDivisor : 1);
}

// The status queues behind the reply being written. A client that writes everything before it
// reads gets to both only if its input is taken, so that is read and dropped.
absl::StatusCode Call::Finish(const absl::Status& status) {
  const Clock::time_point start = Clock::now();
  for (NoteProgress(false); stream_.writing(); stream_.Wait(Clock::now() + kTick)) {
    stream_.TakeMessage();
    stream_.RequestRead();
    NoteProgress(true);
    if (std::max(Waited(), absl::FromChrono(Clock::now() - start) / kMaxDiscardTimeouts) >=
        StallTimeout()) {
      stream_.context()->TryCancel();
      stream_.Finish(status);
      return status.ok() ? absl::StatusCode::kDeadlineExceeded : status.code();
    }
  }
  return stream_.Finish(status);
}

}  // namespace quantd::server
