// The operations as plain values, and the parts that each takes and gives.
//
// kRpc names an operation's RPC, and Fields() names its fields as that RPC's header does. Later
// releases add fields, at the ends of these structs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "quantd/format/method.h"
#include "quantd/format/scheme.h"

namespace quantd {

// Takes the part "values", and any that its method names, and gives the scheme's parts.
struct QuantizeOp {
  static constexpr const char* kRpc = "Quantize";

  QuantizedInfo info;
  // With any but the first, an older server answers UNIMPLEMENTED.
  Method method = {};
  // Also gives "error", f32 [stretches, 3]. For each stretch of values, it has the root mean square
  // of dequantized less original, that of the original, and the largest difference. A short last
  // stretch counts as filled up with zeros. An older server answers UNIMPLEMENTED.
  bool measure = false;

  void Fields(auto&& field) {
    field("info", info);
    field("measure", measure);
    field("method", method);
  }
};

// Takes the scheme's parts and gives "values".
struct DequantizeOp {
  static constexpr const char* kRpc = "Dequantize";

  QuantizedInfo info;

  void Fields(auto&& field) { field("info", info); }
};

// Takes the weights' parts, "x", and "bias" if its type is given; gives "y".
// With int8 weights, `x` may be i8 codes, which come with "x_stats".
struct MatmulOp {
  static constexpr const char* kRpc = "QuantizedMatmul";

  QuantizedInfo weights;
  TensorInfo x;
  // True: the weights are [N, K] and y = x W^T. False: they are [K, N] and y = x W.
  bool transpose = true;
  std::optional<DType> bias = {};
  // By default the type of `x`; f32 if affine weights have another type; the weights' type if `x`
  // is i8. With i8 `x`, i32 asks for the unscaled product.
  std::optional<DType> output = {};
  // With kF8E4M3, the one choice, each row of `x` is first quantized to that type. An older server
  // answers UNIMPLEMENTED.
  std::optional<DType> activations = {};

  void Fields(auto&& field) {
    field("weights", weights);
    field("x", x);
    field("transpose", transpose);
    field("bias", bias);
    field("output", output);
    field("activations", activations);
  }
};

// Later releases add alternatives, so give a visitor a generic case.
using Operation = std::variant<QuantizeOp, DequantizeOp, MatmulOp>;

// What crosses the wire for an operation.
struct Signature {
  std::vector<Part> inputs;
  std::vector<Part> outputs;
  // Unless `whole`, any run of units can be computed by itself. See Part::unit_bytes.
  int64_t units = 0;
  bool whole = false;
};

// The quantized tensor that an operation writes or reads.
const QuantizedInfo& Subject(const Operation& operation);

namespace format {

// Checks everything that can be known without the bytes. Throws FormatError.
Signature Describe(const Operation& operation);

}  // namespace format
}  // namespace quantd
