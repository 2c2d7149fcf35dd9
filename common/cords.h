#pragma once

#include <absl/strings/cord.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace quantd {

// Copies a cord, or its first `most` bytes, and returns where they end in `out`.
inline uint8_t* CopyCord(const absl::Cord& cord, uint8_t* out, size_t most = SIZE_MAX) {
  for (const absl::string_view piece : cord.Chunks()) {
    if (most == 0) break;
    const size_t count = std::min(most, piece.size());
    std::memcpy(out, piece.data(), count);
    out += count;
    most -= count;
  }
  return out;
}

}  // namespace quantd
