// int8 with one multiplier for each row, as compressed-tensors stores the weights of W8A8.
#pragma once

#include "kernels/format/codec.h"
#include "kernels/format/schemes/fp8.h"

namespace quantd::format {

// The library computes in T, so every step rounds to T.
template <class T>
struct W8Encoder : EncoderDefaults {
  static constexpr int kBits = 8;

  struct Params {
    float scale;
    Divider divide;
  };

  T* scales;

  QUANTD_HD static Params Choose(Range range, bool /*short_span*/) {
    const float scale = NonzeroScale<T>(range.amax() / 127.5F);
    return {scale, Divider(scale)};
  }

  QUANTD_HD bool Store(int64_t row, const Params& params) const {
    scales[row] = Narrow<T>(params.scale);
    return true;
  }

  QUANTD_HD static uint32_t Encode(float x, const Params& params) {
    return NearestInt(Clamp(RoundTo<T>(params.divide(x)), -128.0F, 127.0F)) & 0xff;
  }
};

template <class T>
struct W8Decoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaledTable;

  struct Params {
    float scale;
  };

  CodeStream codes;
  const T* scales;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t /*col*/) const { return {Widen(scales[row])}; }
  QUANTD_HD static int64_t SpanLeft(int64_t /*row*/, int64_t /*col*/) { return kMaxElements; }
  static bool Regular(int64_t /*multiple*/, int64_t /*cols*/) { return true; }
  QUANTD_HD static float Value(uint32_t code, const Params& params) {
    return (CodeValue(code ^ 0x80) - 128.0F) * params.scale;
  }
};

// Parts: `codes` i8 in the tensor's shape, and `scales` T [..., 1].
template <>
struct Format<W8> : W8 {
  static Layout LayoutOf(const TensorInfo& tensor) {
    RequireFloat(kName, tensor);
    RequireFilledRows(kName, tensor);
    const TensorInfo codes{DType::kI8, tensor.shape};
    const TensorInfo scales{tensor.dtype, WithCols(tensor.shape, 1)};
    return {
        .parts = {{"codes", codes, Cols(tensor.shape)}, {"scales", scales, SizeOf(tensor.dtype)}}};
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    passes.Spans(W8Encoder<T>{{}, out.part<T>(1)}, values,
                 SpanGrid{out.elements(), out.cols, out.part<uint8_t>(0), out.cols});
  }

  template <class T>
  static W8Decoder<T> Decoder(const Storage& in) {
    return {{in.part<uint8_t>(0), in.cols * 8, 8}, in.part<T>(1)};
  }

  // For a GPU's matmul.
  static std::array<float, 256> Tables() {
    std::array<float, 256> values{};
    for (uint32_t code = 0; code < 256; ++code)
      values.at(code) = W8Decoder<float>::Value(code, {1});
    return values;
  }
};

}  // namespace quantd::format
