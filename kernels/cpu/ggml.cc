#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ggml.cc"
#include <hwy/foreach_target.h>  // Must come before the headers that it re-includes.

#include "kernels/cpu/ggml.h"
#include "kernels/cpu/simd_inl.h"
#include "kernels/method/ggml_tile.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {
namespace {

// Four vectors or more, which hide the latency of each one's sums. A tile still fits the L1 cache.
constexpr int kTileSpans = 64;

template <class Codec>
HWY_INLINE void DecodeBlock(const uint8_t* bytes, const float* table, float* HWY_RESTRICT out) {
  constexpr format::GgmlLayout kLayout = Codec::kLayout;
  const Floats d;
  const hn::RebindToSigned<decltype(d)> words;
  const hn::Rebind<uint8_t, decltype(d)> narrow;
  format::GgmlBlock block;
  Codec::Unpack(bytes, block);
  for (int span = 0; span < kLayout.spans(); ++span) {
    const auto scale = hn::Set(d, block.Scale(kLayout, span));
    const auto offset = hn::Set(d, block.Offset(kLayout, span));
    for (int i = span * kLayout.span; i < (span + 1) * kLayout.span; i += hn::Lanes(d)) {
      const auto codes = hn::PromoteTo(words, hn::LoadU(narrow, block.codes + i));
      const auto levels = kLayout.levels == method::Levels::kEven
                              ? hn::ConvertTo(d, hn::Sub(codes, hn::Set(words, kLayout.zero)))
                              : Lookup16(table, codes);
      hn::StoreU(hn::Sub(hn::Mul(scale, levels), offset), d, out + i);
    }
  }
}

void Decode(const format::GgmlDecoder& decoder, int64_t row, int64_t col, int64_t count,
            float* out) {
  format::VisitGgml(decoder.type, [&]<class Codec>(Codec /*tag*/) HWY_ATTR {
    constexpr int64_t kValues = Codec::kLayout.values;
    std::array<float, 16> table;
    for (int code = 0; code < 16; ++code)
      table[code] = format::TableLevel(Codec::kLayout.levels, code);
    const uint8_t* blocks = decoder.codes.BlockAt(row, 0);
    std::array<float, kValues> spare;
    for (int64_t at = col; at < col + count;) {
      const int64_t length = std::min(kValues - at % kValues, col + count - at);
      DecodeBlock<Codec>(blocks + at / kValues * Codec::kLayout.bytes, table.data(),
                         length == kValues ? out + (at - col) : spare.data());
      if (length < kValues) std::copy_n(&spare[at % kValues], length, out + (at - col));
      at += length;
    }
  });
}

void EncodeTile(const method::GgmlProblem& problem, int64_t first, uint8_t* blocks) {
  const int spans = problem.layout.spans();
  const method::GgmlTile<kTileSpans> tile(problem, first * spans);
  format::GgmlBlock block;
  for (int i = 0; i < tile.blocks(); ++i) {
    for (int span = 0; span < spans; ++span) tile.Get(i * spans + span, span, block);
    format::VisitGgml(problem.type, [&]<class Codec>(Codec /*tag*/) HWY_ATTR {
      Codec::Pack(block, blocks + (first + i) * Codec::kLayout.bytes);
    });
  }
}

}  // namespace
}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(Decode);
HWY_EXPORT(EncodeTile);

void DecodeGgml(const format::GgmlDecoder& decoder, int64_t row, int64_t col, int64_t count,
                float* out) {
  HWY_DYNAMIC_DISPATCH(Decode)(decoder, row, col, count, out);
}

void EncodeGgml(const method::GgmlProblem& problem, uint8_t* blocks, ThreadPool& threads) {
  constexpr int64_t kGrain = 32 * 1024;
  if (problem.rule.weights == method::GgmlRule::Weights::kBlended) {
    threads.ParallelFor(problem.elements / problem.stretch,
                        format::CeilDiv(kGrain, problem.stretch), [&](int64_t begin, int64_t end) {
                          for (int64_t i = begin; i < end; ++i) problem.SetVariance(i);
                        });
  }
  const int64_t step = HWY_STATIC_DISPATCH(kTileSpans) / problem.layout.spans();
  threads.ParallelFor(problem.elements / problem.layout.values, kGrain / problem.layout.values,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t first = begin; first < end; first += step) {
                          HWY_DYNAMIC_DISPATCH(EncodeTile)(problem, first, blocks);
                        }
                      });
}

}  // namespace quantd::cpu
#endif
