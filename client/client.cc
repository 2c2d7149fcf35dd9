#include "quantd/client.h"

#include "client/channel.h"
#include "client/transfer.h"
#include "common/status.h"
#include "quantd/v1/quantizer.grpc.pb.h"

namespace quantd {
namespace {

// Collects output in vectors, which are filled as they grow and so never cleared first.
class VectorSink : public Sink {
 public:
  absl::Status Open(const Part& part) override {
    try {
      parts[part.name].reserve(part.bytes());
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "no memory for the ", part.bytes(), " bytes of part '", part.name, "'; use Client::Run"));
    }
    last = part.tensor;
    return absl::OkStatus();
  }

  absl::Status Write(const Part& part, int64_t /*offset*/, ByteView bytes) override {
    std::vector<uint8_t>& data = parts.at(part.name);
    data.insert(data.end(), bytes.begin(), bytes.end());
    return absl::OkStatus();
  }

  std::map<std::string, std::vector<uint8_t>> parts;
  TensorInfo last;
};

absl::StatusOr<Tensor> RunForTensor(const Client& client, const Operation& operation,
                                    std::map<std::string, ByteView> inputs,
                                    const CallOptions& call) {
  MemorySource source(std::move(inputs));
  VectorSink sink;
  QUANTD_RETURN_IF_ERROR(client.Run(operation, source, sink, call).status());
  return Tensor{sink.last, std::move(sink.parts.begin()->second)};
}

}  // namespace

struct Client::Connection {
  std::string address;
  std::shared_ptr<grpc::Channel> channel;

  // gRPC does not always say whom it could not reach.
  absl::Status Explain(const absl::Status& status) const {
    return absl::IsUnavailable(status) ? Annotate(status, "server " + address) : status;
  }
};

absl::StatusOr<Scheme> ParseScheme(absl::string_view spec) {
  return Checked([&] { return format::ParseSpec({spec.data(), spec.size()}); });
}

absl::StatusOr<Signature> Describe(const Operation& operation) {
  return Checked([&] { return format::Describe(operation); });
}

QuantizedTensor::operator QuantizedView() const { return {info, {parts.begin(), parts.end()}}; }

absl::StatusOr<Client> Client::Create(const ClientOptions& options) {
  QUANTD_ASSIGN_OR_RETURN(auto channel, client::OpenChannel(options.address));
  return Client(std::make_shared<Connection>(Connection{options.address, std::move(channel)}));
}

absl::StatusOr<ServerInfo> Client::GetInfo(const CallOptions& call) const {
  client::CallContext context(call);
  v1::GetInfoResponse reply;
  QUANTD_RETURN_IF_ERROR(connection_->Explain(client::FromGrpc(
      v1::Quantizer::NewStub(connection_->channel)->GetInfo(context.get(), {}, &reply))));

  ServerInfo info{reply.version(), {}, {reply.schemes().begin(), reply.schemes().end()}, {}};
  for (const v1::DeviceInfo& device : reply.devices()) {
    info.devices.push_back({device.id(), device.description(),
                            static_cast<int64_t>(device.memory_limit_bytes()),
                            static_cast<int64_t>(device.memory_used_bytes())});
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
  const QuantizeOp op{{scheme, tensor.info}};
  MemorySource source({{"values", tensor.data}});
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
  MatmulOp op{weights.info, x.info, options.transpose, std::nullopt, options.output};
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
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(operation));
  for (const Part& part : signature.inputs) QUANTD_RETURN_IF_ERROR(source.Open(part));
  for (const Part& part : signature.outputs) QUANTD_RETURN_IF_ERROR(sink.Open(part));
  auto summary = client::Transfer(connection_->channel, operation, signature, source, sink, call);
  if (!summary.ok()) return connection_->Explain(summary.status());
  return summary;
}

}  // namespace quantd
