// What each method takes, and for which schemes.
#pragma once

#include <optional>
#include <span>

#include "quantd/format/method.h"
#include "quantd/format/scheme.h"

namespace quantd::method {

// A Hessian of so many columns takes 16 GiB.
inline constexpr int64_t kMostGptqCols = 65536;

// Every method, with no fields set.
std::span<const Method> AllMethods();

// The part that a method takes besides the values, if any.
std::optional<Part> InputOf(const Method& method);

// These throw FormatError. `info` must have passed format::Describe.
void CheckScheme(const Method& method, const Scheme& scheme);
void Check(const Method& method, const QuantizedInfo& info);
// `bytes` starts at byte `offset` of the part, on an element boundary.
void CheckImportance(DType dtype, int64_t offset, std::span<const uint8_t> bytes);

}  // namespace quantd::method
