#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>

namespace quantd::server {

// May end early. A libstdc++ built for an old glibc, as conda-forge's is, converts the time to the
// system's clock; a distant one overflows, and that wait returns at once and never unlocks.
inline void WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                      std::chrono::steady_clock::time_point until) {
  const auto latest = std::chrono::steady_clock::now() + std::chrono::hours(1);
  changed.wait_until(lock, std::min(until, latest));
}

}  // namespace quantd::server
