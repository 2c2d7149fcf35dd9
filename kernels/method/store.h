// Writes the levels and codes that a method has chosen, as their format stores them.
#pragma once

#include "kernels/method/group_search.h"

namespace quantd::method {

// Gives the nearest codes.
template <class Grid>
struct NearestCodes {
  Grid grid;
  const float* values;
  Grouping grouping;
  LevelTable levels;

  // Eight of them. Values past the group's end count as 0.
  QUANTD_HD std::array<uint32_t, 8> Octet(int64_t group, int64_t at) const {
    const Level level = LevelAt(levels, grouping.Place(group));
    const float inverse = level.inverse();
    const int64_t left = grouping.LengthOf(group) - at;
    std::array<uint32_t, 8> codes;
    for (int i = 0; i < 8; ++i) {
      const float x = i < left ? values[group * grouping.size + at + i] : 0.0F;
      codes[i] = grid.Stored(grid.Code(x, level, inverse));
    }
    return codes;
  }
};

// Gives those that the sweeps of `gptq` left, by [column, row].
struct SolvedCodes {
  const uint8_t* solved;
  Grouping grouping;

  QUANTD_HD std::array<uint32_t, 8> Octet(int64_t group, int64_t at) const {
    const int64_t row = group / grouping.groups;
    const int64_t col = group % grouping.groups * grouping.size + at;
    std::array<uint32_t, 8> codes;
    for (int i = 0; i < 8; ++i) {
      codes[i] = at + i < grouping.size ? solved[(col + i) * grouping.rows + row] : 0;
    }
    return codes;
  }
};

// A ForEach body, for each group. With kBlockwise, the high nibble comes first and the last group
// is padded to a byte, with the code of 0.0. Otherwise a group is padded to eight codes, with 0.
template <class Codes, bool kBlockwise = false>
struct PackGroups {
  Codes source;
  int bits;
  uint8_t* out;

  QUANTD_HD void operator()(int64_t group) const {
    const int64_t length = source.grouping.LengthOf(group);
    for (int64_t at = 0; at < length; at += 8) PackOctet(group, at, length - at);
  }

  // Of the group's codes, `left` lie from `at` on.
  QUANTD_HD void PackOctet(int64_t group, int64_t at, int64_t left) const {
    uint8_t* next = out + (group * format::CeilDiv(source.grouping.size, 8) + at / 8) * bits;
    const std::array<uint32_t, 8> codes = source.Octet(group, at);
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) {
      if (kBlockwise || i < left) word |= uint64_t{codes[i]} << (bits * i);
    }
    if (kBlockwise) word = format::SwapNibbles(word);
    const int64_t bytes = kBlockwise ? Min<int64_t>((left + 1) / 2, 4) : bits;
    if (bytes == 4) return format::StoreAligned(next, static_cast<uint32_t>(word));
    for (int i = 0; i < bytes; ++i) next[i] = static_cast<uint8_t>(word >> (8 * i));
  }
};

// A ForEach body, for each group of int4 or affine.
struct StoreLevels {
  LevelTable levels;
  Grouping grouping;
  DType dtype;
  void* scales;
  // Either may be null.
  void* biases;
  uint32_t* zeros;

  QUANTD_HD void operator()(int64_t group) const {
    const int64_t place = grouping.Place(group);
    format::StoreAs(dtype, scales, group, levels.scales[place]);
    if (biases != nullptr) format::StoreAs(dtype, biases, group, levels.biases[place]);
    const int64_t row = group / grouping.groups;
    if (zeros == nullptr || row % 8 != 0) return;
    uint32_t word = 0;
    for (int64_t i = 0; i < Min<int64_t>(grouping.rows - row, 8); ++i) {
      word |= EvenGrid::Stored(levels.zeros[place + i]) << (4 * i);
    }
    zeros[row / 8 * grouping.groups + group % grouping.groups] = word;
  }
};

template <class Codes, class Passes>
void StoreEven(const EvenGrid& grid, const Codes& codes, const LevelTable& levels,
               const format::Matrix& out, Passes& passes) {
  const Grouping& grouping = codes.grouping;
  const auto* int4 = std::get_if<Int4>(&out.scheme);
  void* third = out.storage.parts[2];
  passes.ForEach(grouping.count(), grouping.size,
                 PackGroups<Codes>{codes, grid.bits(), out.storage.part<uint8_t>(0)});
  passes.ForEach(
      grouping.count(), 8,
      StoreLevels{levels, grouping, out.dtype, out.storage.parts[1],
                  int4 == nullptr ? third : nullptr,
                  int4 != nullptr && !int4->symmetric ? static_cast<uint32_t*>(third) : nullptr});
}

}  // namespace quantd::method
