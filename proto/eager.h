#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace quantd::wire {

// How long to poll before sleeping.
using Poll = std::chrono::microseconds;

// Shared parts make large operations brief too, and their callers take longer between them.
constexpr Poll PollFor(bool shares_parts) { return Poll(shares_parts ? 1000 : 200); }

// Polls for an event that is due within microseconds, and returns whether one came. To fall asleep
// and be woken takes about as long as a small matmul does. Only one thread of a process polls at a
// time, so this never takes a core from work.
inline bool PollBriefly(grpc::CompletionQueue& queue, void** tag, bool* ok, Poll patience) {
  static const bool kSpareCores = std::thread::hardware_concurrency() >= 4;
  static std::atomic<bool> taken = false;
  if (patience == Poll::zero() || !kSpareCores || taken.exchange(true)) return false;
  const auto until = std::chrono::steady_clock::now() + patience;
  bool got = false;
  while (!got && std::chrono::steady_clock::now() < until) {
    got = queue.AsyncNext(tag, ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
          grpc::CompletionQueue::GOT_EVENT;
  }
  taken = false;
  return got;
}

}  // namespace quantd::wire
