// Looks 4-bit codes up in a table of 16 floats, by shuffles. Highway includes this once for each
// instruction set.
#if defined(QUANTD_CPU_NIBBLE_LOOKUP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_NIBBLE_LOOKUP_INL_H
#undef QUANTD_CPU_NIBBLE_LOOKUP_INL_H
#else
#define QUANTD_CPU_NIBBLE_LOOKUP_INL_H
#endif

#include "kernels/cpu/simd_inl.h"

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// The codes of one 16-byte load.
inline constexpr int64_t kNibbleRun = 32;
inline constexpr int kLanes = hn::MaxLanes(Floats());
inline constexpr int kRunVectors = kNibbleRun / kLanes;

using Bytes = hn::Repartition<uint8_t, Floats>;
using Words = hn::RebindToUnsigned<Floats>;

// A lookup has:
//
//   Nibble(i)                      which of a run's codes gives the i-th of its weights
//   Arrange(table)                 puts a span's 16 floats in the form that LookUp reads
//   LookUp<T>(table, run, out)     gives a run's weights
#if HWY_TARGET <= HWY_AVX3

// One register holds the table.
struct Lookup {
  static int Nibble(int i) { return i % 4 * 8 + i / 4; }
  HWY_INLINE static void Arrange(float* /*table*/) {}

  template <class T>
  HWY_INLINE static void LookUp(const float* table, hn::Vec<Words> run, hn::Vec<Floats>* out) {
    const Words words;
    for (int p = 0; p < kRunVectors; ++p) {
      const auto shifts = hn::And(hn::Iota(words, p * kLanes), hn::Set(words, ~3U));
      const auto codes = hn::And(hn::Shr(run, shifts), hn::Set(words, 15));
      out[p] = Lookup16(table, hn::BitCast(hn::RebindToSigned<Floats>(), codes));
    }
  }
};

#else

// Shuffles across a whole register are slow here. So the table is four planes, each with one byte
// of every value, and a shuffle of bytes looks 32 codes up in one plane.
struct Lookup {
  static int Nibble(int i) { return (i / 8 * 4 + i % 4) * 2 + i / 4 % 2; }

  HWY_INLINE static void Arrange(float* table) {
    const Floats d;
    HWY_ALIGN static constexpr uint8_t kByPlane[] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                     2, 6, 10, 14, 3, 7, 11, 15};
    HWY_ALIGN static constexpr int32_t kInOrder[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const auto by_plane = [&](const float* eight) HWY_ATTR {
      return hn::BitCast(d, hn::TableLookupBytes(hn::BitCast(Bytes(), hn::Load(d, eight)),
                                                 hn::LoadDup128(Bytes(), kByPlane)));
    };
    const auto first = by_plane(table);
    const auto second = by_plane(table + kLanes);
    const auto order = hn::SetTableIndices(d, kInOrder);
    hn::Store(hn::TableLookupLanes(hn::InterleaveLower(d, first, second), order), d, table);
    hn::Store(hn::TableLookupLanes(hn::InterleaveUpper(d, first, second), order), d,
              table + kLanes);
  }

  template <class T>
  HWY_INLINE static void LookUp(const float* table, hn::Vec<Words> run, hn::Vec<Floats>* out) {
    const Words words;
    const Bytes bytes;
    const hn::Repartition<uint16_t, Floats> halves;
    const auto shifts = hn::And(hn::Iota(words, 0), hn::Set(words, 4));
    const auto codes = hn::And(hn::BitCast(bytes, hn::Shr(run, shifts)), hn::Set(bytes, 15));
    // Rounding to T has cleared the lowest bytes.
    constexpr int kEmpty = std::is_same_v<T, float> ? 0 : (std::is_same_v<T, format::F16> ? 1 : 2);
    const auto plane = [&](int i) HWY_ATTR {
      const auto* entries = reinterpret_cast<const uint8_t*>(table) + 16L * i;
      return i < kEmpty ? hn::Zero(bytes)
                        : hn::TableLookupBytes(hn::LoadDup128(bytes, entries), codes);
    };
    for (int half = 0; half < 2; ++half) {
      const auto join = [&](int i) HWY_ATTR {
        if (i + 1 < kEmpty) return hn::Zero(halves);
        return hn::BitCast(halves, half == 0 ? hn::InterleaveLower(bytes, plane(i), plane(i + 1))
                                             : hn::InterleaveUpper(bytes, plane(i), plane(i + 1)));
      };
      *out++ = hn::BitCast(Floats(), hn::InterleaveLower(halves, join(0), join(2)));
      *out++ = hn::BitCast(Floats(), hn::InterleaveUpper(halves, join(0), join(2)));
    }
  }
};

#endif

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
