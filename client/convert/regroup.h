// Cuts, stacks and joins experts' tensors, by one list of rules in both directions.
#pragma once

#include <span>

#include "client/convert/architectures/architecture.h"
#include "client/convert/value.h"

namespace quantd::convert {

enum class Toward : uint8_t { kStored, kPlain };

// Replaces the values that the rules name. Fails if those are not all there, or do not fit
// together.
absl::Status Regroup(const Architecture& architecture, std::span<const Regrouping> rules,
                     Toward toward, Values& values);

}  // namespace quantd::convert
