#include "quantd/format/operation.h"

#include <algorithm>

#include "quantd/format/int8_layer.h"
#include "quantd/format/task.h"

namespace quantd {

const QuantizedInfo& Subject(const Operation& operation) {
  if (const auto* matmul = std::get_if<MatmulOp>(&operation)) return matmul->weights;
  if (const auto* quantize = std::get_if<QuantizeOp>(&operation)) return quantize->info;
  return std::get<DequantizeOp>(operation).info;
}

namespace format {
namespace {

Part ValuesPart(const TensorInfo& tensor, const Layout& layout) {
  return {"values", tensor,
          layout.unit * (layout.flat ? 1 : Cols(tensor.shape)) * SizeOf(tensor.dtype)};
}

int64_t Units(const TensorInfo& tensor, const Layout& layout) {
  return CeilDiv(layout.flat ? Elements(tensor.shape) : Rows(tensor.shape), layout.unit);
}

std::vector<Part> ReadParts(Layout layout) {
  std::erase_if(layout.parts, [](const Part& part) { return part.ragged; });
  return std::move(layout.parts);
}

Signature SignatureOf(const QuantizeOp& op) {
  const Layout layout = Describe(op.info);
  std::visit(
      [&]<class S>(const S& scheme) {
        Require(Writable<S>, S::kName, " can be read but not written");
        if constexpr (requires { scheme.CheckWritable(op.info.tensor); }) {
          scheme.CheckWritable(op.info.tensor);
        }
      },
      op.info.scheme);
  return {{ValuesPart(op.info.tensor, layout)},
          layout.parts,
          Units(op.info.tensor, layout),
          layout.whole_quantize};
}

Signature SignatureOf(const DequantizeOp& op) {
  const Layout layout = Describe(op.info);
  return {ReadParts(layout),
          {ValuesPart(op.info.tensor, layout)},
          Units(op.info.tensor, layout),
          layout.whole_dequantize};
}

DType OutputType(const MatmulOp& op) {
  if (op.output) return *op.output;
  if (op.x.dtype == DType::kI8) return op.weights.tensor.dtype;
  const bool promotes = std::holds_alternative<Affine>(op.weights.scheme);
  return promotes && op.x.dtype != op.weights.tensor.dtype ? DType::kF32 : op.x.dtype;
}

void CheckShapes(const MatmulOp& op) {
  const bool decodable =
      std::visit([]<class S>(const S& /*unused*/) { return Decodable<S>; }, op.weights.scheme);
  Require(decodable, "weights.scheme: ", Name(op.weights.scheme), " is not a format for weights");
  RequireRank("weights", op.weights.tensor, 2, 2);
  Bytes(op.x);
  RequireRank("x", op.x, 1, kMaxRank);
  const Shape& shape = op.weights.tensor.shape;
  const int64_t k = shape[op.transpose ? 1 : 0];
  Require(Cols(op.x.shape) == k, "x: the last dimension of shape ", ToString(op.x.shape),
          " must be ", k, ", for weights of shape ", ToString(shape),
          " with transpose=", op.transpose ? "true" : "false");
}

void CheckTypes(const MatmulOp& op) {
  const auto* int8 = std::get_if<Int8>(&op.weights.scheme);
  const bool outliers = int8 != nullptr && int8->threshold > 0;
  Require(!outliers || op.transpose, "int8: a threshold needs transpose=true");
  if (op.x.dtype == DType::kI8) {
    Require(int8 != nullptr && op.transpose, "x: dtype i8 needs int8 weights and transpose=true");
    Require(!outliers, "x: dtype i8 has lost its outliers, so the threshold must be 0");
  } else {
    RequireFloat("x", op.x);
  }
  if (op.bias) RequireFloat("bias", {*op.bias, {}});
  if (op.output == DType::kI32) {
    Require(op.x.dtype == DType::kI8 && !op.bias, "output: dtype i32 needs i8 x and no bias");
    Require(Cols(op.x.shape) <= kInt8SafeDepth,
            "output: dtype i32 could overflow at K=", Cols(op.x.shape), "; the limit is ",
            kInt8SafeDepth);
  } else {
    RequireFloat("output", {OutputType(op), {}});
  }
}

Signature SignatureOf(const MatmulOp& op) {
  Signature signature;
  signature.inputs = ReadParts(Describe(op.weights));
  CheckShapes(op);
  CheckTypes(op);
  for (Part& part : signature.inputs) part.unit_bytes = 0;

  const int64_t m = Rows(op.x.shape);
  const int64_t n = op.weights.tensor.shape[op.transpose ? 0 : 1];
  const TensorInfo y{OutputType(op), WithCols(op.x.shape, n)};
  if (op.bias) signature.inputs.push_back({"bias", {*op.bias, {n}}});
  if (op.x.dtype == DType::kI8) signature.inputs.push_back({"x_stats", {DType::kF32, {m}}, 4});
  signature.inputs.push_back({"x", op.x, Cols(op.x.shape) * SizeOf(op.x.dtype)});
  signature.outputs = {{"y", y, n * SizeOf(y.dtype)}};
  signature.units = m;
  // Outlier columns are shared by all the rows of a call.
  const auto* int8 = std::get_if<Int8>(&op.weights.scheme);
  signature.whole = int8 != nullptr && int8->threshold > 0;
  return signature;
}

Matrix MakeMatrix(const QuantizedInfo& info, int64_t rows, int64_t cols,
                  std::span<void* const> parts, const void* tables) {
  Matrix matrix{info.scheme, info.tensor.dtype, {rows, cols, {}, tables}};
  std::copy(parts.begin(), parts.end(), matrix.storage.parts.begin());
  return matrix;
}

Matrix UnitsAsMatrix(const QuantizedInfo& info, int64_t first, int64_t count,
                     std::span<void* const> parts, const void* tables) {
  const Layout layout = Describe(info);
  const Shape& shape = info.tensor.shape;
  const int64_t total = layout.flat ? Elements(shape) : Rows(shape);
  const int64_t length = std::min(count * layout.unit, total - first * layout.unit);
  return layout.flat ? MakeMatrix(info, 1, length, parts, tables)
                     : MakeMatrix(info, length, Cols(shape), parts, tables);
}

MatmulTask BindMatmul(const MatmulOp& op, int64_t rows, std::span<void* const> inputs, void* y,
                      const void* tables) {
  const auto take_last = [&] {
    void* last = inputs.back();
    inputs = inputs.first(inputs.size() - 1);
    return last;
  };
  const Shape& shape = op.weights.tensor.shape;
  Dense dense{.m = rows,
              .n = shape[op.transpose ? 0 : 1],
              .k = Cols(op.x.shape),
              .x = take_last(),
              .y = y,
              .x_dtype = op.x.dtype,
              .bias_dtype = op.bias.value_or(DType::kF32),
              .y_dtype = OutputType(op)};
  if (op.x.dtype == DType::kI8) dense.x_stats = static_cast<const float*>(take_last());
  if (op.bias) dense.bias = take_last();
  return {MakeMatrix(op.weights, shape[0], shape[1], inputs, tables), op.transpose, dense};
}

}  // namespace

Signature Describe(const Operation& operation) {
  Signature signature = std::visit([](const auto& op) { return SignatureOf(op); }, operation);
  // A part can be too large even where the tensor is not.
  for (const Part& part : signature.inputs) part.bytes();
  for (const Part& part : signature.outputs) part.bytes();
  return signature;
}

void CheckContent(const Operation& operation, const Part& part, int64_t offset,
                  std::span<const uint8_t> bytes) {
  if (part.name != "g_idx") return;
  const QuantizedInfo& info = Subject(operation);
  const auto* gptq = std::get_if<Gptq>(&info.scheme);
  const int group = gptq != nullptr ? gptq->group : std::get<Int4>(info.scheme).group;
  const int64_t groups = Int4Groups(group, Cols(info.tensor.shape)).count;
  for (size_t at = 0; at < bytes.size(); at += 4) {
    const auto index = LoadAligned<int32_t>(bytes.data() + at);
    Require(index >= 0 && index < groups, "g_idx[", (offset + at) / 4, "] is ", index,
            "; it must be from 0 to ", groups - 1);
  }
}

Task Bind(const Operation& operation, int64_t first, int64_t count, std::span<void* const> inputs,
          std::span<void* const> outputs, const void* tables) {
  if (const auto* matmul = std::get_if<MatmulOp>(&operation)) {
    return BindMatmul(*matmul, count, inputs, outputs[0], tables);
  }
  const QuantizedInfo& info = Subject(operation);
  if (std::holds_alternative<QuantizeOp>(operation)) {
    return QuantizeTask{UnitsAsMatrix(info, first, count, outputs, tables), inputs[0]};
  }
  return DequantizeTask{UnitsAsMatrix(info, first, count, inputs, tables), outputs[0]};
}

std::vector<uint8_t> Tables(const Scheme& scheme) {
  return std::visit(
      [](const auto& chosen) -> std::vector<uint8_t> {
        if constexpr (requires { chosen.Tables(); }) {
          const auto tables = chosen.Tables();
          const auto* bytes = reinterpret_cast<const uint8_t*>(&tables);
          return {bytes, bytes + sizeof(tables)};
        } else {
          return {};
        }
      },
      scheme);
}

}  // namespace format
}  // namespace quantd
