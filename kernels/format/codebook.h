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
  // Magnitudes are raised by this, so that the smallest share the first bin. 1 and above share the
  // last.
  static constexpr float kLift = 0x1p-23F;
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
    const float lifted = fabsf(y) + kLift;
#ifdef __CUDA_ARCH__
    // Integer instructions bound the encoders, and this has only two.
    const uint32_t bin =
        __funnelshift_l(BitCast<uint32_t>(y), BitCast<uint32_t>(__saturatef(lifted)) >> 17, 1);
#else
    const uint32_t bin =
        BitCast<uint32_t>(Min(lifted, 1.0F)) >> 17 << 1 | BitCast<uint32_t>(y) >> 31;
#endif
    return static_cast<int32_t>(bin) - 2 * kFirstKey;
  }

  // For |y| up to 1 and a few ulps, and never a NaN. `step_count` is `steps`, which callers keep in
  // a register.
  QUANTD_HD uint32_t Rank(float y, int step_count) const {
    uint32_t rank = first_rank[Bin(y)];
    rank += midpoints[rank] < y ? 1 : 0;
    for (int step = 1; step < step_count; ++step) rank += midpoints[rank] < y ? 1 : 0;
    return rank;
  }
};

}  // namespace quantd::format
