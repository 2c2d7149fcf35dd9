// Times calls from several threads at once.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <functional>
#include <future>
#include <vector>

#include "common/status.h"

namespace quantd::cli {

// Each caller goes on until it has made this many calls and this much time has passed.
struct Load {
  int callers = 1;
  int calls = 1;
  absl::Duration time = absl::ZeroDuration();
};

struct Timing {
  // In ascending order.
  std::vector<absl::Duration> latencies;
  absl::Duration elapsed;

  int64_t calls() const { return std::ssize(latencies); }
  double PerSecond() const { return static_cast<double>(calls()) / absl::ToDoubleSeconds(elapsed); }
  absl::Duration Percentile(int percent) const {
    return latencies[(calls() * percent + 99) / 100 - 1];
  }
};

// `call` gets its caller's number.
inline absl::StatusOr<Timing> Time(const Load& load, const std::function<absl::Status(int)>& call) {
  using Latencies = std::vector<absl::Duration>;
  const absl::Time start = absl::Now();
  const auto caller = [&](int number) -> absl::StatusOr<Latencies> {
    Latencies latencies;
    while (std::ssize(latencies) < load.calls || absl::Now() - start < load.time) {
      const absl::Time before = absl::Now();
      QUANTD_RETURN_IF_ERROR(call(number));
      latencies.push_back(absl::Now() - before);
    }
    return latencies;
  };
  std::vector<std::future<absl::StatusOr<Latencies>>> running(load.callers);
  for (int i = 0; i < load.callers; ++i) running[i] = std::async(std::launch::async, caller, i);
  Timing timing;
  for (auto& result : running) {
    QUANTD_ASSIGN_OR_RETURN(const Latencies latencies, result.get());
    timing.latencies.insert(timing.latencies.end(), latencies.begin(), latencies.end());
  }
  timing.elapsed = absl::Now() - start;
  std::sort(timing.latencies.begin(), timing.latencies.end());
  return timing;
}

}  // namespace quantd::cli
