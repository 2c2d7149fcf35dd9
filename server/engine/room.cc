#include "server/engine/room.h"

#include "common/status.h"

namespace quantd::server {

absl::Status Room::Update(int64_t arrived, int64_t expected) {
  if (arrived == expected) advance_ = nullptr;
  if (taken() || (arrived < expected && arrived < terms_.least_for_advance)) {
    return absl::OkStatus();
  }
  // With no input to wait for, as in a Dequantize of resident weights, there is only the header.
  if (expected == 0 && filled_ == nullptr) return Take(false);
  if (arrived == expected || arrived >= terms_.earnest_bytes) return Take(true);
  auto advance = std::make_unique<Budget::Claim>(terms_.advances);
  if (!vacant() || !advance->Resize(bytes())) return absl::OkStatus();
  const absl::Status status = Take(false);
  if (status.ok()) advance_ = std::move(advance);
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

absl::Status Room::Take(bool may_evict) {
  const auto allocate = [&](int64_t size) {
    return may_evict ? terms_.store.Allocate(terms_.device_number, size)
                     : terms_.device.Allocate(size);
  };
  // Nothing is evicted for the first part unless the second fits too.
  if (may_evict) QUANTD_RETURN_IF_ERROR(terms_.store.CheckAllocate(terms_.device_number, bytes()));
  QUANTD_ASSIGN_OR_RETURN(std::shared_ptr<uint8_t> held, allocate(held_bytes_));
  if (filled_ != nullptr) {
    QUANTD_ASSIGN_OR_RETURN(filled_->memory, allocate(filled_->layout.bytes));
  }
  held_ = std::move(held);
  taken_ = true;
  return absl::OkStatus();
}

}  // namespace quantd::server
