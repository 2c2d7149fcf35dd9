#pragma once

#include <absl/status/status.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace quantd::cli {

// Calls `task` for 0 to `count` - 1, `jobs` at a time. After a failure it starts no more, and
// returns the one with the lowest number.
inline absl::Status InParallel(size_t count, int jobs,
                               const std::function<absl::Status(size_t)>& task) {
  std::atomic<size_t> next = 0;
  std::vector<absl::Status> results(count);
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      results[i] = task(i);
      if (!results[i].ok()) next = count;
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(jobs, count));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
  const auto failed = std::ranges::find(results, false, &absl::Status::ok);
  return failed == results.end() ? absl::OkStatus() : *failed;
}

}  // namespace quantd::cli
