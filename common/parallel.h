#pragma once

#include <absl/cleanup/cleanup.h>
#include <absl/status/status.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace quantd {

// Calls `task` for 0 to `count` - 1, on this thread and `jobs` - 1 others. After a failure it
// starts no more, and returns the one with the lowest number. An exception is thrown on from here.
// While this thread only waits for the others, it calls `tick` now and then.
inline absl::Status InParallel(size_t count, int jobs,
                               const std::function<absl::Status(size_t)>& task,
                               const std::function<void()>& tick = nullptr) {
  std::atomic<size_t> next = 0;
  std::vector<absl::Status> results(count);
  const auto work = [&] {
    // However one worker ends, there is nothing left for the others to start.
    const absl::Cleanup close = [&] { next = count; };
    for (size_t i = next++; i < count; i = next++) {
      results[i] = task(i);
      if (!results[i].ok()) return;
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < std::min<size_t>(jobs, count); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) {
    while (tick && helper.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      tick();
    }
    helper.get();
  }
  const auto failed = std::ranges::find(results, false, &absl::Status::ok);
  return failed == results.end() ? absl::OkStatus() : *failed;
}

}  // namespace quantd
