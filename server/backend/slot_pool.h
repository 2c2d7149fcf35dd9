#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "common/mutex.h"
#include "server/backend/budget.h"
#include "server/backend/waker.h"

namespace quantd::server {

// The host memory through which all payload passes, in equal slots. Thread-safe.
//
// An operation asks for a slot only when it has the bytes to fill one. Those that have none get
// theirs in order of asking. It may take more while a quarter of the pool stays free. That quarter
// never waits for a client either, so the device alone decides how soon a slot comes back.
class SlotPool : public std::enable_shared_from_this<SlotPool> {
  struct Account;

 public:
  // Back in the pool when the last copy dies, on whichever thread.
  using Slot = std::shared_ptr<uint8_t>;

  struct Stats {
    int64_t slots = 0;
    int64_t slots_in_use = 0;
    int64_t waiting = 0;
    // Operations that have had to wait, ever.
    int64_t waits = 0;
    // Whether some wait because replies that had no room elsewhere lie in the last quarter.
    bool clogged = false;
  };

  // One operation's membership. Its slots may outlive it.
  class Lease {
   public:
    Lease(std::shared_ptr<SlotPool> pool, std::shared_ptr<Account> account)
        : pool_(std::move(pool)), account_(std::move(account)) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Null if the operation has to wait for its waker. Its first can fail as Join does.
    absl::StatusOr<Slot> TryTake();
    // For bytes of a slot that must now wait for a client. Gives them where they are, or in a copy
    // if the slot cannot be spared. Either counts as one of the operation's slots.
    Slot Park(Slot slot, int64_t offset, int64_t bytes);
    // In the queue, so far.
    double seconds_waited() const;

   private:
    std::shared_ptr<SlotPool> pool_;
    std::shared_ptr<Account> account_;
  };

  // The most slots that one operation holds: enough to overlap its phases and its reply.
  static constexpr int kDepth = 4;

  // Must be owned by a shared_ptr. The copies that Park makes count against `overflow`.
  SlotPool(std::shared_ptr<uint8_t> memory, int64_t slots, int64_t slot_bytes, int64_t max_queue,
           std::shared_ptr<Budget> overflow);

  int64_t slot_bytes() const { return slot_bytes_; }
  Stats stats() const;

  // RESOURCE_EXHAUSTED if the queue is full.
  absl::StatusOr<std::unique_ptr<Lease>> Join(std::shared_ptr<Waker> waker);

 private:
  using Clock = std::chrono::steady_clock;

  // Guarded by the pool's mutex, apart from the waker.
  struct Account {
    std::shared_ptr<Waker> waker;
    // Slots and copies.
    int held = 0;
    // A slot that came while it waited.
    uint8_t* granted = nullptr;
    bool queued = false;
    bool has_queued = false;
    bool has_taken = false;
    Clock::time_point queued_at = {};
    Clock::duration waited = {};
  };

  int64_t most_parked() const { return slots_ - (slots_ + 3) / 4; }
  absl::Status CheckQueue() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes back one of the account's slots, or with null one of its copies.
  void GiveBack(Account& account, uint8_t* slot);
  // Passes a slot to whoever has waited longest.
  void Free(uint8_t* slot);

  const std::shared_ptr<uint8_t> memory_;
  const int64_t slots_;
  const int64_t slot_bytes_;
  const int64_t max_queue_;
  const std::shared_ptr<Budget> overflow_;

  mutable Mutex mutex_;
  // Empty while anyone waits.
  std::vector<uint8_t*> free_ ABSL_GUARDED_BY(mutex_);
  std::list<std::shared_ptr<Account>> waiting_ ABSL_GUARDED_BY(mutex_);
  int64_t parked_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t waits_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::server
