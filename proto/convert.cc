#include "proto/convert.h"

#include <memory>
#include <string>

#include "common/status.h"
#include "kernels/format/fields.h"
#include "kernels/method/inputs.h"

namespace quantd::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A scheme's or an operation's fields have the same names as its message's, so reflection pairs
// them, and a new one needs no code here. A message's enum is the scheme's plus one, since 0 is
// "not set".

const FieldDescriptor* FieldNamed(const Message& message, std::string_view name) {
  return message.GetDescriptor()->FindFieldByName(std::string(name));
}

template <class T>
T& Mutable(Message& message, std::string_view name) {
  return static_cast<T&>(
      *message.GetReflection()->MutableMessage(&message, FieldNamed(message, name)));
}

template <class T>
const T& Get(const Message& message, std::string_view name) {
  return static_cast<const T&>(
      message.GetReflection()->GetMessage(message, FieldNamed(message, name)));
}

bool Has(const Message& message, std::string_view name) {
  return message.GetReflection()->HasField(message, FieldNamed(message, name));
}

void ToProto(const QuantizedInfo& info, v1::QuantizedInfo& out);
TensorInfo TensorOf(const v1::TensorInfo& message, const std::string& field);
QuantizedInfo InfoOf(const v1::QuantizedInfo& message, const std::string& field);
Method MethodOf(const v1::Method& message);

struct FieldWriter {
  Message& message;

  template <class T>
  void operator()(std::string_view name, const T& value) const {
    const auto* field = FieldNamed(message, name);
    const auto* reflection = message.GetReflection();
    if constexpr (std::is_same_v<T, QuantizedInfo>) {
      ToProto(value, Mutable<v1::QuantizedInfo>(message, name));
    } else if constexpr (std::is_same_v<T, TensorInfo>) {
      wire::ToProto(value, Mutable<v1::TensorInfo>(message, name));
    } else if constexpr (std::is_same_v<T, Method>) {
      if (value == Method()) return;
      const FieldWriter write{Mutable<Message>(Mutable<Message>(message, name), Name(value))};
      std::visit([&](auto method) { method.Fields(write); }, value);
    } else if constexpr (std::is_same_v<T, int64_t>) {
      reflection->SetInt64(&message, field, value);
    } else if constexpr (std::is_same_v<T, int>) {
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
    if constexpr (std::is_same_v<T, QuantizedInfo>) {
      value = InfoOf(Get<v1::QuantizedInfo>(message, name), std::string(name));
    } else if constexpr (std::is_same_v<T, TensorInfo>) {
      value = TensorOf(Get<v1::TensorInfo>(message, name), std::string(name));
    } else if constexpr (std::is_same_v<T, std::vector<float>>) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        value.push_back(reflection->GetRepeatedFloat(message, field, i));
      }
    } else if (!reflection->HasField(message, field)) {
      return;
    } else if constexpr (std::is_same_v<T, Method>) {
      value = MethodOf(Get<v1::Method>(message, name));
    } else if constexpr (std::is_same_v<T, int64_t>) {
      value = reflection->GetInt64(message, field);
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
  const FieldWriter write{Mutable<Message>(*out.mutable_scheme(), Name(info.scheme))};
  std::visit([&](const auto& scheme) { format::VisitStatedFields(scheme, write); }, info.scheme);
}

// The one of `all` that a message's oneof names.
template <class Choice, class Wire>
Choice ChoiceOf(const Wire& message, std::span<const Choice> all, std::string_view what) {
  const auto* chosen = Wire::GetDescriptor()->FindFieldByNumber(message.kind_case());
  for (const Choice& known : all) {
    if (chosen == nullptr || Name(known) != chosen->name()) continue;
    const Message& params = Wire::GetReflection()->GetMessage(message, chosen);
    // To ignore a parameter would be to give other bytes than the caller asked for.
    Require(params.GetReflection()->GetUnknownFields(params).empty(), what, ": ", Name(known),
            " has a parameter that this server does not know");
    Choice choice = known;
    std::visit([&](auto& target) { target.Fields(FieldReader{params}); }, choice);
    return choice;
  }
  Reject(what, " is not set, or is one that this server does not know");
}

Method MethodOf(const v1::Method& message) {
  return ChoiceOf(message, method::AllMethods(), "method");
}

TensorInfo TensorOf(const v1::TensorInfo& message, const std::string& field) {
  return {TypeOf(message.dtype(), field + ".dtype"),
          Shape(message.shape().begin(), message.shape().end())};
}

QuantizedInfo InfoOf(const v1::QuantizedInfo& message, const std::string& field) {
  return {ChoiceOf<Scheme>(message.scheme(), format::AllSchemes(), "scheme"),
          TensorOf(message.tensor(), field + ".tensor")};
}

v1::DataType NumberOf(std::optional<DType> dtype) {
  return dtype ? static_cast<v1::DataType>(*dtype) : v1::DATA_TYPE_UNSPECIFIED;
}

std::optional<DType> OptionalType(int number, std::string_view field) {
  return number == v1::DATA_TYPE_UNSPECIFIED ? std::nullopt : std::optional(TypeOf(number, field));
}

const google::protobuf::ServiceDescriptor& Service() {
  return *v1::Response::descriptor()->file()->FindServiceByName("Quantizer");
}

std::unique_ptr<Message> NewRequest(Rpc rpc) {
  const auto* type = Service().FindMethodByName(std::string(rpc))->input_type();
  return std::unique_ptr<Message>(
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

// The one of Operation's alternatives, from kIndex on, that has this RPC.
template <size_t kIndex = 0>
Operation OperationOf(Rpc rpc, const Message& header) {
  std::variant_alternative_t<kIndex, Operation> op;
  if constexpr (kIndex + 1 < std::variant_size_v<Operation>) {
    if (rpc != op.kRpc) return OperationOf<kIndex + 1>(rpc, header);
  }
  op.Fields(FieldReader{header});
  return op;
}

Request RequestOf(const v1::PutWeightsHeader& header) {
  return {PutWeightsOp{
      {InfoOf(header.weights(), "weights"), !header.has_transpose() || header.transpose(),
       OptionalType(header.bias(), "bias")},
      header.quantize(),
      header.return_parts(),
      header.has_method() ? MethodOf(header.method()) : Method()}};
}

Request RequestOf(const v1::MatmulHeader& header) {
  if (header.handle().empty()) return {OperationOf(MatmulOp::kRpc, header)};
  Require(!header.has_weights() && !header.has_transpose(),
          "handle is set, so weights and transpose must not be: PutWeights gave those");
  return {ResidentMatmulOp{
      header.handle(), TensorOf(header.x(), "x"), OptionalType(header.bias(), "bias"),
      OptionalType(header.output(), "output"), header.reproducible(), header.report_missing(),
      OptionalType(header.activations(), "activations")}};
}

Request RequestOf(const v1::BlockInfo& message) {
  const auto check_known = [](const Message& one) {
    Require(one.GetReflection()->GetUnknownFields(one).empty(),
            "put_block has a field that this server does not know");
  };
  check_known(message);
  check_known(message.experts());
  Require(v1::Activation_IsValid(message.activation()), "activation has the unknown value ",
          message.activation());
  BlockRecipe recipe;
  if (message.activation() != v1::ACTIVATION_UNSPECIFIED)
    recipe.activation = static_cast<Activation>(message.activation());
  if (const v1::ExpertRange& experts = message.experts(); message.has_experts())
    recipe.experts = {experts.first(), experts.count(), experts.total()};
  Require(message.layers_size() <= ops::kMaxProjections, "layers: there are ",
          message.layers_size(), "; the limit is ", ops::kMaxProjections);
  PutBlockOp op{{{}, recipe}};
  for (const v1::BlockLayer& layer : message.layers()) {
    check_known(layer);
    op.block.layers.push_back(
        {InfoOf(layer.weights(), "weights"), true, OptionalType(layer.bias(), "bias")});
  }
  return {op};
}

Request RequestOf(const v1::ApplyHeader& header) {
  Require(header.action() != v1::ApplyHeader::ACTION_UNSPECIFIED &&
              v1::ApplyHeader::Action_IsValid(header.action()),
          "action is not set, or is one that this server does not know");
  const auto action = static_cast<ApplyOp::Action>(header.action());
  return {ApplyOp{header.handle(), action, header.layer(),
                  action == ApplyOp::Action::kDequantize ? TensorInfo() : TensorOf(header.x(), "x"),
                  header.top_k(), OptionalType(header.output(), "output"), header.reproducible(),
                  header.report_missing()}};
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
    const ops::Origin origin{{options.origin().shape().begin(), options.origin().shape().end()},
                             options.origin().first_element()};
    Require(origin.first_element >= 0 && origin.first_element < Elements(origin.shape),
            "options.origin.first_element is ", origin.first_element, ", which is outside shape ",
            ToString(origin.shape));
    request.origin = origin;
  }
  Require(options.timeout_seconds() >= 0, "options.timeout_seconds is ", options.timeout_seconds());
  if (options.timeout_seconds() > 0) request.timeout = absl::Seconds(options.timeout_seconds());
}

void ToProto(const PutWeightsOp& op, v1::PutWeightsHeader& header) {
  ToProto(op.weights.quantized, *header.mutable_weights());
  header.set_transpose(op.weights.transpose);
  header.set_bias(NumberOf(op.weights.bias));
  header.set_quantize(op.quantize);
  header.set_return_parts(op.return_parts);
  FieldWriter{header}("method", op.method);
}

void ToProto(const ResidentMatmulOp& op, v1::MatmulHeader& header) {
  header.set_handle(op.handle);
  wire::ToProto(op.x, *header.mutable_x());
  header.set_bias(NumberOf(op.bias));
  header.set_output(NumberOf(op.output));
  header.set_reproducible(op.reproducible);
  header.set_report_missing(op.report_missing);
  header.set_activations(NumberOf(op.activations));
}

void ToProto(const PutBlockOp& op, v1::BlockInfo& message) {
  for (const WeightsInfo& layer : op.block.layers) {
    v1::BlockLayer& entry = *message.add_layers();
    ToProto(layer.quantized, *entry.mutable_weights());
    entry.set_bias(NumberOf(layer.bias));
  }
  const auto [activation, experts] = op.block.recipe.value_or(BlockRecipe());
  if (activation) message.set_activation(static_cast<v1::Activation>(*activation));
  if (!experts) return;
  message.mutable_experts()->set_first(experts->first);
  message.mutable_experts()->set_count(experts->count);
  message.mutable_experts()->set_total(experts->total);
}

void ToProto(const ApplyOp& op, v1::ApplyHeader& header) {
  header.set_handle(op.handle);
  header.set_action(static_cast<v1::ApplyHeader::Action>(op.action));
  header.set_layer(op.layer);
  wire::ToProto(op.x, *header.mutable_x());
  header.set_top_k(op.top_k);
  header.set_output(NumberOf(op.output));
  header.set_reproducible(op.reproducible);
  header.set_report_missing(op.report_missing);
}

// `Op` is that of the message's `header`.
template <class Wire, class Op>
std::string SerializeAs(const Request& request) {
  Wire message;
  if (const auto* op = std::get_if<Op>(&request.op)) {
    ToProto(*op, *message.mutable_header());
  } else if (const auto* put = std::get_if<PutWeightsOp>(&request.op)) {
    if constexpr (requires { message.put(); }) ToProto(*put, *message.mutable_put());
  } else if constexpr (requires { message.put_block(); }) {
    if (const auto* matmul = std::get_if<ResidentMatmulOp>(&request.op)) {
      ToProto(*matmul, *message.mutable_matmul());
    } else {
      ToProto(std::get<PutBlockOp>(request.op), *message.mutable_put_block());
    }
  }
  WriteOptions(request, *message.mutable_options());
  return message.SerializeAsString();
}

void ReadMessage(const std::string& envelope, Message& message) {
  Require(message.ParseFromString(envelope), "header is not valid Protocol Buffers");
}

std::optional<Request> WithOptions(std::optional<Request> request, bool has_options,
                                   const v1::OperationOptions& options) {
  Require(request || !has_options, "options is set in a message that has no header");
  if (request) ReadOptions(options, *request);
  return request;
}

// The RPCs of resident weights are read without reflection, which would slow a small matmul.
template <class Wire>
std::optional<Request> ParseAs(const std::string& envelope) {
  Wire message;
  ReadMessage(envelope, message);
  std::optional<Request> request;
  if (message.has_header()) request = RequestOf(message.header());
  if constexpr (requires { message.put(); }) {
    Require(!message.has_put() || !request, "header and put are both set");
    if (message.has_put()) request = RequestOf(message.put());
  }
  if constexpr (requires { message.put_block(); }) {
    Require(!message.has_put_block() || !request, "put_block is set beside header or put");
    if (message.has_put_block()) request = RequestOf(message.put_block());
    Require(!message.has_matmul() || !request, "matmul is set beside header, put or put_block");
    if (message.has_matmul()) request = RequestOf(message.matmul());
  }
  return WithOptions(std::move(request), message.has_options(), message.options());
}

std::optional<Request> ParseOperation(Rpc rpc, const std::string& envelope) {
  const std::unique_ptr<Message> message = NewRequest(rpc);
  ReadMessage(envelope, *message);
  std::optional<Request> request;
  if (Has(*message, "header")) request = {OperationOf(rpc, Get<Message>(*message, "header"))};
  return WithOptions(std::move(request), Has(*message, "options"),
                     Get<v1::OperationOptions>(*message, "options"));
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

const std::vector<StreamingRpc>& StreamingRpcs() {
  static const std::vector<StreamingRpc> kRpcs = [] {
    std::vector<StreamingRpc> rpcs;
    for (int i = 0; i < Service().method_count(); ++i) {
      if (Service().method(i)->client_streaming()) rpcs.push_back({Service().method(i)->name(), i});
    }
    return rpcs;
  }();
  return kRpcs;
}

Rpc RpcFor(const Request& request) {
  if (const auto* operation = std::get_if<Operation>(&request.op)) {
    return std::visit([](const auto& op) { return op.kRpc; }, *operation);
  }
  if (std::holds_alternative<ApplyOp>(request.op)) return ApplyOp::kRpc;
  return std::holds_alternative<ResidentMatmulOp>(request.op) ? MatmulOp::kRpc : PutWeightsOp::kRpc;
}

std::string Serialize(Rpc rpc, const Request& request) {
  if (const auto* operation = std::get_if<Operation>(&request.op)) {
    const std::unique_ptr<Message> message = NewRequest(rpc);
    const FieldWriter write{Mutable<Message>(*message, "header")};
    std::visit([&](auto op) { op.Fields(write); }, *operation);
    WriteOptions(request, Mutable<v1::OperationOptions>(*message, "options"));
    return message->SerializeAsString();
  }
  if (rpc == PutWeightsOp::kRpc) return SerializeAs<v1::PutWeightsRequest, PutWeightsOp>(request);
  if (rpc == ApplyOp::kRpc) return SerializeAs<v1::ApplyRequest, ApplyOp>(request);
  return SerializeAs<v1::MatmulRequest, ResidentMatmulOp>(request);
}

absl::StatusOr<std::optional<Request>> Parse(Rpc rpc, const std::string& envelope) {
  if (envelope.empty()) return std::nullopt;
  return Checked([&] {
    if (rpc == MatmulOp::kRpc) return ParseAs<v1::MatmulRequest>(envelope);
    if (rpc == PutWeightsOp::kRpc) return ParseAs<v1::PutWeightsRequest>(envelope);
    if (rpc == ApplyOp::kRpc) return ParseAs<v1::ApplyRequest>(envelope);
    return ParseOperation(rpc, envelope);
  });
}

}  // namespace quantd::wire
