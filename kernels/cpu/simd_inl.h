// Conversions and reductions over arrays. Highway includes this once for each instruction set.
#if defined(QUANTD_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_SIMD_INL_H
#undef QUANTD_CPU_SIMD_INL_H
#else
#define QUANTD_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "kernels/format/codec.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;

// Without F16C, Highway's f16 conversions truncate and ignore infinities. The format layer's are
// exact, and the compiler vectorizes them.
inline constexpr bool kNativeF16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

template <class T>
HWY_INLINE void WidenArray(const T* HWY_RESTRICT in, int64_t count, float* HWY_RESTRICT out) {
  int64_t i = 0;
  if constexpr (kNativeF16 && std::is_same_v<T, format::F16>) {
    const Floats d;
    const hn::Rebind<hwy::float16_t, Floats> halves;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    for (; i + lanes <= count; i += lanes) {
      const auto* at = reinterpret_cast<const hwy::float16_t*>(in + i);
      hn::StoreU(hn::PromoteTo(d, hn::LoadU(halves, at)), d, out + i);
    }
  }
  for (; i < count; ++i) out[i] = format::Widen(in[i]);
}

template <class T>
HWY_INLINE void NarrowArray(const float* HWY_RESTRICT in, int64_t count, T* HWY_RESTRICT out) {
  int64_t i = 0;
  if constexpr (kNativeF16 && std::is_same_v<T, format::F16>) {
    const Floats d;
    const hn::Rebind<hwy::float16_t, Floats> halves;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    const auto nan = hn::Set(d, format::Narrow<float>(NAN));
    for (; i < count / lanes * lanes; i += lanes) {
      const auto x = hn::LoadU(d, in + i);
      hn::StoreU(hn::DemoteTo(halves, hn::IfThenElse(hn::IsNaN(x), nan, x)), halves,
                 reinterpret_cast<hwy::float16_t*>(out + i));
    }
  }
  for (; i < count; ++i) out[i] = format::Narrow<T>(in[i]);
}

// Rounds to T. f16 needs kNativeF16, and for bf16 a NaN must have no bits that it lacks.
template <class T>
HWY_INLINE hn::Vec<Floats> RoundVector(hn::Vec<Floats> values) {
  const Floats d;
  const hn::RebindToUnsigned<Floats> words;
  if constexpr (std::is_same_v<T, format::F16>) {
    return hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), values));
  } else if constexpr (std::is_same_v<T, format::BF16>) {
    const auto bits = hn::BitCast(words, values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto raised = hn::Add(hn::Add(bits, hn::Set(words, 0x7fff)), odd);
    return hn::BitCast(d, hn::And(raised, hn::Set(words, 0xffff0000U)));
  } else {
    return values;
  }
}

// Rounds to T in place.
template <class T>
HWY_INLINE void RoundArray(float* values, int64_t count) {
  int64_t i = 0;
  if constexpr (kNativeF16 && std::is_same_v<T, format::F16>) {
    const Floats d;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(RoundVector<T>(hn::LoadU(d, values + i)), d, values + i);
    }
  }
  for (; i < count; ++i) values[i] = format::RoundTo<T>(values[i]);
}

// table[index], for indices below 16: by shuffles, where 16 floats fit in two registers.
HWY_INLINE hn::Vec<Floats> Lookup16(const float* table, hn::Vec<hn::RebindToSigned<Floats>> index) {
  const Floats d;
  const hn::RebindToSigned<Floats> words;
  if constexpr (hn::MaxLanes(d) == 16) {
    return hn::TableLookupLanes(hn::LoadU(d, table), hn::IndicesFromVec(d, index));
  } else if constexpr (hn::MaxLanes(d) == 8) {
    const auto low = hn::IndicesFromVec(d, hn::And(index, hn::Set(words, 7)));
    return hn::IfThenElse(hn::RebindMask(d, hn::Gt(index, hn::Set(words, 7))),
                          hn::TableLookupLanes(hn::LoadU(d, table + 8), low),
                          hn::TableLookupLanes(hn::LoadU(d, table), low));
  } else {
    return hn::GatherIndex(d, table, index);
  }
}

// Finds a Range through integer keys, which order -0 below +0 and NaNs beyond the infinities.
class RangeFinder {
 public:
  HWY_INLINE void Add(const float* values, int64_t count) {
    const hn::RebindToSigned<Floats> d;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    auto lo = hn::Set(d, lo_);
    auto hi = hn::Set(d, hi_);
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
      const auto bits = hn::BitCast(d, hn::LoadU(Floats(), values + i));
      const auto key = hn::Xor(bits, hn::And(hn::ShiftRight<31>(bits), hn::Set(d, INT32_MAX)));
      lo = hn::Min(lo, key);
      hi = hn::Max(hi, key);
    }
    lo_ = hn::GetLane(hn::MinOfLanes(d, lo));
    hi_ = hn::GetLane(hn::MaxOfLanes(d, hi));
    for (; i < count; ++i) {
      const int32_t key = Flip(format::BitCast<int32_t>(values[i]));
      lo_ = format::Min(lo_, key);
      hi_ = format::Max(hi_, key);
    }
  }

  HWY_INLINE format::Range range() const {
    return {format::BitCast<float>(Flip(lo_)), format::BitCast<float>(Flip(hi_))};
  }

 private:
  // Its own inverse.
  HWY_INLINE static int32_t Flip(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

  int32_t lo_ = INT32_MAX;
  int32_t hi_ = INT32_MIN;
};

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
