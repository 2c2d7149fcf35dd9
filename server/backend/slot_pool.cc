#include "server/backend/slot_pool.h"

#include <absl/strings/str_cat.h>

namespace quantd::server {

SlotPool::SlotPool(std::shared_ptr<uint8_t> memory, int64_t slots, int64_t slot_bytes,
                   int64_t max_queue)
    : memory_(std::move(memory)), slots_(slots), slot_bytes_(slot_bytes), max_queue_(max_queue) {
  for (int64_t i = slots - 1; i >= 0; --i) free_.push_back(memory_.get() + i * slot_bytes);
}

SlotPool::Stats SlotPool::stats() const {
  const Lock lock(mutex_);
  return {slots_, slots_ - std::ssize(free_), std::ssize(waiting_), waits_};
}

absl::StatusOr<std::unique_ptr<SlotPool::Lease>> SlotPool::Join(std::shared_ptr<Waker> waker) {
  auto account = std::make_shared<Account>(Account{std::move(waker)});
  const Lock lock(mutex_);
  if (committed_ < slots_) {
    account->admitted = true;
    ++committed_;
  } else if (std::ssize(waiting_) < max_queue_) {
    waiting_.push_back(account);
    ++waits_;
  } else {
    return absl::ResourceExhaustedError(
        absl::StrCat("the pool's ", slots_, " slots are taken and ", waiting_.size(),
                     " operations already wait for them (--max_queue)"));
  }
  return std::make_unique<Lease>(shared_from_this(), std::move(account));
}

void SlotPool::GiveBack(const std::shared_ptr<Account>& account, uint8_t* slot) {
  std::list<std::shared_ptr<Account>> admitted;
  {
    const Lock lock(mutex_);
    committed_ -= account->committed();
    if (slot != nullptr) {
      --account->held;
      free_.push_back(slot);
    } else if (!std::exchange(account->admitted, false)) {
      waiting_.remove(account);
    }
    committed_ += account->committed();
    for (; committed_ < slots_ && !waiting_.empty(); ++committed_) {
      waiting_.front()->admitted = true;
      admitted.splice(admitted.end(), waiting_, waiting_.begin());
    }
  }
  for (const auto& next : admitted) next->waker->Wake();
}

SlotPool::Lease::~Lease() { pool_->GiveBack(account_, nullptr); }

bool SlotPool::Lease::admitted() const {
  const Lock lock(pool_->mutex_);
  return account_->admitted;
}

SlotPool::Slot SlotPool::Lease::TryTake() {
  uint8_t* slot = nullptr;
  {
    const Lock lock(pool_->mutex_);
    if (!account_->admitted) return nullptr;
    // Anyone who waits has been given every uncommitted slot, so none can be taken from them.
    if (account_->held > 0) {
      const int64_t spare = pool_->slots_ - pool_->slots_ / 4 - pool_->committed_;
      if (account_->held == kDepth || spare <= 0) return nullptr;
      ++pool_->committed_;
    }
    ++account_->held;
    slot = pool_->free_.back();
    pool_->free_.pop_back();
  }
  return {slot, [pool = pool_, account = account_](uint8_t* returned) {
            pool->GiveBack(account, returned);
            account->waker->Wake();
          }};
}

}  // namespace quantd::server
