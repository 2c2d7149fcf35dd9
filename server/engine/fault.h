#pragma once

#include <absl/status/status.h>

#include "quantd/format/codec.h"
#include "server/engine/plan.h"

namespace quantd::server {

// The INVALID_ARGUMENT for bad input that a tile's kernels met, with its position in the tensor.
absl::Status Explain(const format::Fault& fault, const Plan& plan, int64_t tile);

}  // namespace quantd::server
