// What the searching methods know of a tensor's groups, without their arithmetic.
#pragma once

#include <algorithm>

#include "kernels/format/storage.h"

namespace quantd::method {

// The columns that share a scale, in int4 or affine.
inline int64_t GroupOf(const Scheme& scheme, int64_t cols) {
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
