// MXFP4, MXFP8 and NVFP4: small floats, with one byte of scale for each short group.
#pragma once

#include "kernels/format/codec.h"
#include "kernels/format/schemes/fp8.h"

namespace quantd::format {

QUANTD_HD float DecodeE2M1(uint32_t code) {
#ifdef __CUDA_ARCH__
  // Subnormal floats cost nothing here.
  return BitCast<float>(code * (1U << 22 | 1U << 28) & 0x81c00000U) * 0x1p126F;
#else
  const uint32_t low = code & 7;
  const uint32_t magnitude = low < 2 ? low * (126U << 23) : (low + 252) << 22;
  return BitCast<float>(magnitude | (code & 8) << 28);
#endif
}

// Saturates at 6. MLX takes ties toward zero and has no -0; the others take them to the even code.
QUANTD_HD uint32_t EncodeE2M1(float y, bool as_mlx) {
#ifdef __CUDA_ARCH__
  // Adding the shifter rounds to half the binade's start, and leaves those halves in the last bits.
  const float size = fminf(fabsf(y), 6);
  const uint32_t binade = BitCast<uint32_t>(fmaxf(size, 1)) & kExponentBits;
  const auto start = BitCast<float>(binade);
  const float halves = as_mlx ? __fmaf_ru(start, 0x1.8p22F, fmaf(start, -0.25F, size))
                              : fmaf(start, 0x1.8p22F, size);
  const uint32_t low = (BitCast<uint32_t>(halves) + (binade >> 22) + 2) & 7;
#else
  const float size = fabsf(y);
  const auto above = [size](float limit) -> uint32_t { return size > limit ? 1 : 0; };
  const uint32_t nudge = as_mlx ? 0 : 1;
  const auto from = [&](float limit) {
    return above(BitCast<float>(BitCast<uint32_t>(limit) - nudge));
  };
  const uint32_t low =
      above(0.25F) + from(0.75F) + above(1.25F) + from(1.75F) + above(2.5F) + from(3.5F) + above(5);
#endif
  return low | (y < (as_mlx ? -0.25F : 0.0F) ? 8 : 0);
}

// What a microscaled format's scales mean, and how each library chooses them.
struct MicroScales {
  int bits;
  // NVFP4's are e4m3, and the others' powers of two.
  bool nv;
  MicroRecipe recipe;
  DType dtype;
  uint8_t* bytes;
  // Null if there is none.
  float* global;

  QUANTD_HD int group() const { return nv ? 16 : 32; }
  QUANTD_HD bool as_mlx() const { return recipe == MicroRecipe::kMlx; }

  QUANTD_HD float Decode(uint32_t byte) const {
    return Complete(nv ? DecodeE4M3(byte) : BitCast<float>(byte == 0 ? 1U << 22 : byte << 23));
  }
  // From the number that a byte holds to the scale that it stands for.
  QUANTD_HD float Complete(float scale) const {
    if (as_mlx()) return RoundAs(dtype, scale);
    if (!nv) return scale;
    return recipe == MicroRecipe::kModelOpt ? scale * *global : scale / *global;
  }

  QUANTD_HD uint32_t Choose(float amax) const {
    if (!as_mlx() && !nv) return ChooseExponent(amax);
    const float ratio = RoundAs(dtype, amax / (bits == 4 ? 6.0F : 448.0F));
    if (!nv) {
      if (ratio == 0) return 127;
      return NearestInt(Max(RoundAs(dtype, Log2(ratio)), -127.0F)) + 127;
    }
    if (as_mlx()) return EncodeE4M3(ratio);
    const uint32_t byte = EncodeE4M3(*global * ratio);
    return byte == 0 ? 0x20 : byte;
  }

  // For a tensor whose greatest magnitude is `amax`.
  QUANTD_HD float ChooseGlobal(float amax) const {
    const float least = dtype == DType::kF16 ? 0x1p-14F : 0x1p-126F;
    const float scale = RoundAs(dtype, RoundAs(dtype, 1 / Max(amax, least)) * 2688);
    return IsFinite(scale) ? scale : 1;
  }

 private:
  // compressed-tensors rounds on the bits of the tensor's type, up from 1.75 times a power of two.
  QUANTD_HD uint32_t ChooseExponent(float amax) const {
    if (dtype == DType::kF16 && amax < 0x1p-14F) amax = amax < 0x1.8p-15F ? 0 : 0x1p-14F;
    const int byte = Max(((BitCast<int32_t>(amax) + (1 << 21)) >> 23) - (bits == 4 ? 2 : 8), 0);
    return RoundAs(dtype, Decode(byte)) == 0 ? 127 : byte;
  }
};

template <class T, int kCodeBits>
struct MicroEncoder : EncoderDefaults {
  static constexpr int kBits = kCodeBits;

  struct Params {
    uint32_t byte;
    float scale;
  };

  MicroScales scales;

  QUANTD_HD Params Choose(Range range, bool /*short_span*/) const {
    const uint32_t byte = scales.Choose(range.amax());
    const float scale = scales.Decode(byte);
    // Every code is then 0.
    return {byte, scale == 0 ? INFINITY : scale};
  }

  QUANTD_HD bool Store(int64_t span, const Params& params) const {
    scales.bytes[span] = params.byte;
    return true;
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const { return Code(x / params.scale); }

  QUANTD_HD uint32_t Code(float exact) const {
    const float y = scales.nv && !scales.as_mlx() ? exact : RoundTo<T>(exact);
    if constexpr (kBits == 4) return EncodeE2M1(y, scales.as_mlx());
    return EncodeE4M3(y + (scales.as_mlx() ? -0.0F : 0.0F));
  }
};

// A ForEach body, for one step.
struct StoreGlobalScale {
  MicroScales scales;
  const uint32_t* measured;
  // Used if it is not 0.
  float given;

  QUANTD_HD void operator()(int64_t /*step*/) const {
    *scales.global = scales.ChooseGlobal(given != 0 ? given : BitCast<float>(*measured));
  }
};

template <int kBits>
struct MicroDecoder {
  static constexpr Unpacking kUnpacking =
      kBits == 4 ? Unpacking::kScaledE2M1 : Unpacking::kScaledTable;

  struct Params {
    float scale;
  };

  CodeStream codes;
  MicroScales scales;
  int64_t width;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    return {scales.Decode(ByteAt(row, col))};
  }
  QUANTD_HD uint32_t ByteAt(int64_t row, int64_t col) const {
    return scales.bytes[(row * width + col) >> (scales.nv ? 4 : 5)];
  }
  // Of a scale that is a power of two. For 0 and infinity it is far beyond any other.
  QUANTD_HD int ExponentAt(int64_t row, int64_t col) const {
    const float scale = ParamsAt(row, col).scale;
    return scale == 0 ? -999 : (IsFinite(scale) ? static_cast<int>(ByteAt(row, col)) - 127 : 999);
  }
  QUANTD_HD int64_t SpanLeft(int64_t /*row*/, int64_t col) const {
    return scales.group() - (col & (scales.group() - 1));
  }
  bool Regular(int64_t multiple, int64_t /*cols*/) const { return multiple <= scales.group(); }
  QUANTD_HD static float Value(uint32_t code, const Params& params) {
    return (kBits == 4 ? DecodeE2M1(code) : DecodeE4M3(code)) * params.scale;
  }
};

// Parts: `codes`, low first; `scales` [..., K / group]; and `global_scale` f32 [1] in NVFP4, other
// than MLX's.
template <class S, int kBits, bool kNv>
struct MicroFormat : S {
  bool has_global() const { return kNv && this->recipe != MicroRecipe::kMlx; }

  void Validate() const {
    Require(this->recipe != MicroRecipe::kGgml, S::kName, ": recipe=ggml is for mxfp4");
    Require(kNv || this->recipe != MicroRecipe::kModelOpt, S::kName,
            ": recipe=modelopt is for nvfp4");
    if constexpr (kNv) {
      const float amax = this->amax.value_or(1);
      Require(IsFinite(amax) && amax > 0, "nvfp4: amax=", amax, " must be finite and positive");
      Require(has_global() || !this->amax, "nvfp4: recipe=mlx has no scale that amax could set");
    }
  }

  void ValidateWritable(const TensorInfo& /*tensor*/) const {
    Require(this->recipe != MicroRecipe::kModelOpt,
            "nvfp4: recipe=modelopt can be read but not written");
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    constexpr int64_t kGroup = kNv ? 16 : 32;
    RequireFloat(S::kName, tensor);
    RequireRank(S::kName, tensor, 1, kMaxRank);
    RequireColsMultiple(S::kName, tensor, kGroup, "the values in a group");
    const bool mlx = this->recipe == MicroRecipe::kMlx;
    const DType codes = mlx ? DType::kU32 : (kBits == 8 ? DType::kF8E4M3 : DType::kU8);
    const int64_t row_bytes = Cols(tensor.shape) * kBits / 8;
    const int64_t groups = Cols(tensor.shape) / kGroup;
    const DType scales = has_global() ? DType::kF8E4M3 : DType::kU8;
    Layout layout{
        .parts = {{"codes", {codes, WithCols(tensor.shape, row_bytes / SizeOf(codes))}, row_bytes},
                  {"scales", {scales, WithCols(tensor.shape, groups)}, groups}},
        .whole_quantize = has_global()};
    if (has_global()) layout.parts.push_back({"global_scale", {DType::kF32, {1}}});
    return layout;
  }

  MicroScales Scales(DType dtype, const Storage& at) const {
    return {kBits,
            kNv,
            this->recipe,
            dtype,
            at.part<uint8_t>(1),
            has_global() ? at.part<float>(2) : nullptr};
  }

  // Sets the scale of the whole tensor, if there is one.
  template <class T, class Passes>
  void SetGlobal(const T* values, int64_t count, const MicroScales& scales, Passes& passes) const {
    if constexpr (kNv) {
      if (!has_global()) return;
      auto* measured = passes.template Scratch<uint32_t>(1);
      passes.ForEach(1, Clear<uint32_t>{measured});
      if (!this->amax) passes.Spans(AmaxMeter{{}, measured}, values, SpanGrid{count, 8192});
      passes.ForEach(1, StoreGlobalScale{scales, measured, this->amax.value_or(0)});
    }
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const MicroScales scales = Scales(kDTypeOf<T>, out);
    SetGlobal(values, out.elements(), scales, passes);
    passes.Spans(
        MicroEncoder<T, kBits>{{}, scales}, values,
        SpanGrid{out.elements(), scales.group(), out.part<uint8_t>(0), scales.group() * kBits / 8});
  }

  template <class T>
  MicroDecoder<kBits> Decoder(const Storage& in) const {
    return {{in.part<uint8_t>(0), in.cols * kBits, kBits}, Scales(kDTypeOf<T>, in), in.cols};
  }
};

template <int kBits>
struct Format<Mxfp<kBits>> : MicroFormat<Mxfp<kBits>, kBits, false> {
  // For a GPU's matmul.
  static std::array<float, 256> Tables()
    requires(kBits == 8)
  {
    std::array<float, 256> values{};
    for (uint32_t code = 0; code < 256; ++code) values.at(code) = DecodeE4M3(code);
    return values;
  }
};
template <>
struct Format<Nvfp4> : MicroFormat<Nvfp4, 4, true> {};

}  // namespace quantd::format
