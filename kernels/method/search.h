// The method `search`, in a backend's passes. Besides those of format/codec.h, it calls:
//
//   ForEach(n, values, f)              as ForEach(n, f), where each f(i) handles so many values
//   Widen(dtype, in, n, out)           converts to f32, and reports a value that is not finite,
//                                      which then counts as 0
#pragma once

#include <limits>

#include "kernels/format/schemes/blockwise.h"
#include "kernels/method/ggml_tile.h"
#include "kernels/method/search_fp8.h"
#include "kernels/method/search_micro.h"
#include "kernels/method/store.h"

namespace quantd::method {

inline constexpr float kAnyFinite = std::numeric_limits<float>::max();

// A ForEach body, for each column. Floats that are not negative have the order of their bits.
struct FindMostImportant {
  Importance importance;
  uint32_t* most;

  QUANTD_HD void operator()(int64_t col) const {
    const float weight = format::LoadAs(importance.dtype, importance.weights, col);
    format::AtomicMax(most, format::BitCast<uint32_t>(fabsf(weight)));
  }
};

// A ForEach body. No weight is 0, so that even a group of no importance gets a sound scale.
struct SpreadImportance {
  Importance importance;
  const uint32_t* most;
  float* weights;

  QUANTD_HD void operator()(int64_t i) const {
    const auto given = [&] {
      return format::LoadAs(importance.dtype, importance.weights, i % importance.cols);
    };
    weights[i] = *most > 0 ? Max(given() / format::BitCast<float>(*most), 0x1p-30F) : 1.0F;
  }
};

// For groups of up to `length`.
template <class Passes>
Weighting Weigh(const Importance& importance, int64_t length, Passes& passes) {
  auto* most = passes.template Scratch<uint32_t>(1);
  auto* weights = passes.template Scratch<float>(importance.cols + length);
  passes.ForEach(1, format::Clear<uint32_t>{most});
  if (importance.weights != nullptr)
    passes.ForEach(importance.cols, FindMostImportant{importance, most});
  passes.ForEach(importance.cols + length, SpreadImportance{importance, most, weights});
  return {weights, importance.cols, importance.first_col};
}

// Returns the codes, which point to the levels.
template <class Grid, class Passes>
NearestCodes<Grid> SearchLevels(const Grid& grid, const float* values, const Importance& importance,
                                Grouping grouping, Passes& passes) {
  const Weighting weighting = Weigh(importance, grouping.size, passes);
  const LevelTable levels(grouping.count(), passes);
  passes.ForEach(grouping.count(), grouping.size,
                 SearchGroups<Grid>{grid, values, weighting, grouping, levels, passes.fault()});
  return {grid, values, grouping, levels};
}

// A ForEach body. It gives each block the scale that a decoder will see.
struct SettleBlockScales {
  format::BlockwiseDecoder decoder;
  float* scales;
  // Null if they are nested, and so have been stored.
  float* stored;

  QUANTD_HD void operator()(int64_t block) const {
    if (stored != nullptr) stored[block] = scales[block];
    scales[block] = decoder.ParamsAt(0, block << decoder.block_log2).absmax;
  }
};

template <class S, class Passes>
void SearchTable(const format::Format<S>& format, const float* values, const Importance& importance,
                 const format::Matrix& out, Passes& passes) {
  const int64_t elements = out.storage.elements();
  const int64_t blocks = format::CeilDiv(elements, format.block);
  const auto codes = SearchLevels(TableGrid(format.table(), out.dtype), values, importance,
                                  {blocks, 1, format.block, elements}, passes);
  if (format.nested) format.Nest(codes.levels.scales, out.storage, passes);
  passes.ForEach(blocks,
                 SettleBlockScales{format.template Decoder<float>(out.storage), codes.levels.scales,
                                   format.nested ? nullptr : out.storage.part<float>(1)});
  passes.ForEach(blocks, format.block,
                 PackGroups<NearestCodes<TableGrid>, true>{codes, 4, out.storage.part<uint8_t>(0)});
}

template <class Passes>
void Search(const void* given, const Importance& importance, bool signed_scales,
            const format::Matrix& out, Passes& passes) {
  const int64_t elements = out.storage.elements();
  auto* values = passes.template Scratch<float>(elements);
  passes.Widen(out.dtype, given, elements, values);
  if (const auto* fp8 = std::get_if<Fp8>(&out.scheme)) {
    SearchFp8(*fp8, values, Weigh(importance, Fp8Stretches::kLength, passes), out, passes);
  } else if (HasShortBlocks(out.scheme)) {
    VisitMicro(out.scheme, [&](const auto& format) {
      const format::MicroScales scales = format.Scales(out.dtype, out.storage);
      format.SetGlobal(values, elements, scales, passes);
      passes.ForEach(elements / scales.group(), scales.group(),
                     SearchMicroGroups{scales, values, Weigh(importance, scales.group(), passes),
                                       out.storage.part<uint8_t>(0)});
    });
  } else if (const auto* nf4 = std::get_if<Nf4>(&out.scheme)) {
    SearchTable(format::Format<Nf4>{*nf4}, values, importance, out, passes);
  } else if (const auto* fp4 = std::get_if<Fp4>(&out.scheme)) {
    SearchTable(format::Format<Fp4>{*fp4}, values, importance, out, passes);
  } else {
    const EvenGrid grid(out.scheme, out.dtype, signed_scales);
    const int64_t size = GroupOf(out.scheme, out.storage.cols);
    const Grouping grouping{out.storage.rows, out.storage.cols / size, size, elements};
    const auto codes = SearchLevels(grid, values, importance, grouping, passes);
    StoreEven(grid, codes, codes.levels, out, passes);
  }
}

// Prepares all that GgmlTile reads, for ggml's rule or for `search`.
template <class Passes>
GgmlProblem PoseGgml(const void* given, const Importance& importance, bool searches,
                     const format::Matrix& out, Passes& passes) {
  const GgmlType type = GgmlTypeOf(out.scheme).value_or(GgmlType::kQ8_0);
  const int64_t elements = out.storage.elements();
  const int64_t cols = out.storage.cols;
  auto* values = passes.template Scratch<float>(elements);
  passes.Widen(out.dtype, given, elements, values);
  const bool weighted = importance.weights != nullptr;
  // Both are taken either way, since a task that is only sized has no importance to point to.
  const float* relative = Weigh(importance, cols, passes).weights;
  auto* absolute = passes.template Scratch<float>(cols);
  if (weighted) passes.Widen(importance.dtype, importance.weights, cols, absolute);
  return {type,
          searches ? SearchRuleOf(type) : RuleOf(type, weighted),
          values,
          elements,
          cols,
          searches ? relative : absolute,
          passes.fault(),
          0,
          passes.template Scratch<float>(elements / 32)};
}

}  // namespace quantd::method
