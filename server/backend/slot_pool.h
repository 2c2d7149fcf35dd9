#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "common/mutex.h"
#include "server/backend/waker.h"

namespace quantd::server {

// The host memory through which all payload passes, in equal slots. Thread-safe.
//
// An operation joins the pool and is admitted, in order of arrival, when one slot can be promised
// to it. So it can always make progress, whatever the others do. It may take more while a quarter
// of the pool stays free for newcomers.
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
  };

  // One operation's membership. Its slots may outlive it.
  class Lease {
   public:
    Lease(std::shared_ptr<SlotPool> pool, std::shared_ptr<Account> account)
        : pool_(std::move(pool)), account_(std::move(account)) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    bool admitted() const;
    // Null if the operation has to wait for its waker.
    Slot TryTake();

   private:
    std::shared_ptr<SlotPool> pool_;
    std::shared_ptr<Account> account_;
  };

  // The most slots that one operation holds: enough to overlap its phases and its reply.
  static constexpr int kDepth = 4;

  // Must be owned by a shared_ptr.
  SlotPool(std::shared_ptr<uint8_t> memory, int64_t slots, int64_t slot_bytes, int64_t max_queue);

  int64_t slot_bytes() const { return slot_bytes_; }
  Stats stats() const;

  // RESOURCE_EXHAUSTED if the queue is full.
  absl::StatusOr<std::unique_ptr<Lease>> Join(std::shared_ptr<Waker> waker);

 private:
  // Guarded by the pool's mutex, apart from the waker.
  struct Account {
    std::shared_ptr<Waker> waker;
    bool admitted = false;
    int held = 0;

    int committed() const { return held == 0 && admitted ? 1 : held; }
  };

  // Takes back a slot, or with null the lease itself, and then admits whoever now fits.
  void GiveBack(const std::shared_ptr<Account>& account, uint8_t* slot);

  const std::shared_ptr<uint8_t> memory_;
  const int64_t slots_;
  const int64_t slot_bytes_;
  const int64_t max_queue_;

  mutable Mutex mutex_;
  std::vector<uint8_t*> free_ ABSL_GUARDED_BY(mutex_);
  // Slots held or promised.
  int64_t committed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<std::shared_ptr<Account>> waiting_ ABSL_GUARDED_BY(mutex_);
  int64_t waits_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::server
