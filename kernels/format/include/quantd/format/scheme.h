// The schemes: each format's parameters, and their SPEC spelling. docs/formats.md has their parts.
//
// Fields() names a scheme's parameters as a SPEC and scheme.proto do. Later releases add
// parameters, at the ends of these structs.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "quantd/format/ggml_type.h"
#include "quantd/format/layout.h"
#include "quantd/format/numeric.h"

namespace quantd {

// Group-wise affine codes, as MLX stores them.
struct Affine {
  static constexpr std::string_view kName = "affine";

  enum class Recipe : uint8_t { kMlx, kMinMax };
  friend constexpr auto Names(Recipe /*tag*/) { return std::array{"mlx", "minmax"}; }

  int bits = 4;
  int group = 64;
  Recipe recipe = Recipe::kMlx;

  bool operator==(const Affine&) const = default;
  void Fields(auto&& field) {
    field("bits", bits);
    field("group", group);
    field("recipe", recipe);
  }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

// One scale and one shift for each row, as FBGEMM stores embedding tables.
struct Rowwise {
  static constexpr std::string_view kName = "rowwise";

  enum class Placement : uint8_t { kInline, kSeparate, kTrailer, kTrailerF32 };
  friend constexpr auto Names(Placement /*tag*/) {
    return std::array{"inline", "separate", "trailer", "trailer_f32"};
  }

  int bits = 4;
  Placement layout = Placement::kInline;

  bool operator==(const Rowwise&) const = default;
  void Fields(auto&& field) {
    field("bits", bits);
    field("layout", layout);
  }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;

  // Whether the scale and the shift are f32.
  bool wide() const { return layout == Placement::kTrailerF32; }
  int64_t CodeOffset() const { return layout == Placement::kInline ? 4 : 0; }
  int64_t RowBytes(int64_t cols) const {
    const int64_t params = wide() ? 8 : 4;
    return cols * bits / 8 + (layout == Placement::kSeparate ? 0 : params);
  }
};

// Values from 0 to 15, two to a byte, with no scale.
struct Uint4 {
  static constexpr std::string_view kName = "uint4";
  // The tensor's own element type, for the one format where it is not a float.
  using Element = uint8_t;

  enum class Order : uint8_t { kHighFirst, kLowFirst };
  friend constexpr auto Names(Order /*tag*/) { return std::array{"high_first", "low_first"}; }

  Order order = Order::kHighFirst;

  bool operator==(const Uint4&) const = default;
  void Fields(auto&& field) { field("order", order); }
  void Check() const;
  static Layout Describe(const TensorInfo& tensor);
};

namespace format {

enum class BlockwiseKind : uint8_t { kDynamic, kNf4, kFp4 };

// bitsandbytes' signed dynamic map (256 entries, ascending), and its 4-bit tables in code order.
std::span<const float> DynamicMap();
std::span<const float> Nf4Table();
std::span<const float> Fp4Table();

}  // namespace format

// bitsandbytes' blockwise formats: 8-bit, NF4 and FP4, with plain or nested scales.
template <format::BlockwiseKind kKind>
struct Blockwise {
  static constexpr int kBits = kKind == format::BlockwiseKind::kDynamic ? 8 : 4;
  static constexpr std::string_view kName = kBits == 8                             ? "blockwise8"
                                            : kKind == format::BlockwiseKind::kNf4 ? "nf4"
                                                                                   : "fp4";

  int block = kBits == 8 ? 4096 : 64;
  bool nested = false;
  // Replace the built-in tables when not empty. A table of 256 entries must be ascending.
  std::vector<float> codebook = {};
  std::vector<float> nested_codebook = {};
  // Quantize uses this in place of the scales' mean, whose last bits differ between libraries.
  std::optional<float> offset = {};

  bool operator==(const Blockwise&) const = default;
  void Fields(auto&& field) {
    field("block", block);
    field("nested", nested);
    field("codebook", codebook);
    field("nested_codebook", nested_codebook);
    field("offset", offset);
  }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;

  int nested_block() const { return kBits == 8 ? block : 256; }

  // The tables in use, built-in or given.
  std::span<const float> table() const {
    if (!codebook.empty()) return codebook;
    if constexpr (kBits == 8) return format::DynamicMap();
    return kKind == format::BlockwiseKind::kNf4 ? format::Nf4Table() : format::Fp4Table();
  }
  std::span<const float> nested_table() const {
    return nested_codebook.empty() ? format::DynamicMap() : nested_codebook;
  }
};

using Blockwise8 = Blockwise<format::BlockwiseKind::kDynamic>;
using Nf4 = Blockwise<format::BlockwiseKind::kNf4>;
using Fp4 = Blockwise<format::BlockwiseKind::kFp4>;

// LLM.int8: signed codes scaled by row, with outlier columns set aside.
struct Int8 {
  static constexpr std::string_view kName = "int8";

  // Magnitudes from here up are outliers; 0 turns them off. In a matmul it applies to `x`.
  float threshold = 0;

  bool operator==(const Int8&) const = default;
  void Fields(auto&& field) { field("threshold", threshold); }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

// The int32 product of two LLM.int8 matrices. Dequantize only.
struct Int8Product {
  static constexpr std::string_view kName = "int8_product";

  std::optional<DType> bias = {};

  bool operator==(const Int8Product&) const = default;
  void Fields(auto&& field) { field("bias", bias); }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

// FP8 e4m3 with one multiplier for the tensor, for each row, or for each 128x128 block.
struct Fp8 {
  static constexpr std::string_view kName = "fp8";

  enum class Scale : uint8_t { kTensor, kChannel, kBlock };
  friend constexpr auto Names(Scale /*tag*/) { return std::array{"tensor", "channel", "block"}; }

  Scale scale = Scale::kTensor;

  bool operator==(const Fp8&) const = default;
  void Fields(auto&& field) { field("scale", scale); }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

// compressed-tensors' `pack-quantized`.
struct Int4 {
  static constexpr std::string_view kName = "int4";

  int group = 128;
  bool symmetric = true;
  // Only for reading: activation order comes from calibration.
  bool g_idx = false;

  bool operator==(const Int4&) const = default;
  void Fields(auto&& field) {
    field("group", group);
    field("symmetric", symmetric);
    field("g_idx", g_idx);
  }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
  void CheckWritable(const TensorInfo& tensor) const;
};

// Read only.
struct Gptq {
  static constexpr std::string_view kName = "gptq";

  int group = 128;
  // 1 for `checkpoint_format` gptq, 2 for gptq_v2.
  int version = 1;
  bool g_idx = false;

  bool operator==(const Gptq&) const = default;
  void Fields(auto&& field) {
    field("group", group);
    field("version", version);
    field("g_idx", g_idx);
  }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

// AWQ's `gemm` packing. Read only.
struct Awq {
  static constexpr std::string_view kName = "awq";

  int group = 128;

  bool operator==(const Awq&) const = default;
  void Fields(auto&& field) { field("group", group); }
  void Check() const;
  Layout Describe(const TensorInfo& tensor) const;
};

namespace format {
// For the two members that a generic visitor may call on any scheme.
template <class S>
void CheckOne(const S& scheme);
template <class S>
Layout DescribeOne(const S& scheme, const TensorInfo& tensor);
}  // namespace format

// compressed-tensors' `int-quantized`: the weights of W8A8, in int8 with a scale for each row.
struct W8 {
  static constexpr std::string_view kName = "w8";

  bool operator==(const W8&) const = default;
  void Fields(auto&& /*field*/) {}
  void Check() const { format::CheckOne(*this); }
  Layout Describe(const TensorInfo& tensor) const { return format::DescribeOne(*this, tensor); }
};

// GPTQ's packing of 8-bit codes, with the parameters of Gptq. Dequantize only.
struct Gptq8 {
  static constexpr std::string_view kName = "gptq8";

  int group = 128;
  int version = 1;
  bool g_idx = false;

  bool operator==(const Gptq8&) const = default;
  void Fields(auto&& field) {
    field("group", group);
    field("version", version);
    field("g_idx", g_idx);
  }
  void Check() const { format::CheckOne(*this); }
  Layout Describe(const TensorInfo& tensor) const { return format::DescribeOne(*this, tensor); }
};

// One of ggml's types, as GGUF files hold it.
template <GgmlType kType>
struct Ggml {
  static constexpr std::string_view kName = Name(kType);

  bool operator==(const Ggml&) const = default;
  void Fields(auto&& /*field*/) {}
  void Check() const { format::CheckOne(*this); }
  Layout Describe(const TensorInfo& tensor) const { return format::DescribeOne(*this, tensor); }
};

// NOLINTBEGIN(readability-identifier-naming): ggml's names
using Q4_0 = Ggml<GgmlType::kQ4_0>;
using Q4_1 = Ggml<GgmlType::kQ4_1>;
using Q5_0 = Ggml<GgmlType::kQ5_0>;
using Q5_1 = Ggml<GgmlType::kQ5_1>;
using Q8_0 = Ggml<GgmlType::kQ8_0>;
using Q2_K = Ggml<GgmlType::kQ2_K>;
using Q3_K = Ggml<GgmlType::kQ3_K>;
using Q4_K = Ggml<GgmlType::kQ4_K>;
using Q5_K = Ggml<GgmlType::kQ5_K>;
using Q6_K = Ggml<GgmlType::kQ6_K>;
using Iq4_Nl = Ggml<GgmlType::kIq4_Nl>;
using Iq4_Xs = Ggml<GgmlType::kIq4_Xs>;
// NOLINTEND(readability-identifier-naming)

// Whose layout and rounding a microscaled format has. Only MXFP4 has ggml's, and only NVFP4 has
// ModelOpt's, which is read only.
enum class MicroRecipe : uint8_t { kCompressedTensors, kMlx, kGgml, kModelOpt };
constexpr auto Names(MicroRecipe /*tag*/) {
  return std::array{"compressed_tensors", "mlx", "ggml", "modelopt"};
}

// Floats of 4 or 8 bits, with a power of two for each 32.
template <int kCodeBits>
struct Mxfp {
  static constexpr std::string_view kName = kCodeBits == 4 ? "mxfp4" : "mxfp8";

  MicroRecipe recipe = MicroRecipe::kCompressedTensors;

  bool operator==(const Mxfp&) const = default;
  void Fields(auto&& field) { field("recipe", recipe); }
  void Check() const { format::CheckOne(*this); }
  Layout Describe(const TensorInfo& tensor) const { return format::DescribeOne(*this, tensor); }
};

using Mxfp4 = Mxfp<4>;
using Mxfp8 = Mxfp<8>;

// Floats of 4 bits, with an e4m3 scale for each 16 and, except in MLX, one for the tensor.
struct Nvfp4 {
  static constexpr std::string_view kName = "nvfp4";

  MicroRecipe recipe = MicroRecipe::kCompressedTensors;
  // Quantize makes the tensor's scale for this magnitude, and not for its own greatest. So layers
  // that an engine fuses can have the same.
  std::optional<float> amax = {};

  bool operator==(const Nvfp4&) const = default;
  void Fields(auto&& field) {
    field("recipe", recipe);
    field("amax", amax);
  }
  void Check() const { format::CheckOne(*this); }
  Layout Describe(const TensorInfo& tensor) const { return format::DescribeOne(*this, tensor); }
};

// Later releases add alternatives, so give a visitor a generic case.
using Scheme = std::variant<Affine, Rowwise, Uint4, Blockwise8, Nf4, Fp4, Int8, Int8Product, Fp8,
                            Int4, Gptq, Awq, W8, Gptq8, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K,
                            Q4_K, Q5_K, Q6_K, Iq4_Nl, Iq4_Xs, Mxfp4, Mxfp8, Nvfp4>;

// Empty for a scheme that GGUF files cannot hold.
std::optional<GgmlType> GgmlTypeOf(const Scheme& scheme);
Scheme SchemeOf(GgmlType type);

// A quantized tensor, without its bytes.
struct QuantizedInfo {
  Scheme scheme;
  // The type and shape of the values: what Quantize takes and Dequantize gives.
  TensorInfo tensor;

  bool operator==(const QuantizedInfo&) const = default;
};

std::string_view Name(const Scheme& scheme);

// The SPEC of a scheme, such as "affine:bits=4,group=64,recipe=mlx".
std::string ToString(const Scheme& scheme);

namespace format {

// Every scheme, with its default parameters.
const std::vector<Scheme>& AllSchemes();

// The functions below throw FormatError.

// Reads a SPEC. Case and spaces do not matter, and a parameter left out takes its default.
Scheme ParseSpec(std::string_view spec);
void Check(const Scheme& scheme);
Layout Describe(const QuantizedInfo& info);

template <class S>
void CheckOne(const S& scheme) {
  Check(scheme);
}
template <class S>
Layout DescribeOne(const S& scheme, const TensorInfo& tensor) {
  return Describe({scheme, tensor});
}

}  // namespace format
}  // namespace quantd
