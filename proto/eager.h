#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace quantd::wire {

// Polls for an event that is due within microseconds, and returns whether one came. To fall asleep
// and be woken takes about as long as a small matmul does. Only one thread of a process polls at a
// time, so this never takes a core from work.
inline bool PollBriefly(grpc::CompletionQueue& queue, void** tag, bool* ok) {
  constexpr std::chrono::microseconds kPatience(200);
  static const bool kSpareCores = std::thread::hardware_concurrency() >= 4;
  static std::atomic<bool> taken = false;
  if (!kSpareCores || taken.exchange(true)) return false;
  const auto until = std::chrono::steady_clock::now() + kPatience;
  bool got = false;
  while (!got && std::chrono::steady_clock::now() < until) {
    got = queue.AsyncNext(tag, ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
          grpc::CompletionQueue::GOT_EVENT;
  }
  taken = false;
  return got;
}

}  // namespace quantd::wire
