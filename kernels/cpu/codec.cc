// Quantize and Dequantize.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec.cc"
#include <hwy/foreach_target.h>  // Must come before the headers that it re-includes.

#include <array>

#include "kernels/cpu/decode_inl.h"
#include "kernels/cpu/encode_inl.h"
#include "kernels/cpu/kernels.h"
#include "kernels/ops/passes.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {
namespace {

// With blocks this long, it pays to decode all 256 codes first. That leaves one load for each
// value.
constexpr int kTabulatedBlockLog2 = 10;

template <class T>
void DecodeLongBlocks(const format::BlockwiseDecoder& decoder, int64_t begin, int64_t end,
                      T* HWY_RESTRICT out) {
  const uint8_t* HWY_RESTRICT codes = decoder.codes.base;
  std::array<float, 256> wide;
  std::array<T, 256> table;
  for (int64_t at = begin; at < end;) {
    const auto params = decoder.ParamsAt(0, at);
    for (size_t code = 0; code < wide.size(); ++code) wide[code] = decoder.Value(code, params);
    NarrowArray(wide.data(), wide.size(), table.data());
    const int64_t last = std::min(end, at + decoder.SpanLeft(0, at));
    HWY_UNROLL(8)
    for (; at < last; ++at) out[at] = table[codes[at]];
  }
}

class DecodePasses : public EncodePasses {
 public:
  using EncodePasses::EncodePasses;

  template <class Decoder, class T>
  void Decode(const Decoder& decoder, int64_t rows, int64_t cols, T* out) const {
    threads().ParallelFor(rows * cols, kGrainValues, [&](int64_t begin, int64_t end) HWY_ATTR {
      if constexpr (std::is_same_v<Decoder, format::BlockwiseDecoder>) {
        if (decoder.codes.bits == 8 && decoder.block_log2 >= kTabulatedBlockLog2) {
          DecodeLongBlocks(decoder, begin, end, out);
          return;
        }
      }
      HWY_ALIGN float run[kDecodeRun];
      for (int64_t at = begin; at < end;) {
        const int64_t col = at % cols;
        const int64_t count = std::min({kDecodeRun, cols - col, end - at});
        DecodeRun(decoder, at / cols, col, count, run);
        NarrowArray(run, count, out + at);
        at += count;
      }
    });
  }
};

// The processor widens f16 much faster than the shared code does, and to the same values.
class ComparePasses : public EncodePasses {
 public:
  using EncodePasses::EncodePasses;
  using EncodePasses::ForEach;

  void ForEach(int64_t steps, const ops::CompareRun<format::F16>& runs) const {
    constexpr int64_t kValues = ops::CompareRun<float>::kValues;
    const ops::CompareTask& task = runs.task;
    threads().ParallelFor(steps, kGrainValues / 8, [&](int64_t begin, int64_t end) HWY_ATTR {
      HWY_ALIGN float original[kValues];
      HWY_ALIGN float restored[kValues];
      for (int64_t step = begin; step < end; ++step) {
        const auto [first, count] = runs.SpanOf(step);
        WidenArray(static_cast<const format::F16*>(task.original) + first, count, original);
        WidenArray(static_cast<const format::F16*>(task.restored) + first, count, restored);
        runs.out[step] = ops::CompareRun<float>::Between(original, restored, count);
      }
    });
  }
};

void Quantize(const ops::QuantizeTask& task, const Context& context) {
  EncodePasses passes(context);
  ops::RunQuantize(task, passes);
}

void Dequantize(const ops::DequantizeTask& task, const Context& context) {
  DecodePasses passes(context);
  ops::RunDequantize(task, passes);
}

void Compare(const ops::CompareTask& task, const Context& context) {
  ComparePasses passes(context);
  ops::RunCompare(task, passes);
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(Quantize);
HWY_EXPORT(Dequantize);
HWY_EXPORT(Compare);
HWY_EXPORT(TargetName);

void Run(const ops::QuantizeTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Quantize)(task, context);
}

void Run(const ops::DequantizeTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Dequantize)(task, context);
}

void Run(const ops::CompareTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Compare)(task, context);
}

const char* SimdName() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace quantd::cpu
#endif
