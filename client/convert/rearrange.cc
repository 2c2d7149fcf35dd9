#include "client/convert/rearrange.h"

#include <cstring>

namespace quantd::convert {
namespace {

template <class From, class To>
void Rearrange(const TensorView& matrix, bool transpose, uint8_t* out) {
  constexpr int64_t kBand = 32;
  const int64_t rows = matrix.info.shape[0];
  const int64_t cols = matrix.info.shape[1];
  // A band of rows at a time, so that both sides stay in the cache.
  for (int64_t band = 0; band < rows; band += kBand) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = band; row < std::min(band + kBand, rows); ++row) {
        From value;
        std::memcpy(&value, &matrix.data[(row * cols + col) * sizeof(From)], sizeof(From));
        uint8_t* place = out + (transpose ? col * rows + row : row * cols + col) * sizeof(To);
        format::StoreAligned(place, format::Narrow<To>(format::Widen(value)));
      }
    }
  }
}

}  // namespace

std::vector<uint8_t> Rearranged(const TensorView& matrix, bool transpose, DType dtype) {
  std::vector<uint8_t> out(Bytes({dtype, matrix.info.shape}));
  format::VisitFloat(matrix.info.dtype, [&]<class From>(From /*tag*/) {
    format::VisitFloat(
        dtype, [&]<class To>(To /*tag*/) { Rearrange<From, To>(matrix, transpose, out.data()); });
  });
  return out;
}

}  // namespace quantd::convert
