// The matmul of a few rows of x by 4-bit weights. Highway includes this once for each instruction
// set.
//
// A span of 4-bit codes has only 16 values. They are decoded once, into a table, and shuffles
// then decode a whole vector of codes, whatever the format's arithmetic is.
#if defined(QUANTD_CPU_NIBBLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_NIBBLES_INL_H
#undef QUANTD_CPU_NIBBLES_INL_H
#else
#define QUANTD_CPU_NIBBLES_INL_H
#endif

#include <hwy/cache_control.h>

#include <array>
#include <bit>

#include "kernels/cpu/decode_inl.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nibble_lookup_inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

// Beyond this many rows of x it is cheaper to decode the weights once for all of them.
inline constexpr int64_t kNibbleRows = 3;
// Spans whose tables are made at once.
inline constexpr int64_t kNibbleSpans = 32;

// Puts each run of x in the order in which the lookups give the weights.
inline void OrderLikeNibbles(float* x, int64_t count, bool high_first) {
  for (int64_t at = 0; at < count; at += kNibbleRun) {
    std::array<float, kNibbleRun> run{};
    for (int i = 0; i < kNibbleRun; ++i)
      run[i] = x[at + (Lookup::Nibble(i) ^ (high_first ? 1 : 0))];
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

// AffineDecoder::Value rounds twice, and the compiler has no instruction for that. A span is a
// group.
template <class T>
HWY_INLINE void DecodeTables(const format::AffineDecoder<T>& decoder, int64_t row, int64_t col,
                             int64_t /*span*/, int64_t spans, float* HWY_RESTRICT tables) {
  const Floats d;
  const int64_t first = (row * decoder.width + col) >> decoder.group_log2;
  std::array<float, kNibbleSpans> scales;
  std::array<float, kNibbleSpans> biases;
  WidenArray(decoder.scales + first, spans, scales.data());
  WidenArray(decoder.biases + first, spans, biases.data());
  for (int64_t i = 0; i < spans; ++i) {
    for (int code = 0; code < 16; code += kLanes) {
      const auto product = RoundVector<T>(hn::Mul(hn::Iota(d, code), hn::Set(d, scales[i])));
      hn::Store(RoundVector<T>(hn::Add(product, hn::Set(d, biases[i]))), d, tables + i * 16 + code);
    }
  }
}

// `depth` codes times as many values of x.
template <class T>
HWY_INLINE float DotNibbles(const uint8_t* codes, const float* tables, int64_t span, const float* x,
                            int64_t depth) {
  const Floats d;
  const int span_log2 = std::countr_zero<uint64_t>(span);
  hn::Vec<Floats> sums[kRunVectors];
  for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t at = 0; at < depth; at += kNibbleRun) {
    // The pauses for tables keep the processor from reading far enough ahead on its own.
    hwy::Prefetch(codes + (at >> 1) + 2048);
    hn::Vec<Floats> weights[kRunVectors];
    Lookup::LookUp<T>(tables + (at >> span_log2) * 16,
                      hn::BitCast(Words(), hn::LoadDup128(Bytes(), codes + (at >> 1))), weights);
    HWY_UNROLL(4)
    for (int p = 0; p < kRunVectors; ++p)
      sums[p] = hn::MulAdd(weights[p], hn::LoadU(d, x + at + int64_t{p} * kLanes), sums[p]);
  }
  for (int p = 1; p < kRunVectors; ++p) sums[0] = hn::Add(sums[0], sums[p]);
  return hn::GetLane(hn::SumOfLanes(d, sums[0]));
}

template <class T, class Decoder>
HWY_NOINLINE void MultiplyNibbleRows(const Decoder decoder, const format::CodeStream& codes,
                                     const ops::Dense& dense, const float* x, int64_t span,
                                     int64_t begin, int64_t end) {
  HWY_ALIGN float tables[kNibbleSpans * 16];
  for (int64_t row = begin; row < end; ++row) {
    std::array<float, kNibbleRows> sums{};
    for (int64_t col = 0; col < dense.k; col += kNibbleSpans * span) {
      const int64_t depth = std::min(kNibbleSpans * span, dense.k - col);
      const int64_t spans = format::CeilDiv(depth, span);
      DecodeTables<T>(decoder, row, col, span, spans, tables);
      for (int64_t i = 0; i < spans; ++i) Lookup::Arrange(tables + i * 16);
      const uint8_t* bytes = codes.base + (row * codes.row_bits + col * 4) / 8;
      for (int64_t m = 0; m < dense.m; ++m)
        sums[m] += DotNibbles<T>(bytes, tables, span, x + m * dense.k + col, depth);
    }
    for (int64_t m = 0; m < dense.m; ++m) dense(m, row, sums[m]);
  }
}

// For weights [N, K]. Returns false, having done nothing, where this kernel does not apply.
// Otherwise it reorders `x`.
inline bool MultiplyNibbles(const ops::MatmulTask& task, float* x, ThreadPool& threads) {
  const ops::Dense& dense = task.dense;
  bool done = false;
  if (dense.m > kNibbleRows || dense.k % kNibbleRun != 0) return false;
  format::VisitDecoder(task.weights, [&]<class T>(const auto& decoder, T /*tag*/) {
    if constexpr (requires { AsStream(decoder.codes); }) {
      const auto codes = AsStream(decoder.codes);
      int64_t span = 128;
      while (span >= kNibbleRun && !decoder.Regular(span, dense.k)) span /= 2;
      if (!codes || codes->bits != 4 || span < kNibbleRun) return;
      OrderLikeNibbles(x, dense.m * dense.k, codes->high_first);
      threads.ParallelFor(dense.n, 64, [&](int64_t begin, int64_t end) {
        MultiplyNibbleRows<T>(decoder, *codes, dense, x, span, begin, end);
      });
      done = true;
    }
  });
  return done;
}

#else

inline bool MultiplyNibbles(const ops::MatmulTask& /*task*/, float* /*x*/,
                            ThreadPool& /*threads*/) {
  return false;
}

#endif

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
