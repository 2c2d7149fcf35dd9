#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <utility>

namespace quantd::server {

// Tells a call, from any thread, that it may be able to go on. Work can outlive its call, so the
// call detaches first. The function must be quick and must not call back into the engine.
class Waker {
 public:
  explicit Waker(std::function<void()> wake) : wake_(std::move(wake)) {}

  void Wake() {
    const absl::MutexLock lock(&mutex_);
    if (wake_) wake_();
  }

  // The function is not running when this returns, and never runs again.
  void Detach() {
    const absl::MutexLock lock(&mutex_);
    wake_ = nullptr;
  }

 private:
  absl::Mutex mutex_;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
