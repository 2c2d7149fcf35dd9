#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace quantd::wire {

// Polls for an event that is due shortly, and returns whether one came. To fall asleep and be woken
// takes about as long as a small matmul does, and a model's own work between two calls somewhat
// longer. Only one thread of a process polls at a time. It gives way to any other on its core:
// PyTorch's wait for one another, so to hold up one of them stalls them all.
inline bool PollBriefly(grpc::CompletionQueue& queue, void** tag, bool* ok) {
  static const bool kSpareCores = std::thread::hardware_concurrency() >= 4;
  static std::atomic<bool> taken = false;
  if (!kSpareCores || taken.exchange(true)) return false;
  const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  const auto look = [&] {
    return queue.AsyncNext(tag, ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
           grpc::CompletionQueue::GOT_EVENT;
  };
  bool got = look();
  for (; !got && std::chrono::steady_clock::now() < until; got = look()) std::this_thread::yield();
  taken = false;
  return got;
}

}  // namespace quantd::wire
