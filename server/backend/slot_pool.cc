#include "server/backend/slot_pool.h"

#include <absl/strings/str_cat.h>

#include "common/status.h"

namespace quantd::server {

SlotPool::SlotPool(std::shared_ptr<uint8_t> memory, int64_t slots, int64_t slot_bytes,
                   int64_t max_queue, std::shared_ptr<Budget> overflow)
    : memory_(std::move(memory)),
      slots_(slots),
      slot_bytes_(slot_bytes),
      max_queue_(max_queue),
      overflow_(std::move(overflow)) {
  for (int64_t i = slots - 1; i >= 0; --i) free_.push_back(memory_.get() + i * slot_bytes);
}

SlotPool::Stats SlotPool::stats() const {
  const Lock lock(mutex_);
  return {slots_, slots_ - std::ssize(free_), std::ssize(waiting_), waits_,
          !waiting_.empty() && parked_ > most_parked()};
}

absl::Status SlotPool::CheckQueue() const {
  if (!free_.empty() || std::ssize(waiting_) < max_queue_) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the pool's ", slots_, " slots are taken and ", waiting_.size(),
                   " operations already wait for them (--max_queue)"));
}

absl::StatusOr<std::unique_ptr<SlotPool::Lease>> SlotPool::Join(std::shared_ptr<Waker> waker) {
  {
    const Lock lock(mutex_);
    QUANTD_RETURN_IF_ERROR(CheckQueue());
  }
  return std::make_unique<Lease>(shared_from_this(),
                                 std::make_shared<Account>(Account{std::move(waker)}));
}

void SlotPool::GiveBack(Account& account, uint8_t* slot) {
  {
    const Lock lock(mutex_);
    --account.held;
  }
  if (slot != nullptr) Free(slot);
  account.waker->Wake();
}

void SlotPool::Free(uint8_t* slot) {
  Lock lock(mutex_);
  if (waiting_.empty()) {
    free_.push_back(slot);
    return;
  }
  const std::shared_ptr<Account> next = std::move(waiting_.front());
  waiting_.pop_front();
  next->granted = slot;
  next->queued = false;
  next->waited += Clock::now() - next->queued_at;
  lock.Release();
  next->waker->Wake();
}

SlotPool::Lease::~Lease() {
  Lock lock(pool_->mutex_);
  if (account_->queued) pool_->waiting_.remove(account_);
  uint8_t* unused = account_->granted;
  lock.Release();
  if (unused != nullptr) pool_->Free(unused);
}

double SlotPool::Lease::seconds_waited() const {
  const Lock lock(pool_->mutex_);
  return std::chrono::duration<double>(account_->waited).count();
}

absl::StatusOr<SlotPool::Slot> SlotPool::Lease::TryTake() {
  Account& account = *account_;
  Lock lock(pool_->mutex_);
  uint8_t* slot = std::exchange(account.granted, nullptr);
  if (slot == nullptr) {
    const int64_t reserve = account.held > 0 ? pool_->slots_ / 4 : 0;
    if (account.held >= kDepth || std::ssize(pool_->free_) <= reserve) {
      if (account.held > 0 || account.queued) return nullptr;
      if (!account.has_taken) QUANTD_RETURN_IF_ERROR(pool_->CheckQueue());
      if (!std::exchange(account.has_queued, true)) ++pool_->waits_;
      account.queued = true;
      account.queued_at = Clock::now();
      pool_->waiting_.push_back(account_);
      return nullptr;
    }
    slot = pool_->free_.back();
    pool_->free_.pop_back();
  }
  ++account.held;
  account.has_taken = true;
  lock.Release();
  return Slot(slot, [pool = pool_, owner = account_](uint8_t* returned) {
    pool->GiveBack(*owner, returned);
  });
}

SlotPool::Slot SlotPool::Lease::Park(Slot slot, int64_t offset, int64_t bytes) {
  uint8_t* start = slot.get() + offset;
  const auto claim = std::make_shared<Budget::Claim>(*pool_->overflow_);
  Lock lock(pool_->mutex_);
  if (pool_->parked_ < pool_->most_parked() || !claim->Resize(bytes)) {
    ++pool_->parked_;
    lock.Release();
    return {start, [pool = pool_, kept = std::move(slot)](uint8_t* /*bytes*/) {
              const Lock returning(pool->mutex_);
              --pool->parked_;
            }};
  }
  lock.Release();
  const auto copy = std::make_shared<std::vector<uint8_t>>(start, start + bytes);
  lock.Reacquire();
  ++account_->held;
  lock.Release();
  return {copy->data(), [pool = pool_, owner = account_,
                         held = std::pair(copy, claim)](uint8_t* /*bytes*/) mutable {
            held = {};
            pool->GiveBack(*owner, nullptr);
          }};
}

}  // namespace quantd::server
