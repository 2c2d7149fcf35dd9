// bitsandbytes' blockwise formats: 8-bit, NF4 and FP4, with plain or nested scales.
#pragma once

#include <array>
#include <bit>

#include "kernels/format/codebook.h"
#include "kernels/format/codec.h"

namespace quantd::format {

// kOneStep is for the built-in tables, whose search needs no loop.
template <int kWidth, bool kOneStep>
struct BlockwiseEncoder : EncoderDefaults {
  static constexpr int kBits = kWidth;
  static constexpr bool kHighFirst = kBits == 4;
  static constexpr bool kShortSpans = kOneStep;

  struct Params {
    float absmax;
    float inverse;
    // The library divides in a short last block and multiplies in all the others.
    bool divide;
    int steps;
    uint64_t code_of_rank;
  };

  float* absmax;
  // A backend may point this at a closer copy.
  const Codebook* table;

  QUANTD_HD Params Choose(Range range, bool short_span) const {
    const float floored = Max(range.amax(), 1e-38F);
    return {short_span ? floored : range.amax(), 1.0F / floored, short_span, table->steps,
            table->code_of_rank};
  }

  QUANTD_HD bool Store(int64_t block, const Params& params) const {
    absmax[block] = params.absmax;
    return true;
  }

  QUANTD_HD uint32_t Encode(float x, const Params& params) const {
    const uint32_t rank = table->Rank(params.divide ? x / params.absmax : x * params.inverse,
                                      kOneStep ? 1 : params.steps);
    return kBits == 8 ? rank : static_cast<uint32_t>(params.code_of_rank >> (4 * rank)) & 15;
  }

  QUANTD_HD uint32_t PadCode(const Params& params) const { return Encode(0.0F, params); }
};

struct BlockwiseDecoder {
  static constexpr Unpacking kUnpacking = Unpacking::kScaledTable;

  struct Params {
    float absmax;
  };

  CodeStream codes;
  // A backend may point this at a closer copy.
  const float* values;
  // f32, or 8-bit codes when `nested_absmax` is set.
  const void* absmax;
  const float* nested_absmax;
  const float* offset;
  const float* nested_values;
  int64_t width;
  int block_log2;
  int nested_log2;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t col) const {
    const int64_t block = (row * width + col) >> block_log2;
    if (nested_absmax == nullptr) return {static_cast<const float*>(absmax)[block]};
    const uint8_t code = static_cast<const uint8_t*>(absmax)[block];
    return {nested_values[code] * nested_absmax[block >> nested_log2] + *offset};
  }
  QUANTD_HD int64_t SpanLeft(int64_t row, int64_t col) const {
    return (1 << block_log2) - ((row * width + col) & ((1 << block_log2) - 1));
  }
  bool Regular(int64_t multiple, int64_t cols) const {
    return multiple <= 1 << block_log2 && cols % multiple == 0;
  }
  QUANTD_HD float Value(uint32_t code, const Params& params) const {
    return values[code] * params.absmax;
  }
};

// One level of a sum in f64 whose order is the same on every backend: sums[i] adds every
// `lanes`-th value, starting from values[i].
template <class U>
struct StridedSum {
  const U* values;
  int64_t count;
  int64_t lanes;
  double* sums;

  QUANTD_HD void operator()(int64_t lane) const {
    double sum = 0;
    for (int64_t i = lane; i < count; i += lanes) sum += values[i];
    sums[lane] = sum;
  }
};

// The lane counts fix the order of that sum, and with it the bytes of nested tensors.
inline constexpr int64_t kSumLanes = int64_t{1} << 15;
inline constexpr int kSumFanIn = 32;

// Subtracts the offset from each scale and stores the offset. Step 0 runs even with no scales.
struct CenterScales {
  float* absmax;
  int64_t count;
  // Null when the caller gave the offset.
  const double* sum;
  float given;
  float* offset;

  QUANTD_HD static float Mean(double sum, int64_t count) {
    return static_cast<float>(sum / static_cast<double>(Max<int64_t>(count, 1)));
  }
  // After bad input some scales are unwritten, and must not be reported in its place.
  QUANTD_HD static float Centered(float scale, float mean) {
    return IsFinite(scale - mean) ? scale - mean : 0.0F;
  }

  QUANTD_HD void operator()(int64_t i) const {
    const float mean = sum == nullptr ? given : Mean(*sum, count);
    if (i == 0) *offset = mean;
    if (i < count) absmax[i] = Centered(absmax[i], mean);
  }
};

// Parts: `codes` (u8 in the tensor's shape, or u8 [ceil(n/2), 1] with the high nibble first) and
// `absmax` f32 [blocks]. When nested, `absmax` is u8, with `nested_absmax` f32 and `offset` f32
// [1].
template <BlockwiseKind kKind>
struct Format<Blockwise<kKind>> : Blockwise<kKind> {
  using Base = Blockwise<kKind>;
  using Base::block, Base::codebook, Base::nested, Base::nested_codebook, Base::offset;
  using Base::kBits, Base::kName, Base::nested_block, Base::nested_table, Base::table;

  void Validate() const {
    if constexpr (kBits == 8) {
      RequireOneOf(kName, "block", block, {64, 128, 256, 512, 1024, 2048, 4096});
    } else {
      RequireOneOf(kName, "block", block, {32, 64, 128, 256, 512, 1024, 2048, 4096});
    }
    CheckCodebook(kName, "codebook", codebook, 1 << kBits, kBits == 8);
    CheckCodebook(kName, "nested_codebook", nested_codebook, 256, true);
    Require(nested || (nested_codebook.empty() && !offset), kName,
            ": nested_codebook and offset need nested=true");
    const float given = offset.value_or(0);
    Require(IsFinite(given) && given >= 0, kName, ": offset=", given,
            " must be finite and not negative");
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    const int64_t count = Elements(tensor.shape);
    const int64_t blocks = CeilDiv(count, block);
    const int64_t unit_blocks = nested ? nested_block() : 1;
    const Shape codes = kBits == 8 ? tensor.shape : Shape{CeilDiv(count, 2), 1};
    Layout result{.parts = {{"codes", {DType::kU8, codes}, unit_blocks * block * kBits / 8}},
                  .flat = true,
                  .unit = unit_blocks * block,
                  .whole_quantize = nested};
    if (nested) {
      result.parts.push_back({"absmax", {DType::kU8, {blocks}}, unit_blocks});
      result.parts.push_back({"nested_absmax", {DType::kF32, {CeilDiv(blocks, unit_blocks)}}, 4});
      result.parts.push_back({"offset", {DType::kF32, {1}}});
    } else {
      result.parts.push_back({"absmax", {DType::kF32, {blocks}}, 4});
    }
    return result;
  }

  // For the values, and for the nested scales.
  std::array<Codebook, 2> Tables() const {
    return {Codebook::Build(table()), nested ? Codebook::Build(nested_table()) : Codebook{}};
  }

  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const auto* tables = static_cast<const Codebook*>(out.tables);
    const SpanGrid grid{out.elements(), block, out.part<uint8_t>(0), block * kBits / 8};
    const int64_t blocks = grid.count();
    float* absmax = nested ? passes.template Scratch<float>(blocks) : out.part<float>(1);
    if (codebook.empty()) {
      passes.Spans(BlockwiseEncoder<kBits, true>{{}, absmax, tables}, values, grid);
    } else {
      passes.Spans(BlockwiseEncoder<kBits, false>{{}, absmax, tables}, values, grid);
    }
    if (nested) Nest(absmax, out, passes);
  }

  // Stores the blocks' scales as codes, and spoils `absmax`.
  template <class Passes>
  void Nest(float* absmax, const Storage& out, Passes& passes) const {
    const auto* tables = static_cast<const Codebook*>(out.tables);
    const int64_t blocks = CeilDiv(out.elements(), block);
    const BlockwiseEncoder<8, false> encoder{{}, out.part<float>(2), tables + 1};
    const SpanGrid grid{blocks, nested_block(), out.part<uint8_t>(1), nested_block()};
    if constexpr (requires { &Passes::Nest; }) {
      passes.Nest(encoder, absmax, grid, offset, out.part<float>(3));
    } else {
      const double* sum = offset ? nullptr : Sum(absmax, blocks, passes);
      passes.ForEach(Max<int64_t>(blocks, 1),
                     CenterScales{absmax, blocks, sum, offset.value_or(0), out.part<float>(3)});
      passes.Spans(encoder, static_cast<const float*>(absmax), grid);
    }
  }

  template <class T>
  BlockwiseDecoder Decoder(const Storage& in) const {
    const auto* tables = static_cast<const Codebook*>(in.tables);
    return {{in.part<uint8_t>(0), in.cols * kBits, kBits, kBits == 4},
            tables[0].values,
            in.parts[1],
            nested ? in.part<float>(2) : nullptr,
            nested ? in.part<float>(3) : nullptr,
            tables[1].values,
            in.cols,
            std::countr_zero(static_cast<unsigned>(block)),
            std::countr_zero(static_cast<unsigned>(nested_block()))};
  }

  static const double* Sum(const float* values, int64_t count, auto& passes) {
    int64_t lanes = kSumLanes;
    auto* sums = passes.template Scratch<double>(lanes);
    passes.ForEach(lanes, StridedSum<float>{values, count, lanes, sums});
    for (; lanes > 1; lanes /= kSumFanIn) {
      auto* fewer = passes.template Scratch<double>(lanes / kSumFanIn);
      passes.ForEach(lanes / kSumFanIn, StridedSum<double>{sums, lanes, lanes / kSumFanIn, fewer});
      sums = fewer;
    }
    return sums;
  }
};

}  // namespace quantd::format
