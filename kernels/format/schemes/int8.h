// LLM.int8: signed codes scaled by row, with outlier columns set aside.
#pragma once

#include "kernels/format/codec.h"

namespace quantd::format {

struct Int8Encoder : EncoderDefaults {
  static constexpr int kBits = 8;

  struct Params {
    float stats;
    float gain;
    float factor;
  };

  float* stats;

  QUANTD_HD static Params Choose(Range range, bool /*short_span*/) {
    const float amax = range.amax();
    if (amax == 0) return {0, 1, 0};
    // 127 / amax overflows for the tiniest rows. Scaling by a power of two changes no other code.
    const float gain = amax < 0x1p-100F ? 0x1p64F : 1.0F;
    return {amax, gain, (1.0F / (amax * gain)) * 127.0F};
  }

  QUANTD_HD bool Store(int64_t row, const Params& params) const {
    stats[row] = params.stats;
    return true;
  }

  QUANTD_HD static uint32_t Encode(float x, const Params& params) {
    return NearestInt((x * params.gain) * params.factor) & 0xff;
  }
};

// Leaves outliers out of a row's statistics. Their codes are arbitrary until ClearOutliers runs.
struct Int8OutlierEncoder : Int8Encoder {
  static constexpr bool kFilters = true;

  float threshold;

  QUANTD_HD float Observe(float x) const { return fabsf(x) >= threshold && IsFinite(x) ? 0.0F : x; }
};

// The steps of the outlier passes: each takes one column of a band of rows.
struct ColumnBands {
  static constexpr int64_t kBandRows = 32;

  int64_t rows;
  int64_t cols;

  QUANTD_HD int64_t steps() const { return CeilDiv(rows, kBandRows) * cols; }
  QUANTD_HD int64_t col(int64_t step) const { return step % cols; }
  QUANTD_HD int64_t begin(int64_t step) const { return step / cols * kBandRows * cols + col(step); }
  QUANTD_HD int64_t end(int64_t step) const {
    return Min(begin(step) + kBandRows * cols, rows * cols);
  }
};

// Sets one bit for each column that holds an outlier.
template <class T>
struct FlagOutliers {
  ColumnBands bands;
  const T* values;
  float threshold;
  uint32_t* flags;

  QUANTD_HD void operator()(int64_t step) const {
    bool found = false;
    for (int64_t i = bands.begin(step), end = bands.end(step); i < end; i += bands.cols) {
      found |= fabsf(Widen(values[i])) >= threshold;
    }
    if (found) AtomicOr(flags + bands.col(step) / 32, 1U << bands.col(step) % 32);
  }
};

struct ClearOutliers {
  ColumnBands bands;
  const uint32_t* flags;
  uint8_t* codes;

  QUANTD_HD void operator()(int64_t step) const {
    if ((flags[bands.col(step) / 32] >> bands.col(step) % 32 & 1) == 0) return;
    for (int64_t i = bands.begin(step), end = bands.end(step); i < end; i += bands.cols) {
      codes[i] = 0;
    }
  }
};

struct FillNoColumn {
  int64_t* list;
  QUANTD_HD void operator()(int64_t i) const { list[i] = -1; }
};

// Lists the flagged columns in order. Outliers are few, so one step walks all the flags.
struct ListOutliers {
  const uint32_t* flags;
  int64_t words;
  int64_t* list;

  QUANTD_HD void operator()(int64_t /*step*/) const {
    int64_t* next = list;
    for (int64_t word = 0; word < words; ++word) {
      int64_t col = word * 32;
      for (uint32_t left = flags[word]; left != 0; left >>= 1, ++col) {
        if ((left & 1) != 0) *next++ = col;
      }
    }
  }
};

struct Int8Decoder {
  static constexpr Unpacking kUnpacking = Unpacking::kNone;

  struct Params {
    float stats;
  };

  CodeStream codes;
  const float* stats;

  QUANTD_HD Params ParamsAt(int64_t row, int64_t /*col*/) const { return {stats[row]}; }
  QUANTD_HD static int64_t SpanLeft(int64_t /*row*/, int64_t /*col*/) { return kMaxElements; }
  static bool Regular(int64_t /*multiple*/, int64_t /*cols*/) { return true; }
  QUANTD_HD static float Value(uint32_t code, const Params& params) {
    return ((CodeValue(code ^ 0x80) - 128.0F) * params.stats) * (1.0F / 127.0F);
  }
};

// Parts: `codes` i8 in the tensor's shape and `stats` f32 [rows]. With a threshold, Quantize also
// gives `outlier_cols` i64, and the codes of those columns are 0.
template <>
struct Format<Int8> : Int8 {
  void Validate() const {
    Require(IsFinite(threshold) && threshold >= 0, "int8: threshold=", threshold,
            " must be finite and not negative");
  }

  Layout LayoutOf(const TensorInfo& tensor) const {
    RequireFloat(kName, tensor);
    RequireFilledRows(kName, tensor);
    const int64_t cols = Cols(tensor.shape);
    Layout result{.parts = {{"codes", {DType::kI8, tensor.shape}, cols},
                            {"stats", {DType::kF32, {Rows(tensor.shape)}}, 4}},
                  .whole_quantize = threshold > 0};
    if (threshold > 0) result.parts.push_back({"outlier_cols", {DType::kI64, {cols}}, 0, true});
    return result;
  }

  // A ragged part ends at its first negative entry.
  template <class T, class Passes>
  void Quantize(const T* values, const Storage& out, Passes& passes) const {
    const Int8Encoder encoder{{}, out.part<float>(1)};
    const SpanGrid grid{out.elements(), out.cols, out.part<uint8_t>(0), out.cols};
    if (threshold == 0) {
      passes.Spans(encoder, values, grid);
      return;
    }
    const ColumnBands bands{out.rows, out.cols};
    const int64_t words = CeilDiv(out.cols, 32);
    auto* flags = passes.template Scratch<uint32_t>(words);
    passes.Spans(Int8OutlierEncoder{encoder, threshold}, values, grid);
    passes.ForEach(words, Clear<uint32_t>{flags});
    passes.ForEach(bands.steps(), FlagOutliers<T>{bands, values, threshold, flags});
    passes.ForEach(bands.steps(), ClearOutliers{bands, flags, grid.codes});
    passes.ForEach(out.cols, FillNoColumn{out.part<int64_t>(2)});
    passes.ForEach(1, ListOutliers{flags, words, out.part<int64_t>(2)});
  }

  template <class T>
  static Int8Decoder Decoder(const Storage& in) {
    return {{in.part<uint8_t>(0), in.cols * 8, 8}, in.part<float>(1)};
  }
};

}  // namespace quantd::format
