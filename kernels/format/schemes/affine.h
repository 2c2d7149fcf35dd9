// Group-wise affine codes, as MLX stores them.
#pragma once

#include <bit>

#include "kernels/format/codec.h"

namespace quantd::format {

template <class T, int kWidth>
struct AffineEncoder : EncoderDefaults {
  static constexpr int kBits = kWidth;
  static constexpr bool kShortSpans = true;
  static constexpr bool kShortSpansOnly = true;
  static constexpr float kTop = (1 << kBits) - 1;

  struct Params {
    float scale;
    float bias;
    Divider divide;
  };

  T* scales;
  T* biases;
  bool minmax;

  QUANTD_HD Params Choose(Range range, bool /*short_span*/) const {
    float scale = (range.hi - range.lo) / kTop;
    float bias = range.lo;
    if (!minmax) {
      // Code 0 is the extreme of larger magnitude, and the step is bent to put 0.0 on the grid.
      const bool from_lo = fabsf(range.lo) > fabsf(range.hi);
      const float edge = from_lo ? range.lo : range.hi;
      scale = from_lo ? Max(scale, 1e-7F) : -Max(scale, 1e-7F);
      const float steps = Nearest(edge / scale);
      bias = steps != 0 ? edge : 0.0F;
      if (steps != 0) scale = edge / steps;
    }
    // With a scale of 0 every value is within rounding of the bias, and gets code 0.
    return {scale, bias, Divider(scale == 0 ? 1.0F : scale)};
  }

  QUANTD_HD bool Store(int64_t span, const Params& params) const {
    scales[span] = Narrow<T>(params.scale);
    biases[span] = Narrow<T>(params.bias);
    return IsFinite(RoundTo<T>(params.scale));
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const {
    return NearestCode(params.divide(x - params.bias), kTop);
  }
};

template <class T>
struct AffineDecoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaleAndBias;

  struct Params {
    float scale;
    float bias;
  };

  CodeStream codes;
  const T* scales;
  const T* biases;
  int64_t width;
  int group_log2;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    const int64_t group = (row * width + col) >> group_log2;
    return {Widen(scales[group]), Widen(biases[group])};
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t col) const {
    return (1 << group_log2) - (col & ((1 << group_log2) - 1));
  }
  bool Regular(int64_t multiple, int64_t /*cols*/) const { return multiple <= 1 << group_log2; }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    return RoundTo<T>(CodeValue(code) * params.scale) + params.bias;
  }
};

// Parts: `codes` u32 [..., K*bits/32], low first; `scales` and `biases` T [..., K/group].
template <>
struct Format<Affine> : Affine {
  // As in MLX, a matmul of two different float types gives f32.
  static constexpr bool kPromotes = true;

  void Validate() const {
    RequireOneOf(kName, "bits", bits, {2, 3, 4, 5, 6, 8});
    RequireOneOf(kName, "group", group, {32, 64, 128});
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    RequireRank(kName, tensor, 2, kMaxRank);
    RequireColsMultiple(kName, tensor, group, "the group size");
    const int64_t cols = Cols(tensor.shape);
    const TensorInfo params{tensor.dtype, WithCols(tensor.shape, cols / group)};
    return {.parts = {{"codes",
                       {DType::kU32, WithCols(tensor.shape, cols * bits / 32)},
                       group * bits / 8},
                      {"scales", params, SizeOf(tensor.dtype)},
                      {"biases", params, SizeOf(tensor.dtype)}},
            .flat = true,
            .unit = group};
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const auto run = [&]<int kBits>() {
      passes.Spans(
          AffineEncoder<T, kBits>{{}, out.part<T>(1), out.part<T>(2), recipe == Recipe::kMinMax},
          values, SpanGrid{out.elements(), group, out.part<uint8_t>(0), group * kBits / 8});
    };
    VisitWidth<2, 3, 4, 5, 6, 8>(bits, run);
  }

  template <class T>
  AffineDecoder<T> Decoder(const Storage& in) const {
    return {{in.part<uint8_t>(0), in.cols * bits, bits},
            in.part<T>(1),
            in.part<T>(2),
            in.cols,
            std::countr_zero(static_cast<unsigned>(group))};
  }
};

}  // namespace quantd::format
