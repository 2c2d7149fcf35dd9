// How quantized tensors lie in a safetensors file: under the keys that each format's own library
// uses, with a record in the metadata of what those keys alone cannot tell.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/conventions/convention.h"
#include "client/convert/conventions/record.h"

namespace quantd::convert {

// The library whose keys a scheme is stored under.
const Convention& ConventionFor(const Scheme& scheme);

// `info` must be valid.
Keys KeysFor(const std::string& name, const QuantizedInfo& info);

// What the user says of files that do not describe themselves.
struct ReadHints {
  std::optional<Scheme> scheme = {};
  // The type to decode to.
  std::optional<DType> dtype = {};
};

struct StoredQuantized {
  QuantizedView view;
  // Every key of the file that belongs to it.
  std::vector<std::string> keys;
  // A guess or a loss that the user should know of, or empty.
  std::string caveat;
  // Behind the parts that are not tensors of the file.
  std::shared_ptr<const LooseParts> loose;
  // Whether the file says which type the values had. If not, the view has one that fits.
  bool typed = true;
  // Whether a plain model has its last two dimensions the other way round.
  bool transposed = false;
};

// Fails unless the quantization settings beside the file, if it has any, are all understood.
absl::Status CheckSettings(const SafetensorsFile& file);

// The quantized tensors of a file, by name, whether quantctl or another library wrote them. One
// that cannot be read fails by itself.
using QuantizedTensors = std::map<std::string, absl::StatusOr<StoredQuantized>>;
absl::StatusOr<QuantizedTensors> FindQuantized(const SafetensorsFile& file, const ReadHints& hints);

}  // namespace quantd::convert
