#include "proto/convert.h"

#include <array>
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

v1::DataType NumberOf(std::optional<DType> dtype) {
  return dtype ? static_cast<v1::DataType>(*dtype) : v1::DATA_TYPE_UNSPECIFIED;
}

std::optional<DType> OptionalType(int number, std::string_view field) {
  return number == v1::DATA_TYPE_UNSPECIFIED ? std::nullopt : std::optional(TypeOf(number, field));
}

Request RequestOf(const v1::QuantizeHeader& header) {
  return {Operation(QuantizeOp{InfoOf(header.info(), "info")})};
}

Request RequestOf(const v1::DequantizeHeader& header) {
  return {Operation(DequantizeOp{InfoOf(header.info(), "info")})};
}

Request RequestOf(const v1::PutWeightsHeader& header) {
  return {PutWeightsOp{
      {InfoOf(header.weights(), "weights"), !header.has_transpose() || header.transpose(),
       OptionalType(header.bias(), "bias")},
      header.quantize(),
      header.return_parts()}};
}

Request RequestOf(const v1::MatmulHeader& header) {
  const std::optional<DType> bias = OptionalType(header.bias(), "bias");
  const std::optional<DType> output = OptionalType(header.output(), "output");
  if (header.handle().empty()) {
    return {Operation(MatmulOp{InfoOf(header.weights(), "weights"), TensorOf(header.x(), "x"),
                               !header.has_transpose() || header.transpose(), bias, output})};
  }
  Require(!header.has_weights() && !header.has_transpose(),
          "handle is set, so weights and transpose must not be: PutWeights gave those");
  return {ResidentMatmulOp{header.handle(), TensorOf(header.x(), "x"), bias, output,
                           header.reproducible(), header.report_missing()}};
}

void WriteOptions(const Request& request, v1::OperationOptions& out) {
  for (const SharedPart& shared : request.shared) {
    v1::SharedPart& entry = *out.add_shared();
    entry.set_part(shared.part);
    entry.set_region(shared.region);
    entry.set_offset(shared.offset);
  }
  if (const auto& origin = request.origin) {
    out.mutable_origin()->mutable_shape()->Assign(origin->shape.begin(), origin->shape.end());
    out.mutable_origin()->set_first_element(origin->first_element);
  }
  if (request.timeout != absl::InfiniteDuration()) {
    out.set_timeout_seconds(std::max(absl::ToDoubleSeconds(request.timeout), 1e-9));
  }
}

void ReadOptions(const v1::OperationOptions& options, Request& request) {
  for (const v1::SharedPart& shared : options.shared()) {
    request.shared.push_back({shared.part(), shared.region(), shared.offset()});
  }
  if (options.has_origin()) {
    const Origin origin{{options.origin().shape().begin(), options.origin().shape().end()},
                        options.origin().first_element()};
    Require(origin.first_element >= 0 && origin.first_element < Elements(origin.shape),
            "options.origin.first_element is ", origin.first_element, ", which is outside shape ",
            ToString(origin.shape));
    request.origin = origin;
  }
  Require(options.timeout_seconds() >= 0, "options.timeout_seconds is ", options.timeout_seconds());
  if (options.timeout_seconds() > 0) request.timeout = absl::Seconds(options.timeout_seconds());
}

template <class Wire>
std::optional<Request> ParseAs(const std::string& envelope) {
  Wire message;
  Require(message.ParseFromString(envelope), "header is not valid Protocol Buffers");
  std::optional<Request> request;
  if (message.has_header()) request = RequestOf(message.header());
  if constexpr (std::is_same_v<Wire, v1::MatmulRequest>) {
    Require(!message.has_put() || !request, "header and put are both set");
    if (message.has_put()) request = RequestOf(message.put());
  }
  Require(request || !message.has_options(), "options is set in a message that has no header");
  if (request) ReadOptions(message.options(), *request);
  return request;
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
  out.set_unit_bytes(part.unit_bytes);
}

absl::StatusOr<v1::DescribeResponse> Describe(const v1::DescribeRequest& request) {
  return Checked([&] {
    const Layout layout = format::Describe(InfoOf(request.info(), "info"));
    v1::DescribeResponse reply;
    for (const Part& part : layout.parts) ToProto(part, *reply.add_parts());
    reply.set_unit(layout.unit);
    reply.set_flat(layout.flat);
    reply.set_whole_quantize(layout.whole_quantize);
    reply.set_whole_dequantize(layout.whole_dequantize);
    return reply;
  });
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
  header.set_bias(NumberOf(op.bias));
  header.set_output(NumberOf(op.output));
  return request;
}

v1::MatmulRequest RequestFor(const ResidentMatmulOp& op) {
  v1::MatmulRequest request;
  v1::MatmulHeader& header = *request.mutable_header();
  header.set_handle(op.handle);
  ToProto(op.x, *header.mutable_x());
  header.set_bias(NumberOf(op.bias));
  header.set_output(NumberOf(op.output));
  header.set_reproducible(op.reproducible);
  header.set_report_missing(op.report_missing);
  return request;
}

v1::PutWeightsRequest RequestFor(const PutWeightsOp& op) {
  v1::PutWeightsRequest request;
  v1::PutWeightsHeader& header = *request.mutable_header();
  ToProto(op.weights.quantized, *header.mutable_weights());
  header.set_transpose(op.weights.transpose);
  header.set_bias(NumberOf(op.weights.bias));
  header.set_quantize(op.quantize);
  header.set_return_parts(op.return_parts);
  return request;
}

const char* NameOf(Rpc rpc) {
  constexpr std::array kNames = {"Quantize", "Dequantize", "QuantizedMatmul", "PutWeights"};
  return kNames.at(static_cast<size_t>(rpc));
}

Rpc RpcFor(const Request& request) {
  if (std::holds_alternative<PutWeightsOp>(request.op)) return Rpc::kPutWeights;
  const auto* operation = std::get_if<Operation>(&request.op);
  if (operation == nullptr || std::holds_alternative<MatmulOp>(*operation)) {
    return Rpc::kQuantizedMatmul;
  }
  return std::holds_alternative<QuantizeOp>(*operation) ? Rpc::kQuantize : Rpc::kDequantize;
}

std::string Serialize(Rpc rpc, const Request& request) {
  const auto finish = [&](auto message) {
    WriteOptions(request, *message.mutable_options());
    return message.SerializeAsString();
  };
  if (const auto* operation = std::get_if<Operation>(&request.op)) {
    return std::visit([&](const auto& op) { return finish(RequestFor(op)); }, *operation);
  }
  if (const auto* matmul = std::get_if<ResidentMatmulOp>(&request.op)) {
    return finish(RequestFor(*matmul));
  }
  v1::PutWeightsRequest put = RequestFor(std::get<PutWeightsOp>(request.op));
  if (rpc == Rpc::kPutWeights) return finish(std::move(put));
  v1::MatmulRequest carrier;
  *carrier.mutable_put() = put.header();
  return finish(std::move(carrier));
}

absl::StatusOr<std::optional<Request>> Parse(Rpc rpc, const std::string& envelope) {
  if (envelope.empty()) return std::nullopt;
  constexpr std::array kParsers = {ParseAs<v1::QuantizeRequest>, ParseAs<v1::DequantizeRequest>,
                                   ParseAs<v1::MatmulRequest>, ParseAs<v1::PutWeightsRequest>};
  return Checked([&] { return kParsers.at(static_cast<size_t>(rpc))(envelope); });
}

}  // namespace quantd::wire
