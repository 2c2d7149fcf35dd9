#include "quantd/client.h"

#include "client/stripes.h"
#include "client/vector_sink.h"
#include "common/status.h"

namespace quantd {
namespace {

using client::VectorSink;

absl::StatusOr<Tensor> RunForTensor(const Client& client, const Operation& operation,
                                    std::map<std::string, ByteView> inputs,
                                    const CallOptions& call) {
  MemorySource source(std::move(inputs));
  VectorSink sink;
  QUANTD_RETURN_IF_ERROR(client.Run(operation, source, sink, call).status());
  return Tensor{sink.last, std::move(sink.parts.begin()->second)};
}

}  // namespace

absl::StatusOr<Scheme> ParseScheme(absl::string_view spec) {
  return Checked([&] { return format::ParseSpec({spec.data(), spec.size()}); });
}

absl::StatusOr<Signature> Describe(const Operation& operation) {
  return Checked([&] { return format::Describe(operation); });
}

QuantizedTensor::operator QuantizedView() const { return {info, {parts.begin(), parts.end()}}; }

absl::StatusOr<Client> Client::Create(const ClientOptions& options) {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  QUANTD_ASSIGN_OR_RETURN(auto connection, client::Connection::Create(options));
  return Client(std::move(connection));
}

absl::StatusOr<ServerInfo> Client::GetInfo(const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  v1::GetInfoResponse reply;
  QUANTD_RETURN_IF_ERROR(connection_->Unary("GetInfo", v1::GetInfoRequest(), reply, call));

  ServerInfo info{reply.version(), {}, {reply.schemes().begin(), reply.schemes().end()}, {}};
  info.methods = {reply.methods().begin(), reply.methods().end()};
  info.blocks = {reply.blocks().begin(), reply.blocks().end()};
  for (const v1::DeviceInfo& device : reply.devices()) {
    info.devices.push_back(
        {device.id(), device.description(), static_cast<int64_t>(device.memory_limit_bytes()),
         static_cast<int64_t>(device.memory_used_bytes()),
         static_cast<int64_t>(device.weights_limit_bytes()),
         static_cast<int64_t>(device.weights_used_bytes()), !device.out_of_service()});
  }
  const auto* reflection = v1::Limits::GetReflection();
  for (int i = 0; i < v1::Limits::GetDescriptor()->field_count(); ++i) {
    const auto* field = v1::Limits::GetDescriptor()->field(i);
    info.limits[std::string(field->name())] =
        field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_UINT32
            ? reflection->GetUInt32(reply.limits(), field)
            : static_cast<int64_t>(reflection->GetUInt64(reply.limits(), field));
  }
  return info;
}

absl::StatusOr<QuantizedTensor> Client::Quantize(const TensorView& tensor, const Scheme& scheme,
                                                 const CallOptions& call) const {
  return QuantizeWith(tensor, scheme, {}, call);
}

absl::StatusOr<QuantizedTensor> Client::QuantizeWith(const TensorView& tensor, const Scheme& scheme,
                                                     const MethodView& method,
                                                     const CallOptions& call) const {
  const QuantizeOp op{{scheme, tensor.info}, method.method};
  MemorySource source(client::InputsFor(tensor, method));
  VectorSink sink;
  QUANTD_RETURN_IF_ERROR(Run(op, source, sink, call).status());
  return QuantizedTensor{op.info, std::move(sink.parts)};
}

absl::StatusOr<Tensor> Client::Dequantize(const QuantizedView& tensor,
                                          const CallOptions& call) const {
  return RunForTensor(*this, DequantizeOp{tensor.info}, tensor.parts, call);
}

absl::StatusOr<Tensor> Client::Matmul(const QuantizedView& weights, const TensorView& x,
                                      const MatmulOptions& options, const CallOptions& call) const {
  MatmulOp op{weights.info, x.info,         options.transpose,
              std::nullopt, options.output, options.activations};
  std::map<std::string, ByteView> inputs = weights.parts;
  inputs["x"] = x.data;
  inputs["x_stats"] = options.x_stats;
  if (options.bias) {
    op.bias = options.bias->info.dtype;
    inputs["bias"] = options.bias->data;
  }
  return RunForTensor(*this, op, std::move(inputs), call);
}

absl::StatusOr<Summary> Client::Run(const Operation& operation, Source& source, Sink& sink,
                                    const CallOptions& call) const {
  return client::RunOperation(*connection_, operation, source, sink, call);
}

absl::StatusOr<SharedBuffer> Client::AllocateShared(int64_t bytes, const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  QUANTD_ASSIGN_OR_RETURN(auto region, connection_->Share(bytes, call));
  return SharedBuffer(std::move(region));
}

absl::Status Client::ShareDeviceMemory(const void* address, const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  return connection_->ShareDeviceMemory(address, call);
}

void Client::UnshareDeviceMemory() const {
  const client::InCall in_call;
  if (in_call.status().ok()) connection_->sharing().TakeBackDeviceMemory();
}

MutableByteView SharedBuffer::bytes() const { return region_->bytes(); }

}  // namespace quantd
