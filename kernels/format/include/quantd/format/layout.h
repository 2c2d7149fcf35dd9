// How a quantized tensor is stored: its named parts, and where it may be cut.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "quantd/format/tensor.h"

namespace quantd {

struct Part {
  std::string name;
  TensorInfo tensor;
  // Bytes that each unit of the tensor adds to this part; 0 if every unit needs all of it.
  int64_t unit_bytes = 0;
  // A list of int64 indices whose length depends on the data. `tensor` is its upper bound.
  // Only Quantize produces such a part, and no operation reads one.
  bool ragged = false;

  int64_t bytes() const { return Bytes(tensor); }
};

// A unit is the smallest run of values that stands alone: any run of whole units is a tensor of the
// same format, whose parts are contiguous pieces of the original's. The last unit may be short.
struct Layout {
  std::vector<Part> parts;
  // If `flat`, a unit is `unit` values of the flattened tensor; otherwise it is `unit` rows.
  bool flat = false;
  int64_t unit = 1;
  // Set where the operation has to see the whole tensor at once.
  bool whole_quantize = false;
  bool whole_dequantize = false;
};

namespace format {

// Checks shared by the formats. Each throws FormatError, naming `scheme`.
void RequireFloat(std::string_view scheme, const TensorInfo& tensor);
void RequireRank(std::string_view scheme, const TensorInfo& tensor, size_t least, size_t most);
void RequireFilledRows(std::string_view scheme, const TensorInfo& tensor);
void RequireColsMultiple(std::string_view scheme, const TensorInfo& tensor, int64_t multiple,
                         std::string_view reason);
void RequireOneOf(std::string_view scheme, std::string_view field, int64_t value,
                  std::initializer_list<int64_t> allowed);

}  // namespace format
}  // namespace quantd
