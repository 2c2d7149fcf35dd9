// Where a quantized model's tensors lie, for a program that loads them as they are stored.
#pragma once

#include "client/convert/containers/json.h"
#include "client/convert/context.h"

namespace quantd::convert {

// docs/quantctl.md describes the result. No call is made to the server.
absl::StatusOr<Json> ListLayers(const Server& server, const std::string& path);

}  // namespace quantd::convert
