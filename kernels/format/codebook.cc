#include "kernels/format/codebook.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "kernels/format/codec.h"

namespace quantd::format {
namespace {

// Each step is the f32 operation that PyTorch performs on a CPU with FMA, which is where the
// tables in published checkpoints come from. A test pins all 256 entries.
std::array<float, 256> MakeDynamicMap() {
  constexpr std::array kDecades = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
  std::array<float, 256> map = {0.0F, 1.0F};
  size_t next = 2;
  int count = 1;
  for (const float decade : kDecades) {
    const float step = (1.0F - 0.1F) / static_cast<float>(count);
    const auto edge = [&](int j) {
      return j < (count + 1) / 2 ? fmaf(step, static_cast<float>(j), 0.1F)
                                 : fmaf(-step, static_cast<float>(count - j), 1.0F);
    };
    for (int j = 0; j < count; ++j) {
      const float magnitude = ((edge(j) + edge(j + 1)) / 2) * decade;
      map.at(next++) = magnitude;
      map.at(next++) = -magnitude;
    }
    count *= 2;
  }
  std::sort(map.begin(), map.end());
  return map;
}

// Bounds on the y of a bin. Each has an ulp to spare, since the lift rounds.
Range BinRange(int bin) {
  const int32_t key = Codebook::kFirstKey + bin / 2;
  const float least = std::max(BitCast<float>((key << 17) - 2) - Codebook::kLift, 0.0F);
  const float most = BitCast<float>(((key + 1) << 17) + 1) - Codebook::kLift;
  return bin % 2 == 0 ? Range{least, most} : Range{-most, -least};
}

}  // namespace

std::span<const float> DynamicMap() {
  static const std::array<float, 256> kMap = MakeDynamicMap();
  return kMap;
}

std::span<const float> Nf4Table() {
  static constexpr std::array kTable = {-1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
                                        -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                                        0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                                        0.44070983F,  0.562617F,    0.72295684F,   1.0F};
  return kTable;
}

std::span<const float> Fp4Table() {
  static constexpr std::array kTable = {
      0.0F, 0.0625F / 12,  8.0F / 12,  1.0F,  4.0F / 12,  0.5F,  2.0F / 12,  0.25F,
      0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F};
  return kTable;
}

void CheckCodebook(std::string_view scheme, std::string_view field, std::span<const float> table,
                   size_t size, bool sorted) {
  Require(table.empty() || table.size() == size, scheme, ": ", field, " has ", table.size(),
          " entries; it must have ", size);
  for (size_t i = 0; i < table.size(); ++i) {
    Require(IsFinite(table[i]), scheme, ": ", field, "[", i, "] is ", table[i]);
    Require(!sorted || i == 0 || table[i - 1] <= table[i], scheme, ": ", field,
            " must be ascending, but entry ", i, " (", table[i], ") is below the one before it");
  }
}

Codebook Codebook::Build(std::span<const float> table) {
  Codebook book{};
  std::copy(table.begin(), table.end(), book.values);

  // Stable, so that FP4's two zeros rank as code 0 and then code 8.
  std::vector<size_t> order(table.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return table[a] < table[b]; });
  std::fill(std::begin(book.midpoints), std::end(book.midpoints), INFINITY);
  for (size_t rank = 0; rank < order.size(); ++rank) {
    if (rank > 0) book.midpoints[rank - 1] = (table[order[rank - 1]] + table[order[rank]]) / 2;
    if (order.size() == 16) book.code_of_rank |= uint64_t{order[rank]} << (4 * rank);
  }

  const auto rank_of = [&](float y) {
    return static_cast<int32_t>(std::lower_bound(book.midpoints, book.midpoints + table.size(), y) -
                                book.midpoints);
  };
  for (int bin = 0; bin < kBins; ++bin) {
    const Range range = BinRange(bin);
    const int32_t first = rank_of(range.lo);
    book.first_rank[bin] = static_cast<uint8_t>(first);
    book.steps = std::max(book.steps, rank_of(range.hi) - first);
  }
  return book;
}

}  // namespace quantd::format
