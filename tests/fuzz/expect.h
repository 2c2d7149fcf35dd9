#pragma once

#include <cstdio>
#include <cstdlib>

namespace quantd::fuzz {

inline void Expect(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "not so: %s\n", claim);
  std::abort();
}

}  // namespace quantd::fuzz
