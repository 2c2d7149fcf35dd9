#include "client/resident.h"

#include "client/vector_sink.h"
#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

// A matmul with more input and output than this goes over the connections for bulk work.
constexpr size_t kSmallBytes = 1 << 20;
// Each miss after an upload means that someone dropped the weights in between.
constexpr int kMostMisses = 8;

// `run` takes the segment and its payload.
template <class Run>
absl::StatusOr<Outcome> PutWith(const PutWeightsOp& op, Source& source, Sink& sink,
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
  QUANTD_ASSIGN_OR_RETURN(const auto lock, LockFor(weights.uploading, call));
  if (weights.uploads != seen && !insist) return absl::OkStatus();
  const CallOptions quiet{.deadline = call.deadline, .stop = call.stop, .tick = call.tick};
  const auto run = [&](Segment& segment, Payload& payload) {
    return exchange.Run(segment, payload, quiet, false);
  };
  MemorySource source(weights.inputs);
  VectorSink sink;
  QUANTD_ASSIGN_OR_RETURN(const Outcome put, PutWith({weights.info}, source, sink, quiet, run));
  weights.handles.Set(put.handle);
  weights.out_of_reach = false;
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
  if (weights.out_of_reach) payload.ShareNoGpu();
  const bool on_gpu =
      payload.may_share_gpu() &&
      connection.sharing().Find(segment, payload, call).value_or(nullptr) != nullptr;
  const bool bulk = !on_gpu && x.data.size() + y.size() > kSmallBytes;

  Outcome outcome;
  const auto attempt = [&](Exchange& exchange) -> absl::Status {
    for (int misses = 0; misses < kMostMisses; ++misses) {
      const int64_t seen = weights.uploads;
      QUANTD_ASSIGN_OR_RETURN(outcome, connection.Carry(exchange, segment, payload, call, false));
      if (!outcome.weights_missing) return absl::OkStatus();
      QUANTD_RETURN_IF_ERROR(PutAgain(weights, seen, misses > 0, exchange, call));
      segment.request.op = OpFor(weights, x.info, options);
    }
    return absl::NotFoundError("the server lost the weights as often as they were put");
  };
  QUANTD_RETURN_IF_ERROR(connection.WithStream(MatmulOp::kRpc, call, bulk, attempt));
  if (on_gpu && !payload.may_share_gpu()) weights.out_of_reach = true;
  return std::move(outcome.summary);
}

}  // namespace

absl::StatusOr<Outcome> Put(Connection& connection, const PutWeightsOp& op, Source& source,
                            Sink& sink, const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  return PutWith(op, source, sink, call, [&](Segment& segment, Payload& payload) {
    return connection.Run(segment, payload, call);
  });
}

absl::StatusOr<Signature> SignatureFor(const Resident& weights, const TensorInfo& x,
                                       const ResidentMatmulOptions& options) {
  return Checked(
      [&] { return ops::Describe(weights.info, OpFor(weights, x, options)).signature(); });
}

const Part& ResultPart(const Signature& signature) {
  return ops::PartNamed(signature.outputs, "y");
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
      !call.metadata.empty() || call.cuda_stream || call.tick) {
    return Send(connection, weights, signature, x, y, options, call);
  }
  const Merger::Matmul own{&connection, x, result.tensor.dtype, y, call.deadline};
  return weights.merger.Run(own, [&](const Merger::Matmul& matmul) -> absl::StatusOr<Summary> {
    if (&matmul == &own) return Send(connection, weights, signature, x, y, options, call);
    QUANTD_ASSIGN_OR_RETURN(const Signature joint, SignatureFor(weights, matmul.x.info, options));
    return Send(connection, weights, joint, matmul.x, matmul.y, options, {matmul.deadline});
  });
}

}  // namespace quantd::client
