#include "proto/convert.h"

#include <string>

#include "common/status.h"

namespace quantd::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A scheme's fields and its message's have the same names, so reflection pairs them, and a new
// format needs no code here. A message's enum is the scheme's plus one, since 0 is "not set".

const FieldDescriptor* FieldNamed(const Message& message, std::string_view name) {
  return message.GetDescriptor()->FindFieldByName(std::string(name));
}

struct FieldWriter {
  Message& message;

  template <class T>
  void operator()(std::string_view name, const T& value) const {
    const auto* field = FieldNamed(message, name);
    const auto* reflection = message.GetReflection();
    if constexpr (std::is_same_v<T, int>) {
      reflection->SetInt32(&message, field, value);
    } else if constexpr (std::is_same_v<T, bool>) {
      reflection->SetBool(&message, field, value);
    } else if constexpr (std::is_same_v<T, float>) {
      reflection->SetFloat(&message, field, value);
    } else if constexpr (std::is_enum_v<T>) {
      const int first = std::is_same_v<T, DType> ? 0 : 1;
      reflection->SetEnumValue(&message, field, static_cast<int>(value) + first);
    } else if constexpr (std::is_same_v<T, std::vector<float>>) {
      for (const float entry : value) reflection->AddFloat(&message, field, entry);
    } else if (value.has_value()) {
      (*this)(name, *value);
    }
  }
};

DType TypeOf(int number, std::string_view field) {
  Require(number != v1::DATA_TYPE_UNSPECIFIED, field, " is not set");
  Require(v1::DataType_IsValid(number), field, " has the unknown value ", number);
  return static_cast<DType>(number);
}

struct FieldReader {
  const Message& message;

  template <class T>
  void operator()(std::string_view name, T& value) const {
    const auto* field = FieldNamed(message, name);
    const auto* reflection = message.GetReflection();
    if constexpr (std::is_same_v<T, std::vector<float>>) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        value.push_back(reflection->GetRepeatedFloat(message, field, i));
      }
    } else if (!reflection->HasField(message, field)) {
      return;
    } else if constexpr (std::is_same_v<T, int>) {
      value = reflection->GetInt32(message, field);
    } else if constexpr (std::is_same_v<T, bool>) {
      value = reflection->GetBool(message, field);
    } else if constexpr (std::is_same_v<T, float>) {
      value = reflection->GetFloat(message, field);
    } else if constexpr (std::is_same_v<T, DType>) {
      value = TypeOf(reflection->GetEnumValue(message, field), name);
    } else if constexpr (std::is_enum_v<T>) {
      const int number = reflection->GetEnumValue(message, field);
      Require(field->enum_type()->FindValueByNumber(number) != nullptr, "scheme: ", name,
              " has the unknown value ", number);
      value = static_cast<T>(number - 1);
    } else {
      (*this)(name, value.emplace());
    }
  }
};

void ToProto(const QuantizedInfo& info, v1::QuantizedInfo& out) {
  wire::ToProto(info.tensor, *out.mutable_tensor());
  v1::Scheme& scheme = *out.mutable_scheme();
  Message& params =
      *v1::Scheme::GetReflection()->MutableMessage(&scheme, FieldNamed(scheme, Name(info.scheme)));
  std::visit([&](auto copy) { copy.Fields(FieldWriter{params}); }, info.scheme);
}

Scheme SchemeOf(const v1::Scheme& message) {
  const auto* reflection = v1::Scheme::GetReflection();
  const auto* chosen = v1::Scheme::GetDescriptor()->FindFieldByNumber(message.kind_case());
  for (const Scheme& known : format::AllSchemes()) {
    if (chosen == nullptr || Name(known) != chosen->name()) continue;
    const Message& params = reflection->GetMessage(message, chosen);
    // To ignore a parameter would be to give other bytes than the caller asked for.
    Require(params.GetReflection()->GetUnknownFields(params).empty(), "scheme: ", Name(known),
            " has a parameter that this server does not know");
    Scheme scheme = known;
    std::visit([&](auto& target) { target.Fields(FieldReader{params}); }, scheme);
    return scheme;
  }
  Reject("scheme is not set, or is one that this server does not know");
}

TensorInfo TensorOf(const v1::TensorInfo& message, const std::string& field) {
  return {TypeOf(message.dtype(), field + ".dtype"),
          Shape(message.shape().begin(), message.shape().end())};
}

QuantizedInfo InfoOf(const v1::QuantizedInfo& message, const std::string& field) {
  return {SchemeOf(message.scheme()), TensorOf(message.tensor(), field + ".tensor")};
}

}  // namespace

void ToProto(const TensorInfo& tensor, v1::TensorInfo& out) {
  out.set_dtype(static_cast<v1::DataType>(tensor.dtype));
  out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
}

void ToProto(const Part& part, v1::PartInfo& out) {
  out.set_name(part.name);
  ToProto(part.tensor, *out.mutable_tensor());
  out.set_bytes(part.bytes());
  out.set_ragged(part.ragged);
}

v1::QuantizeRequest RequestFor(const QuantizeOp& op) {
  v1::QuantizeRequest request;
  ToProto(op.info, *request.mutable_header()->mutable_info());
  return request;
}

v1::DequantizeRequest RequestFor(const DequantizeOp& op) {
  v1::DequantizeRequest request;
  ToProto(op.info, *request.mutable_header()->mutable_info());
  return request;
}

v1::MatmulRequest RequestFor(const MatmulOp& op) {
  v1::MatmulRequest request;
  v1::MatmulHeader& header = *request.mutable_header();
  ToProto(op.weights, *header.mutable_weights());
  ToProto(op.x, *header.mutable_x());
  header.set_transpose(op.transpose);
  if (op.bias) header.set_bias(static_cast<v1::DataType>(*op.bias));
  if (op.output) header.set_output(static_cast<v1::DataType>(*op.output));
  return request;
}

absl::StatusOr<Operation> FromProto(const v1::QuantizeHeader& header) {
  return Checked([&]() -> Operation { return QuantizeOp{InfoOf(header.info(), "info")}; });
}

absl::StatusOr<Operation> FromProto(const v1::DequantizeHeader& header) {
  return Checked([&]() -> Operation { return DequantizeOp{InfoOf(header.info(), "info")}; });
}

absl::StatusOr<Operation> FromProto(const v1::MatmulHeader& header) {
  return Checked([&]() -> Operation {
    MatmulOp op{InfoOf(header.weights(), "weights"), TensorOf(header.x(), "x"),
                !header.has_transpose() || header.transpose()};
    if (header.bias() != v1::DATA_TYPE_UNSPECIFIED) op.bias = TypeOf(header.bias(), "bias");
    if (header.output() != v1::DATA_TYPE_UNSPECIFIED) op.output = TypeOf(header.output(), "output");
    return op;
  });
}

}  // namespace quantd::wire
