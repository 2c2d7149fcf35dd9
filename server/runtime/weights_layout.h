#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/ops/block.h"

namespace quantd::server {

// Where resident weights, or all the layers of a block, keep each of their parts, and what the
// kernels need besides, in one allocation. Parts whose packed form serves every task are not kept:
// they lie in the workspace of the put.
struct WeightsLayout {
  struct Item {
    std::string name;
    int64_t offset = 0;
    bool kept = true;
  };

  // One of `info.layers`. Its items have the names of a matmul's operands.
  struct Layer {
    Layout layout;
    std::vector<Item> items = {};
    // Within `tables`.
    int64_t tables_offset = 0;
    int64_t packed_offset = 0;
    int64_t packed_bytes = 0;
    // Whether the scheme's parts are not kept.
    bool only_packed = false;
  };

  // `resident` must have passed ops::Describe.
  WeightsLayout(ResidentInfo resident, const ops::Sizer& sizer);

  // `base` is null while tasks are only being sized. `layer` is numbered through all the experts.
  // Only a put has a `workspace`.
  void Bind(uint8_t* base, int64_t layer, ops::Bindings& at, uint8_t* workspace = nullptr) const;
  ops::Linear LinearAt(uint8_t* base, int64_t layer, uint8_t* workspace = nullptr) const;
  const Layer& LayerOf(int64_t layer) const { return layers[layer % layers.size()]; }

  ResidentInfo info;
  std::vector<Layer> layers;
  // All the stored parts, by their names on the wire and in the order of the handle's hash.
  std::vector<Item> items;
  // From each of an expert's items to the same of the next.
  int64_t stride = 0;
  int64_t workspace_stride = 0;
  std::vector<uint8_t> tables;
  int64_t tables_offset = 0;
  int64_t bytes = 0;
};

}  // namespace quantd::server
