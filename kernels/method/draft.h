// The formats' side of the method `gptq`: what its sweeps round to, and how their codes are stored.
//
// For formats with short blocks, `search` *drafts* the whole quantized tensor. The sweeps choose
// other codes for its scales, and those then take the place of the draft's.
#pragma once

#include "kernels/method/gptq_plan.h"
#include "kernels/method/search_micro.h"
#include "kernels/method/store.h"

namespace quantd::method {

struct Solution {
  format::Storage draft;
  LevelTable levels;
  // [column, row].
  const uint8_t* codes;
};

inline Grouping GroupingOf(const GptqProblem& problem) {
  return {problem.rows, problem.groups(), problem.group, problem.rows * problem.cols};
}

// Calls `f(grid)`, with the grid that the sweeps round to.
template <class F>
void VisitGrid(const format::Matrix& out, bool signed_scales, const F& f) {
  if (!HasShortBlocks(out.scheme)) return f(EvenGrid(out.scheme, out.dtype, signed_scales));
  if (std::holds_alternative<Mxfp8>(out.scheme)) return f(E4M3Grid());
  const std::optional<GgmlType> type = GgmlTypeOf(out.scheme);
  const format::GgmlLayout layout = format::LayoutOf(type.value_or(GgmlType::kMxfp4));
  if (layout.levels == format::GgmlLayout::Levels::kEven)
    return f(EvenGrid(layout.top_code() - layout.least_code()));
  std::array<float, 16> table;
  for (int code = 0; code < 16; ++code) {
    table.at(code) = type ? format::TableLevel(layout.levels, code) : format::DecodeE2M1(code);
  }
  f(TableGrid(table, DType::kF32));
}

// Some rows of a draft, in blocks. A ForEach goes down the rows first, as the levels and codes do.
struct DraftBlocks {
  uint8_t* draft;
  int64_t all_rows;
  int64_t across;
  int64_t top;
  int64_t rows;

  QUANTD_HD int64_t count() const { return rows * across; }
  QUANTD_HD int64_t Row(int64_t i) const { return top + i % rows; }
  QUANTD_HD int64_t Across(int64_t i) const { return i / rows; }
  QUANTD_HD int64_t Index(int64_t i) const { return Row(i) * across + Across(i); }
  // In an array by [part of a block, row], where a block has so many parts.
  QUANTD_HD int64_t Place(int64_t i, int parts, int part) const {
    return (Across(i) * parts + part) * all_rows + Row(i);
  }
};

struct ReadMicroDraft {
  DraftBlocks blocks;
  format::MicroScales scales;
  LevelTable levels;

  QUANTD_HD void operator()(int64_t i) const {
    SetLevel(levels, blocks.Place(i, 1, 0), {scales.Decode(scales.bytes[blocks.Index(i)])});
  }
};

struct ReadGgmlDraft {
  DraftBlocks blocks;
  GgmlType type;
  format::GgmlLayout layout;
  LevelTable levels;

  QUANTD_HD void operator()(int64_t i) const {
    format::GgmlBlock block = {};
    format::UnpackGgml(type, blocks.draft + blocks.Index(i) * layout.bytes, block);
    const auto zero = static_cast<float>(layout.zero - layout.least_code());
    for (int span = 0; span < layout.spans(); ++span) {
      SetLevel(levels, blocks.Place(i, layout.spans(), span),
               {block.Scale(layout, span), zero, -block.Offset(layout, span)});
    }
  }
};

// Sets the levels of these rows from the draft.
template <class Passes>
void ReadDraft(const GptqProblem& problem, const Solution& solution, const format::Matrix& out,
               int64_t begin, int64_t end, Passes& passes) {
  DraftBlocks blocks{solution.draft.part<uint8_t>(0), problem.rows, problem.groups(), begin,
                     end - begin};
  VisitMicro(out.scheme, [&](const auto& format) {
    passes.ForEach(
        blocks.count(), 8,
        ReadMicroDraft{blocks, format.Scales(out.dtype, solution.draft), solution.levels});
  });
  if (const std::optional<GgmlType> type = GgmlTypeOf(out.scheme)) {
    const format::GgmlLayout layout = format::LayoutOf(*type);
    blocks.across = problem.cols / layout.values;
    passes.ForEach(blocks.count(), layout.values,
                   ReadGgmlDraft{blocks, *type, layout, solution.levels});
  }
}

struct StoreGgmlCodes {
  DraftBlocks blocks;
  GgmlType type;
  format::GgmlLayout layout;
  const uint8_t* codes;
  uint8_t* out;

  QUANTD_HD void operator()(int64_t i) const {
    const int64_t at = blocks.Index(i) * layout.bytes;
    format::GgmlBlock block = {};
    format::UnpackGgml(type, blocks.draft + at, block);
    for (int j = 0; j < layout.values; ++j)
      block.codes[j] = codes[blocks.Place(i, layout.values, j)] + layout.least_code();
    format::PackGgml(type, block, out + at);
  }
};

struct CopyByte {
  const uint8_t* from;
  uint8_t* to;

  QUANTD_HD void operator()(int64_t i) const { to[i] = from[i]; }
};

template <class Passes>
void StoreSolved(const GptqProblem& problem, const Solution& solution, const format::Matrix& out,
                 Passes& passes) {
  const SolvedCodes codes{solution.codes, GroupingOf(problem)};
  auto* first = out.storage.part<uint8_t>(0);
  if (!HasShortBlocks(out.scheme)) {
    StoreEven(EvenGrid(out.scheme, out.dtype, problem.signed_scales), codes, solution.levels, out,
              passes);
  } else if (const std::optional<GgmlType> type = GgmlTypeOf(out.scheme)) {
    const format::GgmlLayout layout = format::LayoutOf(*type);
    const DraftBlocks blocks{solution.draft.part<uint8_t>(0), problem.rows,
                             problem.cols / layout.values, 0, problem.rows};
    passes.ForEach(blocks.count(), layout.values,
                   StoreGgmlCodes{blocks, *type, layout, solution.codes, first});
  } else {
    const int bits = std::holds_alternative<Mxfp8>(out.scheme) ? 8 : 4;
    passes.ForEach(codes.grouping.count(), problem.group,
                   PackGroups<SolvedCodes>{codes, bits, first});
    for (size_t part = 1; part < problem.draft_bytes.size(); ++part) {
      passes.ForEach(problem.draft_bytes.at(part),
                     CopyByte{solution.draft.part<uint8_t>(part), out.storage.part<uint8_t>(part)});
    }
  }
}

}  // namespace quantd::method
