// The device memory of one operation, which it gets only for bytes that arrive.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>

#include "server/engine/weights.h"

namespace quantd::server {

// A header proves nothing, so it takes nothing. Once a slot's worth has come, the operation may
// have its memory as an *advance*, which evicts no weights and comes from a budget that leaves most
// memory to others. Without an advance its input waits on the host, until all that the first piece
// needs is there, or so much that the client is evidently in earnest.
class Room {
 public:
  struct Terms {
    WeightStore& store;
    Device& device;
    size_t device_number;
    Budget& advances;
    int64_t least_for_advance;
    int64_t earnest_bytes;
  };

  // `filled` are the weights of a put, whose memory is a part of this.
  Room(const Terms& terms, int64_t held_bytes, std::shared_ptr<Weights> filled = nullptr)
      : terms_(terms), held_bytes_(held_bytes), filled_(std::move(filled)) {}

  int64_t bytes() const { return held_bytes_ + (filled_ != nullptr ? filled_->layout.bytes : 0); }
  bool taken() const { return taken_ || bytes() == 0; }
  // Whether it could be had without an eviction.
  bool vacant() const { return bytes() <= terms_.device.memory().left(); }
  const std::shared_ptr<uint8_t>& held() const { return held_; }

  // Call as input arrives. It takes the memory when that is due.
  absl::Status Update(int64_t arrived, int64_t expected);

 private:
  absl::Status Take(bool may_evict);

  Terms terms_;
  int64_t held_bytes_;
  std::shared_ptr<Weights> filled_;
  std::shared_ptr<uint8_t> held_;
  std::unique_ptr<Budget::Claim> advance_;
  bool taken_ = false;
};

}  // namespace quantd::server
