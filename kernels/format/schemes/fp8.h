// FP8 e4m3 with one multiplier for the tensor, for each row, or for each 128x128 block, as
// compressed-tensors stores it.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

// compressed-tensors stores a scale in T, and replaces a scale of 0 by T's epsilon.
template <class T>
QUANTD_HD float NonzeroScale(float scale) {
  constexpr float kEpsilon = std::is_same_v<T, F16>    ? 0x1p-10F
                             : std::is_same_v<T, BF16> ? 0x1p-7F
                                                       : 0x1p-23F;
  const float rounded = RoundTo<T>(scale);
  return rounded == 0 ? kEpsilon : rounded;
}

template <class T>
struct Fp8Encoder : EncoderDefaults {
  static constexpr int kBits = 8;

  struct Params {
    float scale;
    Divider divide;
  };

  T* scales;
  // The bits of the whole tensor's amax, or null if each span has its own scale.
  const uint32_t* tensor_amax;

  QUANTD_HD Params Choose(Range range, bool /*short_span*/) const {
    const float amax = tensor_amax == nullptr ? range.amax() : BitCast<float>(*tensor_amax);
    const float scale = NonzeroScale<T>(amax / 448.0F);
    return {scale, Divider(scale)};
  }

  QUANTD_HD bool Store(int64_t span, const Params& params) const {
    if (tensor_amax == nullptr) scales[span] = Narrow<T>(params.scale);
    return true;
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const {
    // The library adds a zero point, which turns -0 into +0 but lets a tiny negative quotient
    // become the code of -0. Divider is not exact that close to zero, so the tiniest are redone.
    float quotient = params.divide(x);
    if (fabsf(quotient) < 0x1p-40F && x != 0) quotient = x / params.scale;
    return EncodeE4M3(RoundTo<T>(quotient) + 0.0F);
  }
};

// Finds the largest magnitude of all spans. The bits of finite magnitudes order as integers.
struct AmaxMeter : EncoderDefaults {
  static constexpr int kBits = 0;

  struct Params {
    float amax;
  };

  uint32_t* amax;

  QUANTD_HD static Params Choose(Range range, bool /*short_span*/) { return {range.amax()}; }
  QUANTD_HD bool Store(int64_t /*span*/, const Params& params) const {
    AtomicMax(amax, BitCast<uint32_t>(params.amax));
    return true;
  }
};

template <class T>
struct StoreTensorScale {
  Fp8Encoder<T> encoder;
  QUANTD_HD void operator()(int64_t /*step*/) const {
    *encoder.scales = Narrow<T>(encoder.Choose({}, false).scale);
  }
};

template <class T>
struct Fp8Decoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaledE4M3;

  struct Params {
    float scale;
  };
  // A shift that sends every index to 0.
  static constexpr int kWhole = 62;

  CodeStream codes;
  const T* scales;
  int64_t scale_cols;
  int rows_log2;
  int cols_log2;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    return {Widen(scales[(row >> rows_log2) * scale_cols + (col >> cols_log2)])};
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t col) const {
    return (((col >> cols_log2) + 1) << cols_log2) - col;
  }
  bool Regular(int64_t multiple, int64_t /*cols*/) const { return multiple <= kSquareSide; }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    return DecodeE4M3(code) * params.scale;
  }
};

// Parts: `codes` e4m3 in the tensor's shape; `scales` T [1], [..., 1] or [ceil(N/128),
// ceil(K/128)].
template <>
struct Format<Fp8> : Fp8 {
  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    const TensorInfo codes{DType::kF8E4M3, tensor.shape};
    if (scale == Scale::kTensor) {
      return {.parts = {{"codes", codes, 1}, {"scales", {tensor.dtype, {1}}}},
              .flat = true,
              .whole_quantize = true};
    }
    RequireFilledRows(kName, tensor);
    const int64_t cols = Cols(tensor.shape);
    const int64_t width = SizeOf(tensor.dtype);
    if (scale == Scale::kChannel) {
      return {.parts = {{"codes", codes, cols},
                        {"scales", {tensor.dtype, WithCols(tensor.shape, 1)}, width}}};
    }
    RequireRank("fp8:scale=block", tensor, 2, 2);
    const Shape squares{CeilDiv(tensor.shape[0], kSquareSide), CeilDiv(cols, kSquareSide)};
    return {.parts = {{"codes", codes, kSquareSide * cols},
                      {"scales", {tensor.dtype, squares}, squares[1] * width}},
            .unit = kSquareSide};
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    Fp8Encoder<T> encoder{{}, out.part<T>(1), nullptr};
    auto* codes = out.part<uint8_t>(0);
    if (scale == Scale::kBlock) {
      passes.Squares(encoder, values, out.rows, out.cols, codes);
    } else if (scale == Scale::kChannel) {
      passes.Spans(encoder, values, SpanGrid{out.elements(), out.cols, codes, out.cols});
    } else {
      // Any cut gives the same bytes; this one keeps a span in a thread block's registers.
      constexpr int64_t kSpan = 8192;
      const SpanGrid grid{out.elements(), kSpan, codes, kSpan};
      auto* amax = passes.template Scratch<uint32_t>(1);
      encoder.tensor_amax = amax;
      passes.ForEach(1, Clear<uint32_t>{amax});
      passes.Spans(AmaxMeter{{}, amax}, values, grid);
      passes.ForEach(1, StoreTensorScale<T>{encoder});
      passes.Spans(encoder, values, grid);
    }
  }

  template <class T>
  Fp8Decoder<T> Decoder(const Storage& in) const {
    constexpr int kWhole = Fp8Decoder<T>::kWhole;
    const CodeStream codes{in.part<uint8_t>(0), in.cols * 8, 8};
    if (scale == Scale::kBlock) {
      static_assert(kSquareSide == 1 << 7);
      return {codes, in.part<T>(1), CeilDiv(in.cols, kSquareSide), 7, 7};
    }
    return {codes, in.part<T>(1), 1, scale == Scale::kChannel ? 0 : kWhole, kWhole};
  }
};

}  // namespace quantd::format
