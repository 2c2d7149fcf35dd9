// What a conversion needs of the program that runs it.
#pragma once

#include <absl/time/clock.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "quantd/client.h"

namespace quantd::convert {

struct Server {
  Client client;
  // For each call.
  absl::Duration timeout;
  // Cleared once a server turns out to be too old to measure the error.
  std::shared_ptr<std::atomic<bool>> measures = std::make_shared<std::atomic<bool>>(true);

  CallOptions Call() const { return {.deadline = absl::Now() + timeout}; }
};

// A tensor that is not converted.
struct Passed {
  std::string name;
  std::string reason;
};

// Follows one stretch of work. Thread-safe.
class Tracker {
 public:
  virtual ~Tracker() = default;
  // `call`, reporting here, for `work` units.
  virtual CallOptions Track(CallOptions call, const std::string& label, int64_t work) = 0;
};

// Hears what is known before a conversion ends.
class Observer {
 public:
  virtual ~Observer() = default;

  // Tensors that are copied as they are, and those that the output will lack.
  virtual void Leaves(const std::vector<Passed>& tensors) = 0;
  virtual void Drops(const std::vector<Passed>& tensors) = 0;
  // `total` is in any unit of work.
  virtual std::unique_ptr<Tracker> Starts(int64_t total) = 0;
};

}  // namespace quantd::convert
