// Element types, shapes, and the error that every description check throws.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace quantd {

// The numbers are those of quantd.v1.DataType.
enum class DType : uint8_t { kF32 = 1, kF16, kBF16, kU8, kI8, kU32, kI32, kI64, kF8E4M3 };

using Shape = std::vector<int64_t>;

// A dense, row-major, little-endian tensor, without its bytes.
struct TensorInfo {
  DType dtype = DType::kF32;
  Shape shape;

  bool operator==(const TensorInfo&) const = default;
};

// These limits leave room to address any bit of any tensor in an int64_t.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;
inline constexpr size_t kMaxRank = 16;

// A description that no format allows. The client library and the server turn it into
// INVALID_ARGUMENT, so it reaches only code that calls this layer directly.
class FormatError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

template <class... Pieces>
[[noreturn]] void Reject(const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw FormatError(message.str());
}

template <class... Pieces>
void Require(bool condition, const Pieces&... pieces) {
  if (!condition) Reject(pieces...);
}

std::string_view Name(DType dtype);
DType DTypeNamed(std::string_view name);
int64_t SizeOf(DType dtype);
std::string ToString(const Shape& shape);

constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

// Throws for a negative dimension, or a rank or size past the limits above.
int64_t Elements(const Shape& shape);
int64_t Bytes(const TensorInfo& tensor);

// A tensor seen as a matrix: the last axis, and the product of all the others.
int64_t Cols(const Shape& shape);
int64_t Rows(const Shape& shape);

// `shape` with its last dimension replaced.
Shape WithCols(Shape shape, int64_t cols);

}  // namespace quantd
