#pragma once

#include <absl/status/status.h>

#include <optional>

#include "common/request.h"
#include "quantd/format/codec.h"

namespace quantd::server {

// The INVALID_ARGUMENT for bad input that a kernel met, with its position in the tensor. The kernel
// was given `input` from byte `offset` on.
absl::Status Explain(const format::Fault& fault, const Part& input, int64_t offset,
                     const std::optional<Origin>& origin);

}  // namespace quantd::server
