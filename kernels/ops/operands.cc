#include "kernels/ops/operands.h"

#include <algorithm>
#include <stdexcept>

// The build writes this one. It includes every file in definitions/.
#include "kernels/ops/definitions.h"

namespace quantd {

const QuantizedInfo& Subject(const Operation& operation) {
  return *std::visit([](const auto& op) { return &ops::SubjectOf(op); }, operation);
}

Signature format::Describe(const Operation& operation) {
  return ops::Describe(operation).signature();
}

namespace ops {

Signature Operands::signature() const {
  const auto parts = [](const std::vector<Operand>& operands) {
    std::vector<Part> list;
    list.reserve(operands.size());
    for (const Operand& operand : operands) list.push_back(operand.part);
    return list;
  };
  return {parts(inputs), parts(outputs), units, whole};
}

const Part& PartNamed(const std::vector<Part>& parts, std::string_view name) {
  const auto found = std::ranges::find(parts, name, &Part::name);
  if (found == parts.end()) throw std::logic_error("there is no part " + std::string(name));
  return *found;
}

void* Bindings::operator[](std::string_view name) const {
  const auto found = std::find_if(addresses_.rbegin(), addresses_.rend(),
                                  [&](const auto& entry) { return entry.first == name; });
  return found == addresses_.rend() ? nullptr : found->second;
}

format::Matrix Bindings::MatrixOf(const QuantizedInfo& info, const Layout& layout, int64_t rows,
                                  int64_t cols) const {
  alignas(256) static uint8_t stand_in = 0;
  format::Matrix matrix{info.scheme, info.tensor.dtype, {rows, cols, {}, tables}};
  for (size_t i = 0; i < layout.parts.size(); ++i) {
    void* address = (*this)[layout.parts[i].name];
    matrix.storage.parts.at(i) = address != nullptr || layout.parts[i].ragged ? address : &stand_in;
  }
  return matrix;
}

Operands Describe(const Operation& operation) {
  Operands operands = std::visit([](const auto& op) { return OperandsOf(op); }, operation);
  // A part can be too large even where the tensor is not.
  for (const Operand& input : operands.inputs) input.part.bytes();
  for (const Operand& output : operands.outputs) output.part.bytes();
  return operands;
}

void CheckContent(const Operation& operation, int64_t offset, std::span<const uint8_t> bytes) {
  if (const std::optional<Part> importance = method::InputOf(MethodOf(operation))) {
    method::CheckImportance(importance->tensor.dtype, offset, bytes);
  } else {
    format::CheckContent(Subject(operation), offset, bytes);
  }
}

const Method& MethodOf(const Operation& operation) {
  const auto* quantize = std::get_if<QuantizeOp>(&operation);
  return quantize != nullptr ? quantize->method : method::AllMethods().front();
}

std::vector<Task> Tasks(const Operation& operation, const Operands& operands, Piece piece,
                        const Bindings& at, format::ScratchArena& intermediates) {
  return std::visit([&](const auto& op) { return TasksOf(op, operands, piece, at, intermediates); },
                    operation);
}

}  // namespace ops
}  // namespace quantd
