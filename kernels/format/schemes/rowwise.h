// One scale and one shift for each row, as FBGEMM stores embedding tables.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

// One value of type U in each row. Rows are not padded, so it can lie at any address.
template <class U>
struct RowField {
  uint8_t* base;
  int64_t stride;

  QUANTD_HD float Get(int64_t row) const {
    U value;
    memcpy(&value, base + row * stride, sizeof(U));
    return Widen(value);
  }
  QUANTD_HD void Set(int64_t row, float x) const {
    U value = Narrow<U>(x);
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<U, F16>) {
      // ptxas 13.0 compiles a byte store of a single converted half as a conversion to an integer.
      uint32_t pair = 0;
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0F));
      value.bits = static_cast<uint16_t>(pair >> 16);
    }
#endif
    memcpy(base + row * stride, &value, sizeof(U));
  }
};

// U is the stored type of the scale and the shift: F16, or float for FBGEMM's 8-bit rows.
template <class U, int kWidth>
struct RowwiseEncoder : EncoderDefaults {
  static constexpr int kBits = kWidth;
  static constexpr float kTop = (1 << kBits) - 1;

  struct Params {
    float scale;
    float shift;
    float inverse;
  };

  RowField<U> scales;
  RowField<U> shifts;

  QUANTD_HD Params Choose(Range range, bool /*short_span*/) const {
    const float shift = RoundTo<U>(range.lo);
    const float extent = range.hi - shift;
    const float scale = RoundTo<U>(extent / kTop);
    if constexpr (std::is_same_v<U, float>) {
      return {scale, shift, kTop / (extent + 1e-8F)};
    } else {
      const float nonzero = scale == 0 ? 1.0F : scale;
      return {nonzero, shift, 1.0F / nonzero};
    }
  }

  QUANTD_HD bool Store(int64_t row, const Params& params) const {
    scales.Set(row, params.scale);
    shifts.Set(row, params.shift);
    return IsFinite(params.scale) && IsFinite(params.shift);
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const {
    return NearestCode((x - params.shift) * params.inverse, kTop);
  }
};

template <class T>
struct RowwiseDecoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaleAndShift;

  struct Params {
    float scale;
    float shift;
  };

  CodeStream codes;
  uint8_t* scales;
  uint8_t* shifts;
  int64_t stride;
  // Whether the scale and the shift are f32.
  bool wide;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t /*col*/) const {
    if (wide) {
      return {RowField<float>{scales, stride}.Get(row), RowField<float>{shifts, stride}.Get(row)};
    }
    return {RowField<F16>{scales, stride}.Get(row), RowField<F16>{shifts, stride}.Get(row)};
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t /*col*/) const { return kMaxElements; }
  bool Regular(int64_t /*multiple*/, int64_t /*cols*/) const { return true; }
  bool Packable() const { return !wide; }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    if (wide || std::is_same_v<T, float>) return fmaf(CodeValue(code), params.scale, params.shift);
    // The product of a code and an f16 is exact in f32.
    return AddToOdd(CodeValue(code) * params.scale, params.shift);
  }
};

// Parts: `codes` u8 [..., bytes of a row]; with the separate layout also `scales` and `shifts`,
// f16 [...].
template <>
struct Format<Rowwise> : Rowwise {
  void Validate() const {
    RequireOneOf(kName, "bits", bits, {2, 4, 8});
    Require(!wide() || bits == 8, "rowwise: layout=trailer_f32 needs bits=8, not bits=", bits);
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    RequireFilledRows(kName, tensor);
    RequireColsMultiple(kName, tensor, 8 / bits, "the number of codes in a byte");
    const int64_t row_bytes = RowBytes(Cols(tensor.shape));
    Layout result{.parts = {{"codes", {DType::kU8, WithCols(tensor.shape, row_bytes)}, row_bytes}}};
    if (layout == Placement::kSeparate) {
      const TensorInfo params{DType::kF16, Shape(tensor.shape.begin(), tensor.shape.end() - 1)};
      result.parts.push_back({"scales", params, 2});
      result.parts.push_back({"shifts", params, 2});
    }
    return result;
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const auto at = Decoder<T>(out);
    const SpanGrid grid{out.elements(), out.cols, At(out.part<uint8_t>(0), CodeOffset()),
                        RowBytes(out.cols)};
    const auto run = [&]<int kBits, class U = F16>() {
      passes.Spans(RowwiseEncoder<U, kBits>{{}, {at.scales, at.stride}, {at.shifts, at.stride}},
                   values, grid);
    };
    if (wide()) {
      run.template operator()<8, float>();
    } else {
      VisitWidth<2, 4, 8>(bits, run);
    }
  }

  template <class T>
  RowwiseDecoder<T> Decoder(const Storage& in) const {
    auto* rows = in.part<uint8_t>(0);
    const int64_t row_bytes = RowBytes(in.cols);
    const CodeStream codes{At(rows, CodeOffset()), row_bytes * 8, bits};
    if (layout == Placement::kSeparate) {
      return {codes, in.part<uint8_t>(1), in.part<uint8_t>(2), 2, false};
    }
    uint8_t* scales = layout == Placement::kInline ? rows : At(rows, in.cols * bits / 8);
    return {codes, scales, At(scales, wide() ? 4 : 2), row_bytes, wide()};
  }
};

}  // namespace quantd::format
