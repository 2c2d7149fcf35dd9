#pragma once

#include <optional>
#include <string>

#include "kernels/ops/turns.h"

namespace quantd::server {

// Words the bad input that a kernel met, with its position in the caller's tensor.
std::string Explain(const format::Fault& fault, const ops::Operands& operands,
                    const ops::Watched& watched, const std::optional<ops::Origin>& origin);

}  // namespace quantd::server
