// What the libraries that load a model's directory expect of it.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "client/cli/model.h"

namespace quantd::cli {

enum class Loader : uint8_t { kNone, kBitsandbytes, kMlx, kCompressedTensors };

Loader LoaderFor(const Scheme& scheme);
// Says why a model in this scheme would not load, if it would not.
absl::Status CheckExportable(const Scheme& scheme);

// Why a model's matrix is not a linear layer's weight that the loader can take quantized, or null.
const char* ReasonToLeave(const ModelConfig& config, Loader loader, const std::string& name,
                          const Shape& shape);

// Whether the loader has this weight as [out, in] where the plain model has it as [in, out].
bool Transposes(const ModelConfig& config, Loader loader, const std::string& name);

// Between the plain model's name for a tensor that is quantized, and the loader's.
std::string LoadersName(const ModelConfig& config, Loader loader, const std::string& name);
std::string PlainName(const ModelConfig& config, Loader loader, const std::string& name);

// The text of config.json. `left` names the weight matrices that are not quantized.
std::string QuantizedConfig(const ModelConfig& config, const Scheme& scheme, DType dtype,
                            const std::vector<std::string>& left);
std::string PlainConfig(const ModelConfig& config);

}  // namespace quantd::cli
