#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

namespace quantd::cpu {

// Threads that share loops. Several callers may run loops at once, and each works on its own loop
// too, so a busy pool slows a caller down but never stalls it.
class ThreadPool {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  using Body = std::function<void(int64_t begin, int64_t end)>;

  // Calls `body` on pieces of [0, count) that start at multiples of `grain`, and waits for all.
  void ParallelFor(int64_t count, int64_t grain, const Body& body);

 private:
  struct Loop {
    const Body* body;
    int64_t count;
    int64_t grain;
    int64_t next = 0;
    int64_t finished = 0;
  };

  void RunPiece(Loop& loop, std::unique_lock<std::mutex>& lock);
  void Work();

  // Guards `open_`, `stopping_` and each loop's counts. This layer has no Abseil to say so.
  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable loop_finished_;
  // The loops that still have pieces to hand out.
  std::list<Loop*> open_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

// The cores that this process may use, by its affinity mask and its cgroup's CPU quota.
int AvailableCores();

}  // namespace quantd::cpu
