// Tables of code values, and the search for the nearest entry.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "quantd/format/scheme.h"

namespace quantd::format {

// Throws unless `table` is empty or has `size` finite entries, ascending if `sorted`.
void CheckCodebook(std::string_view scheme, std::string_view field, std::span<const float> table,
                   size_t size, bool sorted);

// A table in the form that kernels read. It is plain data, copied to the device as it is.
//
// The nearest entry's rank is the number of midpoints below y. A binary search would cost eight
// dependent loads; here the sign, the exponent and six mantissa bits of y pick a bin, whose first
// rank is stored, and `steps` comparisons finish. The built-in tables need one.
struct alignas(16) Codebook {
  // Magnitudes below 2^-23 share the first bin; 1 and above share the last.
  static constexpr int32_t kFirstKey = (127 - 23) << 6;
  static constexpr int32_t kLastKey = 127 << 6;
  static constexpr int kBins = 2 * (kLastKey - kFirstKey + 1);

  float values[256];
  // Between neighbours in ascending order, then infinities.
  float midpoints[256];
  // For 16-entry tables, which need not be sorted: nibble r is the code of rank r.
  uint64_t code_of_rank;
  int32_t steps;
  uint8_t first_rank[kBins];

  static Codebook Build(std::span<const float> table);

  QUANTD_HD static int32_t Bin(float y) {
    const auto bits = BitCast<uint32_t>(y);
    const auto key = static_cast<int32_t>((bits & ~kSignBit) >> 17);
    return 2 * (Min(Max(key, kFirstKey), kLastKey) - kFirstKey) + static_cast<int32_t>(bits >> 31);
  }

  // For |y| up to 1 and a few ulps. `step_count` is `steps`, which callers keep in a register.
  QUANTD_HD uint32_t Rank(float y, int step_count) const {
    uint32_t rank = first_rank[Bin(y)];
    rank += midpoints[rank] < y ? 1 : 0;
    for (int step = 1; step < step_count; ++step) rank += midpoints[rank] < y ? 1 : 0;
    return rank;
  }
};

}  // namespace quantd::format
