// The standard mutex, with the annotations by which Clang checks what each one guards.
// absl::Mutex has them too, but ThreadSanitizer cannot see inside a distribution's build of it.
#pragma once

#include <absl/base/thread_annotations.h>

#include <mutex>

namespace quantd {

class ABSL_LOCKABLE Mutex : public std::mutex {};

// A std::condition_variable can wait with it. Write the loop around the wait: the analysis does not
// follow a predicate.
class ABSL_SCOPED_LOCKABLE Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() = default;
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  void Release() ABSL_UNLOCK_FUNCTION() { unlock(); }
  void Reacquire() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock(); }
};

}  // namespace quantd
