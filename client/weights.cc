// Client's calls on resident weights.
#include "client/resident.h"
#include "client/vector_sink.h"
#include "common/status.h"

namespace quantd {
namespace {

using client::Resident;

absl::StatusOr<std::shared_ptr<Resident>> NewResident(const QuantizedInfo& info,
                                                      const WeightsOptions& options,
                                                      const CallOptions& call) {
  auto resident = std::make_shared<Resident>();
  resident->info = {{{info, options.transpose}}};
  resident->tensor.info = info;
  if (!options.bias) return resident;
  resident->info.layers[0].bias = options.bias->info.dtype;
  const ByteView bias = options.bias->data;
  resident->bias.resize(bias.size());
  resident->inputs["bias"] = resident->bias;
  if (const auto on_gpu = call.cuda_stream ? client::gpu::Find(bias.data()) : std::nullopt) {
    QUANTD_RETURN_IF_ERROR(
        client::gpu::Copy(resident->bias.data(), bias.data(), bias.size(), *on_gpu, call));
  } else {
    std::ranges::copy(bias, resident->bias.begin());
  }
  return resident;
}

void KeepParts(Resident& resident, std::map<std::string, std::vector<uint8_t>> parts) {
  resident.tensor.parts = std::move(parts);
  resident.inputs.insert(resident.tensor.parts.begin(), resident.tensor.parts.end());
}

}  // namespace

const std::string& Weights::handle() const { return resident_->handles.latest(); }

const QuantizedTensor& Weights::tensor() const { return resident_->tensor; }

absl::StatusOr<TensorInfo> Weights::ResultOf(const TensorInfo& x,
                                             const ResidentMatmulOptions& options) const {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, client::SignatureFor(*resident_, x, options));
  return client::ResultPart(signature).tensor;
}

absl::StatusOr<Weights> Client::PutWeights(QuantizedTensor weights, const WeightsOptions& options,
                                           const CallOptions& call) const {
  QUANTD_ASSIGN_OR_RETURN(auto resident, NewResident(weights.info, options, call));
  KeepParts(*resident, std::move(weights.parts));
  MemorySource source(resident->inputs);
  client::VectorSink sink;
  const PutWeightsOp put{.weights = resident->info.layers[0], .method = options.method.method};
  QUANTD_ASSIGN_OR_RETURN(const client::Outcome outcome,
                          client::Put(*connection_, put, source, sink, call));
  resident->handles.Set(outcome.handle);
  return Weights(std::move(resident));
}

absl::StatusOr<Weights> Client::PutWeights(const TensorView& values, const Scheme& scheme,
                                           const WeightsOptions& options,
                                           const CallOptions& call) const {
  QUANTD_ASSIGN_OR_RETURN(auto resident, NewResident({scheme, values.info}, options, call));
  std::map<std::string, ByteView> inputs = client::InputsFor(values, options.method);
  inputs["bias"] = resident->bias;
  MemorySource source(std::move(inputs));
  client::VectorSink sink;
  QUANTD_ASSIGN_OR_RETURN(
      const client::Outcome outcome,
      client::Put(*connection_, {resident->info.layers[0], true, true, options.method.method},
                  source, sink, call));
  KeepParts(*resident, std::move(sink.parts));
  resident->handles.Set(outcome.handle);
  return Weights(std::move(resident));
}

absl::StatusOr<bool> Client::DropWeights(const Weights& weights, const CallOptions& call) const {
  return client::Drop(*connection_, *weights.resident_, call);
}

absl::StatusOr<Tensor> Client::Matmul(const Weights& weights, const TensorView& x,
                                      const ResidentMatmulOptions& options,
                                      const CallOptions& call) const {
  client::Resident& resident = *weights.resident_;
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          client::SignatureFor(resident, x.info, options));
  const Part& part = client::ResultPart(signature);
  client::VectorSink sink;
  QUANTD_RETURN_IF_ERROR(sink.Open(part));
  const MutableByteView y(sink.Receive(part, 0, part.bytes()), part.bytes());
  QUANTD_RETURN_IF_ERROR(
      client::Multiply(*connection_, resident, signature, x, y, options, call).status());
  return Tensor{part.tensor, std::move(sink.parts.at(part.name))};
}

absl::StatusOr<Summary> Client::MatmulInto(const Weights& weights, const TensorView& x,
                                           MutableByteView y, const ResidentMatmulOptions& options,
                                           const CallOptions& call) const {
  client::Resident& resident = *weights.resident_;
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          client::SignatureFor(resident, x.info, options));
  return client::Multiply(*connection_, resident, signature, x, y, options, call);
}

}  // namespace quantd
