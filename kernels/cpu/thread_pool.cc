#include "kernels/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

namespace quantd::cpu {

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_ready_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain, const Body& body) {
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  Loop loop{&body, count, grain};
  std::unique_lock lock(mutex_);
  open_.push_back(&loop);
  work_ready_.notify_all();
  while (loop.next < count) RunPiece(loop, lock);
  loop_finished_.wait(lock, [&] { return loop.finished == count; });
}

void ThreadPool::RunPiece(Loop& loop, std::unique_lock<std::mutex>& lock) {
  const int64_t begin = loop.next;
  const int64_t end = std::min(begin + loop.grain, loop.count);
  loop.next = end;
  if (end == loop.count) open_.remove(&loop);
  lock.unlock();
  (*loop.body)(begin, end);
  lock.lock();
  loop.finished += end - begin;
  if (loop.finished == loop.count) loop_finished_.notify_all();
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_ready_.wait(lock, [this] { return stopping_ || !open_.empty(); });
    if (stopping_) return;
    RunPiece(*open_.front(), lock);
  }
}

int AvailableCores() {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                      ? CPU_COUNT(&mask)
                      : std::thread::hardware_concurrency();
  // The file reads "max 100000" where there is no quota.
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace quantd::cpu
