// How a kernel reports bad input, from any of its threads.
#pragma once

#include <atomic>
#include <cstdint>

#include "quantd/format/numeric.h"

namespace quantd::format {

// Integer atomics, whose result does not depend on their order.
QUANTD_HD void AtomicOr(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicOr(word, value);
#else
  std::atomic_ref<uint32_t>(*word).fetch_or(value, std::memory_order_relaxed);
#endif
}

template <class U>
QUANTD_HD void AtomicMax(U* word, U value) {
#ifdef __CUDA_ARCH__
  using Native = std::conditional_t<sizeof(U) == 8, unsigned long long, unsigned>;
  atomicMax(reinterpret_cast<Native*>(word), Native{value});
#else
  const std::atomic_ref<U> ref(*word);
  U seen = ref.load(std::memory_order_relaxed);
  while (seen < value && !ref.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
#endif
}

// The earliest bad input that a task met. All zero bits mean none.
class Fault {
 public:
  enum class Kind : uint8_t { kNotFinite, kScaleOverflow, kNotUint4, kNotHessian };

  // `position` counts values from the start of the task's input.
  QUANTD_HD void Report(Kind kind, int64_t position) {
    AtomicMax(&inverted_, ~(static_cast<uint64_t>(position) << 2 | static_cast<uint64_t>(kind)));
  }

  bool any() const { return inverted_ != 0; }
  Kind kind() const { return static_cast<Kind>(~inverted_ & 3); }
  int64_t position() const { return static_cast<int64_t>(~inverted_ >> 2); }

 private:
  uint64_t inverted_ = 0;
};

}  // namespace quantd::format
