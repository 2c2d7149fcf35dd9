#include "quantd/format/tensor.h"

#include <algorithm>
#include <array>

namespace quantd {
namespace {

struct DTypeEntry {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<DTypeEntry, 9> kDTypes = {{{"f32", 4},
                                                {"f16", 2},
                                                {"bf16", 2},
                                                {"u8", 1},
                                                {"i8", 1},
                                                {"u32", 4},
                                                {"i32", 4},
                                                {"i64", 8},
                                                {"f8_e4m3", 1}}};

const DTypeEntry& Entry(DType dtype) {
  const auto number = static_cast<size_t>(dtype);
  Require(number >= 1 && number <= kDTypes.size(), "dtype ", number, " is not a known type");
  return kDTypes.at(number - 1);
}

}  // namespace

std::string_view Name(DType dtype) { return Entry(dtype).name; }

int64_t SizeOf(DType dtype) { return Entry(dtype).size; }

DType DTypeNamed(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes.at(i).name == name) return static_cast<DType>(i + 1);
  }
  Reject("'", name, "' is not a known dtype");
}

std::string ToString(const Shape& shape) {
  std::string text = "[";
  for (const int64_t dimension : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(dimension);
  }
  return text + "]";
}

int64_t Elements(const Shape& shape) {
  Require(shape.size() <= kMaxRank, "shape has ", shape.size(), " dimensions; the limit is ",
          kMaxRank);
  // A dimension of 0 does not excuse the others: rows and columns are also counted apart.
  int64_t nonzero = 1;
  for (const int64_t dimension : shape) {
    if (dimension < 0) Reject("shape ", ToString(shape), " has a negative dimension");
    if (dimension > kMaxElements / nonzero) {
      Reject("shape ", ToString(shape), " overflows the limit of 2^48 elements");
    }
    nonzero *= std::max<int64_t>(dimension, 1);
  }
  return std::count(shape.begin(), shape.end(), 0) > 0 ? 0 : nonzero;
}

int64_t Bytes(const TensorInfo& tensor) { return Elements(tensor.shape) * SizeOf(tensor.dtype); }

int64_t Cols(const Shape& shape) { return shape.empty() ? 1 : shape.back(); }

int64_t Rows(const Shape& shape) { return shape.empty() ? 1 : Elements(WithCols(shape, 1)); }

Shape WithCols(Shape shape, int64_t cols) {
  if (shape.empty()) return {cols};
  shape.back() = cols;
  return shape;
}

}  // namespace quantd
