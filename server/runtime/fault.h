#pragma once

#include <optional>
#include <string>

#include "kernels/ops/operands.h"

namespace quantd::server {

// Words the bad input that a kernel met in the piece that starts at unit `first`, with its position
// in the caller's tensor.
std::string Explain(const format::Fault& fault, const ops::Operands& operands, int64_t first,
                    const std::optional<ops::Origin>& origin);

}  // namespace quantd::server
