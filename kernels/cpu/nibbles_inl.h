// The matmul of a few rows of x by 4-bit weights. Highway includes this once for each instruction
// set.
//
// A span of 4-bit codes has only 16 values. They are decoded once, into a register, and a shuffle
// then decodes a whole vector of codes, whatever the format's arithmetic is.
#if defined(QUANTD_CPU_NIBBLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_NIBBLES_INL_H
#undef QUANTD_CPU_NIBBLES_INL_H
#else
#define QUANTD_CPU_NIBBLES_INL_H
#endif

#include <array>

#include "kernels/cpu/decode_inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// 16 floats must fit in two registers.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

// Beyond this many rows of x it is cheaper to decode the weights once for all of them.
inline constexpr int64_t kNibbleRows = 3;
// The codes of one 16-byte load. Lane i of the p-th lookup takes nibble p * lanes / 4 + i / 4 of
// word i % 4.
inline constexpr int64_t kNibbleRun = 32;
// Spans whose tables are made at once.
inline constexpr int64_t kNibbleSpans = 16;

// Puts each run of x in the order in which the lookups give the weights.
inline void OrderLikeNibbles(float* x, int64_t count, bool high_first) {
  for (int64_t at = 0; at < count; at += kNibbleRun) {
    std::array<float, kNibbleRun> run{};
    for (size_t i = 0; i < run.size(); ++i)
      run[i] = x[at + i % 4 * 8 + (i / 4 ^ (high_first ? 1 : 0))];
    std::copy(run.begin(), run.end(), x + at);
  }
}

// The 16 values of each of `spans` spans of a row, from `col` on.
template <class T, class Decoder>
HWY_INLINE void DecodeTables(const Decoder& decoder, int64_t row, int64_t col, int64_t span,
                             int64_t spans, float* HWY_RESTRICT tables) {
  // Two loops, and a rolled one inside, are what the compiler needs to use whole vectors.
  std::array<typename Decoder::Params, kNibbleSpans> params;
  for (int64_t i = 0; i < spans; ++i) params[i] = decoder.ParamsAt(row, col + i * span);
  for (int64_t i = 0; i < spans; ++i) {
    const auto mine = params[i];
    HWY_UNROLL(1)
    for (int code = 0; code < 16; ++code) tables[i * 16 + code] = decoder.Value(code, mine);
  }
  RoundArray<T>(tables, spans * 16);
}

// `depth` codes times as many values of x.
HWY_INLINE float DotNibbles(const uint8_t* codes, const float* tables, int64_t span, const float* x,
                            int64_t depth) {
  const Floats d;
  const hn::RebindToUnsigned<Floats> words;
  const hn::RebindToSigned<Floats> indices;
  constexpr int kLanes = hn::MaxLanes(d);
  constexpr int kLookups = kNibbleRun / kLanes;
  const auto first_shifts = hn::And(hn::Iota(words, 0), hn::Set(words, ~3U));
  hn::Vec<Floats> sums[kLookups];
  for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t at = 0; at < depth; tables += 16) {
    for (const int64_t end = std::min(at + span, depth); at < end; at += kNibbleRun) {
      const auto run =
          hn::BitCast(words, hn::LoadDup128(hn::Repartition<uint8_t, Floats>(), codes + at / 2));
      HWY_UNROLL(4)
      for (int p = 0; p < kLookups; ++p) {
        const auto shifted = hn::Shr(run, hn::Add(first_shifts, hn::Set(words, p * kLanes)));
        const auto weights =
            Lookup16(tables, hn::BitCast(indices, hn::And(shifted, hn::Set(words, 15))));
        sums[p] = hn::MulAdd(weights, hn::LoadU(d, x + at + p * kLanes), sums[p]);
      }
    }
  }
  for (int p = 1; p < kLookups; ++p) sums[0] = hn::Add(sums[0], sums[p]);
  return hn::GetLane(hn::SumOfLanes(d, sums[0]));
}

template <class T, class Decoder>
HWY_NOINLINE void MultiplyNibbleRows(const Decoder decoder, const format::CodeStream& codes,
                                     const format::Dense& dense, const float* x, int64_t span,
                                     int64_t begin, int64_t end) {
  HWY_ALIGN float tables[kNibbleSpans * 16];
  for (int64_t row = begin; row < end; ++row) {
    std::array<float, kNibbleRows> sums{};
    for (int64_t col = 0; col < dense.k; col += kNibbleSpans * span) {
      const int64_t depth = std::min(kNibbleSpans * span, dense.k - col);
      DecodeTables<T>(decoder, row, col, span, format::CeilDiv(depth, span), tables);
      const uint8_t* bytes = codes.base + (row * codes.row_bits + col * 4) / 8;
      for (int64_t m = 0; m < dense.m; ++m)
        sums[m] += DotNibbles(bytes, tables, span, x + m * dense.k + col, depth);
    }
    for (int64_t m = 0; m < dense.m; ++m) dense(m, row, sums[m]);
  }
}

// For weights [N, K]. Returns false, having done nothing, where this kernel does not apply.
// Otherwise it reorders `x`.
inline bool MultiplyNibbles(const format::MatmulTask& task, float* x, ThreadPool& threads) {
  const format::Dense& dense = task.dense;
  bool done = false;
  if (dense.m > kNibbleRows || dense.k % kNibbleRun != 0) return false;
  format::VisitDecoder(task.weights, [&]<class T>(const auto& decoder, T /*tag*/) {
    const auto codes = AsStream(decoder.codes);
    int64_t span = 128;
    while (span >= kNibbleRun && !decoder.Regular(span, dense.k)) span /= 2;
    if (!codes || codes->bits != 4 || span < kNibbleRun) return;
    OrderLikeNibbles(x, dense.m * dense.k, codes->high_first);
    threads.ParallelFor(dense.n, 64, [&](int64_t begin, int64_t end) {
      MultiplyNibbleRows<T>(decoder, *codes, dense, x, span, begin, end);
    });
    done = true;
  });
  return done;
}

#else

inline bool MultiplyNibbles(const format::MatmulTask& /*task*/, float* /*x*/,
                            ThreadPool& /*threads*/) {
  return false;
}

#endif

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
