// The methods: how Quantize chooses codes. A scheme says only how they are stored, so Dequantize,
// matmuls, handles and files never depend on a method.
#pragma once

#include <variant>

namespace quantd {

// The format's own rule, which gives the bytes of the library that defined it.
struct NearestMethod {
  bool operator==(const NearestMethod&) const = default;
};

// Later releases add alternatives, so give a visitor a generic case.
using Method = std::variant<NearestMethod>;

}  // namespace quantd
