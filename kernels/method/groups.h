// What the searching methods know of a tensor's groups, without their arithmetic.
#pragma once

#include <algorithm>

#include "kernels/format/ggml_block.h"
#include "kernels/format/storage.h"

namespace quantd::method {

// Whether it is one of ggml's types, or microscaled.
inline bool HasShortBlocks(const Scheme& scheme) {
  return GgmlTypeOf(scheme) || std::holds_alternative<Mxfp4>(scheme) ||
         std::holds_alternative<Mxfp8>(scheme) || std::holds_alternative<Nvfp4>(scheme);
}

// The columns that share a scale, in a scheme that `gptq` takes.
inline int64_t GroupOf(const Scheme& scheme, int64_t cols) {
  if (const std::optional<GgmlType> type = GgmlTypeOf(scheme)) return format::LayoutOf(*type).span;
  if (HasShortBlocks(scheme)) return std::holds_alternative<Nvfp4>(scheme) ? 16 : 32;
  if (const auto* affine = std::get_if<Affine>(&scheme)) return affine->group;
  const int group = std::get<Int4>(scheme).group;
  return group == -1 ? std::max<int64_t>(cols, 1) : group;
}

// A weight for each column, in a device's memory.
struct Importance {
  // Null if all count the same.
  const void* weights = nullptr;
  DType dtype = DType::kF32;
  int64_t cols = 1;
  // That of the first value, since a piece of a flat format can start anywhere in a row.
  int64_t first_col = 0;
};

// Each group's parameters, by [group, row].
struct LevelTable {
  float* scales = nullptr;
  float* zeros = nullptr;
  float* biases = nullptr;

  LevelTable(int64_t count, format::ScratchArena& arena)
      : scales(arena.Scratch<float>(count)),
        zeros(arena.Scratch<float>(count)),
        biases(arena.Scratch<float>(count)) {}
};

}  // namespace quantd::method
