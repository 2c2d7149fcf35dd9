#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/ops/resident.h"

namespace quantd::server {

// Where resident weights keep each of their parts, and what the kernels need besides, in one
// allocation.
struct WeightsLayout {
  struct Item {
    std::string name;
    int64_t offset = 0;
  };

  // `weights` must have passed ops::Describe.
  WeightsLayout(WeightsInfo weights, const ops::Sizer& sizer);

  // `base` is null while tasks are only being sized.
  void Bind(uint8_t* base, ops::Bindings& at) const;
  // Of bound weights.
  format::Matrix MatrixAt(const ops::Bindings& at) const;

  WeightsInfo info;
  std::vector<Item> items;
  std::vector<uint8_t> tables;
  int64_t tables_offset = 0;
  int64_t packed_offset = 0;
  int64_t packed_bytes = 0;
  int64_t bytes = 0;
};

}  // namespace quantd::server
