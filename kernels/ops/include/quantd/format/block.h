// What a block does with its layers. Later releases add fields, at the ends of these structs.
#pragma once

#include <cstdint>
#include <optional>

namespace quantd {

// The numbers are those of quantd.v1.Activation, which has the formulas.
enum class Activation : uint8_t {
  kSilu = 1,
  kGelu,
  kGeluTanh,
  kQuickGelu,
  kRelu,
  kRelu2,
  kClampedSwiglu,
};

// A block's experts have the numbers [first, first + count), of a layer's `total`.
struct ExpertRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t total = 0;
};

// With no activation, a block's layers are projections of one input. With one, they are a
// feed-forward network: up and down, or gate, up and down. With `experts`, there is such a network
// for each.
struct BlockRecipe {
  std::optional<Activation> activation = {};
  std::optional<ExpertRange> experts = {};
};

}  // namespace quantd
