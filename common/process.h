// Process-wide settings for the two programs. A library must not change these.
#pragma once

#include <absl/synchronization/mutex.h>
#include <malloc.h>

namespace quantd {

// Call before any thread starts.
inline void TuneProcess() {
  // Abseil checks the order of all locks, under one lock of its own, unless it was built with
  // NDEBUG.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // gRPC allocates a buffer for each read. By default glibc hands those back to the kernel at once,
  // and faulting them in again costs more than the copy. Each arena keeps its own spare memory.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  mallopt(M_ARENA_MAX, 4);
#endif
}

}  // namespace quantd
