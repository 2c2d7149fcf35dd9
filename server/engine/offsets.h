// For laying pieces out in one allocation.
#pragma once

#include <cstdint>
#include <utility>

#include "quantd/format/codec.h"

namespace quantd::server {

// Takes `bytes` from the end of a region, and returns where they start.
inline int64_t Append(int64_t& end, int64_t bytes) {
  return std::exchange(end, end + format::RoundUp(bytes, format::kAlignment));
}

// Tasks that are only sized have no memory.
inline uint8_t* At(uint8_t* base, int64_t offset) {
  return base == nullptr ? nullptr : base + offset;
}

}  // namespace quantd::server
