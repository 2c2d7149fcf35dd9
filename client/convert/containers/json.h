// JSON, as models and their libraries keep it.
#pragma once

#include <nlohmann/json.hpp>

#include "quantd/format/tensor.h"

namespace quantd::convert {

// It keeps the order of a config's keys.
using Json = nlohmann::ordered_json;

// PyTorch's name for a float type.
inline const char* TorchName(DType dtype) {
  if (dtype == DType::kF16) return "float16";
  return dtype == DType::kBF16 ? "bfloat16" : "float32";
}

}  // namespace quantd::convert
