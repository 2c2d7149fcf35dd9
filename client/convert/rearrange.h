#pragma once

#include <vector>

#include "quantd/client.h"

namespace quantd::convert {

// A matrix of floats, transposed or not, in a float type.
std::vector<uint8_t> Rearranged(const TensorView& matrix, bool transpose, DType dtype);

}  // namespace quantd::convert
