#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace quantd {

// For new memory that is about to be filled. To fault in small pages takes longer than that does.
inline void AdviseHugePages(void* memory, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 8 * kHugePage) return;
  const uintptr_t skip = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  madvise(static_cast<uint8_t*>(memory) + skip, (bytes - skip) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

}  // namespace quantd
