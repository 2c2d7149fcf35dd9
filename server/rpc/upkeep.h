#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>

#include <condition_variable>
#include <functional>
#include <string>
#include <thread>

#include "common/mutex.h"

namespace quantd::server {

// Does one chore again and again, on a thread of its own: at once, then at each interval, and each
// second while it fails. A failure is logged when it begins, changes and ends. Thread-safe.
class Upkeep {
 public:
  Upkeep(std::string name, absl::Duration interval, std::function<absl::Status()> chore);
  ~Upkeep();
  Upkeep(const Upkeep&) = delete;
  Upkeep& operator=(const Upkeep&) = delete;

  const std::string& name() const { return name_; }
  // The last time.
  bool succeeded() const;

 private:
  void Run();

  const std::string name_;
  const absl::Duration interval_;
  const std::function<absl::Status()> chore_;
  mutable Mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status last_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace quantd::server
