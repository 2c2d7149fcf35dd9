// How quantized tensors lie in a safetensors file: under the keys that each format's own library
// uses, with a record in the metadata of what those keys alone cannot tell.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/safetensors.h"
#include "quantd/client.h"

namespace quantd::cli {

// The file's keys for one quantized tensor.
struct Keys {
  // By part. A 4-bit blockwise tensor keeps its `offset` in `quant_state` and has no key for it.
  std::map<std::string, std::string> parts;
  // Small tensors that the format's library expects besides, with their content.
  std::map<std::string, Tensor> constants;
  // bitsandbytes' JSON, or empty.
  std::string quant_state;
};

// `name` with a final "weight" replaced by `leaf`, or else with a dot and `leaf` added.
std::string Sibling(const std::string& name, const std::string& leaf);

// `info` must be valid.
Keys KeysFor(const std::string& name, const QuantizedInfo& info);

// The content of Keys::quant_state.
std::string QuantState(const QuantizedInfo& info, std::optional<float> offset);

// The record: each quantized tensor's description, by its original name.
using Record = std::map<std::string, QuantizedInfo>;
absl::StatusOr<Record> ReadRecord(const SafetensorsFile& file);
// `metadata` with this record in the place of any other.
Metadata WithRecord(Metadata metadata, const Record& record);

// What the user says of files that do not describe themselves.
struct ReadHints {
  std::optional<Scheme> scheme = {};
  // The type to decode to, for the formats whose scales do not fix it.
  std::optional<DType> dtype = {};
};

struct StoredQuantized {
  QuantizedView view;
  // Every key of the file that belongs to it.
  std::vector<std::string> keys;
  // A guess or a loss that the user should know of, or empty.
  std::string caveat;
  // Behind the part `offset`, where that is not a tensor of the file.
  std::shared_ptr<float> offset;
};

// The quantized tensors of a file, by name, whether quantctl or another library wrote them. One
// that cannot be read fails by itself.
using QuantizedTensors = std::map<std::string, absl::StatusOr<StoredQuantized>>;
absl::StatusOr<QuantizedTensors> FindQuantized(const SafetensorsFile& file, const ReadHints& hints);

}  // namespace quantd::cli
