// For laying arrays out in one allocation.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/format/storage.h"

namespace quantd::server {

// Takes `bytes` from the end of a region, and returns where they start.
inline int64_t Append(int64_t& end, int64_t bytes) {
  return std::exchange(end, end + format::RoundUp(bytes, format::kAlignment));
}

}  // namespace quantd::server
