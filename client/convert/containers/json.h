// JSON, as models and their libraries keep it.
#pragma once

#include <absl/strings/string_view.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "quantd/format/tensor.h"

namespace quantd::convert {

// The second keeps the order of a config's keys, but finds a key by a linear search.
using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

enum class RepeatedKeys : uint8_t { kLastWins, kRefuse };

// For any JSON from a file, in linear time. It takes the Infinity and NaN that Python writes, and
// throws for what is not JSON or is nested too deeply to be meant. A FormatError's
// message reads on from a subject, as in "the header " + what().
Json ParseJson(absl::string_view text, RepeatedKeys repeated = RepeatedKeys::kLastWins);
OrderedJson ParseConfig(absl::string_view text);
// With those three constants as they were.
std::string ConfigText(const OrderedJson& config);

// The member, or null if there is none or `object` is no object.
const Json& Member(const Json& object, const std::string& key);

// PyTorch's name for a float type, and the reverse.
const char* TorchName(DType dtype);
std::optional<DType> TorchType(const Json& name);

}  // namespace quantd::convert
