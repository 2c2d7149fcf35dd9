// Recognizes other libraries' quantized tensors by their keys and shapes.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/safetensors.h"

namespace quantd::cli {

inline constexpr const char* kQuantStateInfix = ".quant_state.bitsandbytes__";

struct Recognized {
  QuantizedInfo info;
  // Parts whose keys are not the usual ones.
  std::map<std::string, std::string> renamed = {};
  // Keys that belong to the tensor but add nothing to it.
  std::vector<std::string> unused = {};
  std::string caveat = {};
};

// By the name that each tensor has when dequantized. `hint` settles what a file leaves open: an
// affine tensor's bits, GPTQ's version, or the group size where the last group is short.
std::map<std::string, absl::StatusOr<Recognized>> Recognize(const SafetensorsFile& file,
                                                            const std::optional<Scheme>& hint);

// From bitsandbytes' JSON under `key`.
absl::StatusOr<float> NestedOffset(const SafetensorsFile& file, const std::string& key);

// PyTorch's name for a float type.
const char* TorchName(DType dtype);

}  // namespace quantd::cli
