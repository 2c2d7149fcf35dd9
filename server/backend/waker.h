#pragma once

#include <functional>
#include <utility>

#include "common/mutex.h"

namespace quantd::server {

// Tells a call, from any thread, that it may be able to go on. Work can outlive its call, so the
// call detaches first. The function must be quick and must not call back into the engine.
class Waker {
 public:
  explicit Waker(std::function<void()> wake) : wake_(std::move(wake)) {}

  void Wake() {
    const Lock lock(mutex_);
    if (wake_) wake_();
  }

  // The function is not running when this returns, and never runs again.
  void Detach() {
    const Lock lock(mutex_);
    wake_ = nullptr;
  }

 private:
  Mutex mutex_;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::server
