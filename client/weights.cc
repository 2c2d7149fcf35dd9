// Client's calls on resident weights.
#include <set>

#include "client/connection.h"
#include "client/merger.h"
#include "client/vector_sink.h"
#include "common/mutex.h"
#include "common/status.h"
#include "quantd/v1/quantizer.grpc.pb.h"

namespace quantd {
namespace client {

// The handle that a server last gave for some weights. Thread-safe.
class Handles {
 public:
  // It lasts as long as this does, whatever is set later.
  const std::string& latest() const { return *latest_; }
  void Set(const std::string& handle) {
    const Lock lock(mutex_);
    latest_ = &*all_.insert(handle).first;
  }

 private:
  Mutex mutex_;
  std::set<std::string> all_ ABSL_GUARDED_BY(mutex_);
  std::atomic<const std::string*> latest_ = nullptr;
};

struct Resident {
  WeightsInfo info;
  QuantizedTensor tensor;
  std::vector<uint8_t> bias;
  Handles handles;
  // Held during an upload, so that callers who miss together do not all send the weights.
  std::timed_mutex uploading;
  std::atomic<int64_t> uploads = 0;
  Merger merger;

  MemorySource NewSource() const {
    QuantizedView view = tensor;
    view.parts["bias"] = bias;
    return MemorySource(std::move(view.parts));
  }
};

namespace {

// A matmul with more input and output than this goes over the connections for bulk work.
constexpr size_t kSmallBytes = 1 << 20;
// Each miss after an upload means that someone dropped the weights in between.
constexpr int kMostMisses = 8;

std::shared_ptr<Resident> NewResident(QuantizedTensor tensor, const WeightsOptions& options) {
  auto resident = std::make_shared<Resident>();
  resident->info = {tensor.info, options.transpose};
  resident->tensor = std::move(tensor);
  if (options.bias) {
    resident->info.bias = options.bias->info.dtype;
    resident->bias.assign(options.bias->data.begin(), options.bias->data.end());
  }
  return resident;
}

// `run` takes the segment and its payload.
template <class Run>
absl::StatusOr<Outcome> Put(const PutWeightsOp& op, Source& source, Sink& sink,
                            const CallOptions& call, const Run& run) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          Checked([&] { return ops::WireSignature(op); }));
  Payload payload(signature, source, sink, call);
  QUANTD_RETURN_IF_ERROR(payload.Open());
  Segment segment = payload.Whole({op});
  return run(segment, payload);
}

// On the stream that missed them, and so on the same replica. `seen` is the count of uploads from
// before that miss. Unless `insist`, another caller's upload since then is given its chance first.
absl::Status PutAgain(Resident& weights, int64_t seen, bool insist, Exchange& exchange,
                      const CallOptions& call) {
  std::unique_lock lock(weights.uploading, std::defer_lock);
  while (!lock.try_lock_for(std::chrono::milliseconds(10))) {
    QUANTD_RETURN_IF_ERROR(CheckWanted(call));
  }
  if (weights.uploads != seen && !insist) return absl::OkStatus();
  const CallOptions quiet{call.deadline, call.stop};
  const auto run = [&](Segment& segment, Payload& payload) {
    return exchange.Run(segment, payload, quiet, false);
  };
  MemorySource source = weights.NewSource();
  VectorSink sink;
  QUANTD_ASSIGN_OR_RETURN(const Outcome put, Put({weights.info}, source, sink, quiet, run));
  weights.handles.Set(put.handle);
  ++weights.uploads;
  return absl::OkStatus();
}

ResidentMatmulOp OpFor(const Resident& weights, const TensorInfo& x,
                       const ResidentMatmulOptions& options) {
  return {.handle = weights.handles.latest(),
          .x = x,
          .bias = options.bias ? std::optional(options.bias->info.dtype) : std::nullopt,
          .output = options.output,
          .reproducible = options.reproducible,
          .report_missing = true};
}

absl::StatusOr<Signature> SignatureFor(const Resident& weights, const TensorInfo& x,
                                       const ResidentMatmulOptions& options) {
  return Checked(
      [&] { return ops::Describe(weights.info, OpFor(weights, x, options)).signature(); });
}

const Part& ResultPart(const Signature& signature) {
  return ops::PartNamed(signature.outputs, "y");
}

absl::StatusOr<Summary> Send(Connection& connection, Resident& weights, const Signature& signature,
                             const TensorView& x, MutableByteView y,
                             const ResidentMatmulOptions& options, const CallOptions& call) {
  MemorySink sink({{"y", y}});
  std::map<std::string, ByteView> inputs = {{"x", x.data}};
  if (x.info.dtype == DType::kI8) inputs["x_stats"] = options.x_stats;
  if (options.bias) inputs["bias"] = options.bias->data;
  MemorySource source(std::move(inputs));
  Payload payload(signature, source, sink, call);
  QUANTD_RETURN_IF_ERROR(payload.Open());
  Segment segment = payload.Whole({OpFor(weights, x.info, options)});
  const bool bulk = x.data.size() + y.size() > kSmallBytes;

  Outcome outcome;
  const auto attempt = [&](Exchange& exchange) -> absl::Status {
    QUANTD_RETURN_IF_ERROR(connection.FindShared(segment, payload, call));
    for (int misses = 0; misses < kMostMisses; ++misses) {
      const int64_t seen = weights.uploads;
      QUANTD_ASSIGN_OR_RETURN(outcome, exchange.Run(segment, payload, call, false));
      if (!outcome.weights_missing) return absl::OkStatus();
      QUANTD_RETURN_IF_ERROR(PutAgain(weights, seen, misses > 0, exchange, call));
      segment.request.op = OpFor(weights, x.info, options);
    }
    return absl::NotFoundError("the server lost the weights as often as they were put");
  };
  QUANTD_RETURN_IF_ERROR(connection.WithMatmulStream(call, bulk, attempt));
  return std::move(outcome.summary);
}

absl::StatusOr<Summary> Multiply(Connection& connection, Resident& weights,
                                 const Signature& signature, const TensorView& x, MutableByteView y,
                                 const ResidentMatmulOptions& options, const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  // Rows that stand alone, in buffers of the right size, and a call with nothing of its own.
  const int64_t x_bytes = ops::PartNamed(signature.inputs, "x").bytes();
  const Part& result = ResultPart(signature);
  if (options.reproducible || signature.whole || signature.inputs.size() > 1 || x_bytes == 0 ||
      x_bytes != std::ssize(x.data) || result.bytes() != std::ssize(y) ||
      x.data.size() + y.size() > kSmallBytes || call.stop.stop_possible() || call.progress ||
      !call.metadata.empty()) {
    return Send(connection, weights, signature, x, y, options, call);
  }
  const Merger::Matmul own{&connection, x, result.tensor.dtype, y, call.deadline};
  return weights.merger.Run(own, [&](const Merger::Matmul& matmul) -> absl::StatusOr<Summary> {
    if (&matmul == &own) return Send(connection, weights, signature, x, y, options, call);
    QUANTD_ASSIGN_OR_RETURN(const Signature joint, SignatureFor(weights, matmul.x.info, options));
    return Send(connection, weights, joint, matmul.x, matmul.y, options, {matmul.deadline});
  });
}

}  // namespace
}  // namespace client

const std::string& Weights::handle() const { return resident_->handles.latest(); }

const QuantizedTensor& Weights::tensor() const { return resident_->tensor; }

absl::StatusOr<TensorInfo> Weights::ResultOf(const TensorInfo& x,
                                             const ResidentMatmulOptions& options) const {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, client::SignatureFor(*resident_, x, options));
  return client::ResultPart(signature).tensor;
}

absl::StatusOr<Weights> Client::PutWeights(QuantizedTensor weights, const WeightsOptions& options,
                                           const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  auto resident = client::NewResident(std::move(weights), options);
  const auto run = [&](auto& segment, auto& payload) {
    return connection_->Run(segment, payload, call);
  };
  MemorySource source = resident->NewSource();
  client::VectorSink sink;
  QUANTD_ASSIGN_OR_RETURN(const client::Outcome outcome,
                          client::Put({resident->info}, source, sink, call, run));
  resident->handles.Set(outcome.handle);
  return Weights(std::move(resident));
}

absl::StatusOr<Weights> Client::PutWeights(const TensorView& values, const Scheme& scheme,
                                           const WeightsOptions& options,
                                           const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  auto resident = client::NewResident({{scheme, values.info}, {}}, options);
  const auto run = [&](auto& segment, auto& payload) {
    return connection_->Run(segment, payload, call);
  };
  MemorySource source({{"values", values.data}, {"bias", resident->bias}});
  client::VectorSink sink;
  QUANTD_ASSIGN_OR_RETURN(const client::Outcome outcome,
                          client::Put({resident->info, true, true}, source, sink, call, run));
  resident->tensor.parts = std::move(sink.parts);
  resident->handles.Set(outcome.handle);
  return Weights(std::move(resident));
}

absl::StatusOr<bool> Client::DropWeights(const Weights& weights, const CallOptions& call) const {
  const client::InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  v1::DropWeightsRequest request;
  v1::DropWeightsResponse reply;
  request.set_handle(weights.handle());
  QUANTD_RETURN_IF_ERROR(connection_->Unary(call, [&](const auto& channel, auto& context) {
    return v1::Quantizer::NewStub(channel)->DropWeights(&context, request, &reply);
  }));
  return reply.found();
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
