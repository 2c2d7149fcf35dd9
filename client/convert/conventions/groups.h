// The groups of the int4 conventions, from what a file says and what its shapes show.
#pragma once

#include <bit>

#include "client/convert/conventions/convention.h"

namespace quantd::convert {

// A size that does not divide K cannot be told from the shapes, so only a power of two is taken
// on their word.
inline int GroupSize(int stated, int64_t cols, int64_t groups) {
  if (groups == 1) return -1;
  if (stated > 0 && format::CeilDiv(cols, stated) == groups) return stated;
  Require(groups > 0 && cols % groups == 0 && std::has_single_bit<uint64_t>(cols / groups),
          "cannot tell the group size from ", groups, " groups over ", cols,
          " inputs; give it in --scheme");
  return static_cast<int>(cols / groups);
}

// Completes `scheme` and stores it in `found`.
template <class S>
void ReadGroups(const Inspector& file, S scheme, int stated, int64_t groups, const std::string& key,
                Recognized& found) {
  const int64_t cols = found.info.tensor.shape[1];
  const std::vector<int32_t> order =
      file.Has(key) ? file.Values<int32_t>(key) : std::vector<int32_t>();
  // compressed-tensors writes -1 where there is no order.
  const bool absent = order.empty() || (std::is_same_v<S, Int4> &&
                                        std::find(order.begin(), order.end(), -1) != order.end());
  if (!absent) stated = static_cast<int>(std::count(order.begin(), order.end(), 0));
  scheme.group = GroupSize(stated, cols, groups);
  // An order that changes nothing would only keep the tensor from the fast kernels.
  const int64_t size = scheme.group == -1 ? std::max<int64_t>(cols, 1) : scheme.group;
  for (int64_t k = 0; !absent && k < std::ssize(order); ++k) scheme.g_idx |= order[k] != k / size;
  if (!scheme.g_idx) found.unused.push_back(key);
  found.info.scheme = scheme;
}

}  // namespace quantd::convert
