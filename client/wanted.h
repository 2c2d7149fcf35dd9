// Waits that a call's deadline or cancellation can end.
#pragma once

#include <absl/time/clock.h>

#include <mutex>

#include "common/status.h"
#include "quantd/client.h"

namespace quantd::client {

// Why the call must end now, if it must.
inline absl::Status CheckWanted(const CallOptions& call) {
  if (call.tick) call.tick();
  if (call.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  if (absl::Now() >= call.deadline) return absl::DeadlineExceededError("Deadline Exceeded");
  return absl::OkStatus();
}

// Waits for the mutex only while the call is wanted.
inline absl::StatusOr<std::unique_lock<std::timed_mutex>> LockFor(std::timed_mutex& mutex,
                                                                  const CallOptions& call) {
  std::unique_lock lock(mutex, std::defer_lock);
  while (!lock.try_lock_for(std::chrono::milliseconds(10))) {
    QUANTD_RETURN_IF_ERROR(CheckWanted(call));
  }
  return lock;
}

}  // namespace quantd::client
