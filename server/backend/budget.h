#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

namespace quantd::server {

// A count of bytes with a limit. Thread-safe.
class Budget {
 public:
  explicit Budget(int64_t limit = std::numeric_limits<int64_t>::max()) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_.load(); }
  int64_t left() const { return limit_ - used(); }

  // One owner's share of a budget, given back when it dies.
  class Claim {
   public:
    explicit Claim(Budget& budget) : budget_(budget) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() { budget_.used_ -= bytes_; }

    // Fails, and changes nothing, if the budget would be exceeded.
    bool Resize(int64_t bytes) {
      int64_t used = budget_.used_.load();
      while (bytes - bytes_ <= budget_.limit_ - used) {
        if (budget_.used_.compare_exchange_weak(used, used + bytes - bytes_)) {
          bytes_ = bytes;
          return true;
        }
      }
      return false;
    }

   private:
    Budget& budget_;
    int64_t bytes_ = 0;
  };

 private:
  int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace quantd::server
