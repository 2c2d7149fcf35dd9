// The list of formats, and their SPEC spelling.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "quantd/format/affine.h"
#include "quantd/format/blockwise.h"
#include "quantd/format/fp8.h"
#include "quantd/format/int4.h"
#include "quantd/format/int8.h"
#include "quantd/format/int8_product.h"
#include "quantd/format/layout.h"
#include "quantd/format/rowwise.h"
#include "quantd/format/uint4.h"

namespace quantd {

// Later releases add alternatives, so give a visitor a generic case.
using Scheme = std::variant<Affine, Rowwise, Uint4, Blockwise8, Nf4, Fp4, Int8, Int8Product, Fp8,
                            Int4, Gptq, Awq>;

// A quantized tensor, without its bytes.
struct QuantizedInfo {
  Scheme scheme;
  // The type and shape of the values: what Quantize takes and Dequantize gives.
  TensorInfo tensor;

  bool operator==(const QuantizedInfo&) const = default;
};

std::string_view Name(const Scheme& scheme);

// The SPEC of a scheme, such as "affine:bits=4,group=64,recipe=mlx".
std::string ToString(const Scheme& scheme);

namespace format {

// Every scheme, with its default parameters.
const std::vector<Scheme>& AllSchemes();

// The functions below throw FormatError.

// Reads a SPEC. Case and spaces do not matter, and a parameter left out takes its default.
Scheme ParseSpec(std::string_view spec);
void Check(const Scheme& scheme);
Layout Describe(const QuantizedInfo& info);

}  // namespace format
}  // namespace quantd
