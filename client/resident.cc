#include "client/resident.h"

#include "client/vector_sink.h"
#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

// An operation with more input and output than this goes over the connections for bulk work.
constexpr size_t kSmallBytes = 1 << 20;
// Each miss after an upload means that someone dropped the weights in between.
constexpr int kMostMisses = 8;

// `run` takes the segment and its payload.
template <class Op, class Run>
absl::StatusOr<Outcome> PutWith(const Op& op, Source& source, Sink& sink, const CallOptions& call,
                                const Run& run) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature,
                          Checked([&] { return ops::WireSignature(op); }));
  Payload payload(signature, source, sink, call);
  QUANTD_RETURN_IF_ERROR(payload.Open());
  Segment segment = payload.Whole({op});
  return run(segment, payload);
}

absl::Status Upload(Resident& resident, Exchange& exchange, const CallOptions& call) {
  const auto run = [&](Segment& segment, Payload& payload) {
    return exchange.Run(segment, payload, call, false);
  };
  MemorySource source(resident.inputs);
  VectorSink sink;
  const ResidentInfo& info = resident.info;
  QUANTD_ASSIGN_OR_RETURN(const Outcome put,
                          info.recipe
                              ? PutWith(PutBlockOp{info}, source, sink, call, run)
                              : PutWith(PutWeightsOp{info.layers[0]}, source, sink, call, run));
  // Its bytes may be those of a mapped file.
  if (const std::string& known = resident.handles.latest();
      info.recipe && !known.empty() && known != put.handle) {
    return absl::DataLossError("the block's bytes have changed since it was first put");
  }
  resident.handles.Set(put.handle);
  resident.out_of_reach = false;
  ++resident.uploads;
  return absl::OkStatus();
}

// On the stream that missed them, and so on the same replica. `seen` is the count of uploads from
// before that miss. Unless `insist`, another caller's upload since then is given its chance first.
absl::Status PutAgain(Resident& weights, int64_t seen, bool insist, Exchange& exchange,
                      const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const auto lock, LockFor(weights.uploading, call));
  if (weights.uploads != seen && !insist) return absl::OkStatus();
  return Upload(weights, exchange,
                {.deadline = call.deadline, .stop = call.stop, .tick = call.tick});
}

// An older server's refusal has no words.
absl::Status Worded(const absl::Status& status) {
  if (!absl::IsUnimplemented(status) || !status.message().empty()) return status;
  return absl::UnimplementedError("the server is too old for blocks and their layers");
}

ResidentMatmulOp OpFor(const TensorInfo& x, const ResidentMatmulOptions& options) {
  return {.handle = {},
          .x = x,
          .bias = options.bias ? std::optional(options.bias->info.dtype) : std::nullopt,
          .output = options.output,
          .reproducible = options.reproducible,
          .activations = options.activations};
}

template <class Op>
absl::StatusOr<Summary> Send(Connection& connection, Resident& weights, Op op,
                             const Signature& signature, std::map<std::string, ByteView> inputs,
                             std::map<std::string, MutableByteView> outputs,
                             const CallOptions& call) {
  size_t bytes = 0;
  for (const auto& input : inputs) bytes += input.second.size();
  for (const auto& output : outputs) bytes += output.second.size();
  MemorySource source(std::move(inputs));
  MemorySink sink(std::move(outputs));
  Payload payload(signature, source, sink, call);
  QUANTD_RETURN_IF_ERROR(payload.Open());
  op.report_missing = true;
  Segment segment = payload.Whole({std::move(op)});
  if (weights.out_of_reach) payload.ShareNoGpu();
  const bool on_gpu =
      payload.may_share_gpu() &&
      connection.sharing().Find(segment, payload, call).value_or(nullptr) != nullptr;

  Outcome outcome;
  const auto attempt = [&](Exchange& exchange) -> absl::Status {
    for (int misses = 0; misses < kMostMisses; ++misses) {
      const int64_t seen = weights.uploads;
      std::get<Op>(segment.request.op).handle = weights.handles.latest();
      QUANTD_ASSIGN_OR_RETURN(outcome, connection.Carry(exchange, segment, payload, call, false));
      if (!outcome.weights_missing) return absl::OkStatus();
      QUANTD_RETURN_IF_ERROR(PutAgain(weights, seen, misses > 0, exchange, call));
    }
    return absl::NotFoundError("the server lost the weights as often as they were put");
  };
  QUANTD_RETURN_IF_ERROR(Worded(connection.WithStream(wire::RpcFor(segment.request), call,
                                                      !on_gpu && bytes > kSmallBytes, attempt)));
  if (on_gpu && !payload.may_share_gpu()) weights.out_of_reach = true;
  return std::move(outcome.summary);
}

// Rows that stand alone, in buffers of the right size, and a call with nothing of its own.
bool MayMerge(const Signature& signature, ByteView x, ByteView y, const CallOptions& call) {
  return !signature.whole && signature.inputs.size() == 1 && !x.empty() &&
         signature.inputs[0].bytes() == std::ssize(x) &&
         ResultPart(signature).bytes() == std::ssize(y) && x.size() + y.size() <= kSmallBytes &&
         !call.stop.stop_possible() && !call.progress && call.metadata.empty() &&
         !call.cuda_stream && !call.tick;
}

// For an operation that MayMerge.
template <class Op>
absl::StatusOr<Summary> SendMerged(Connection& connection, Resident& weights, const Op& op,
                                   const Signature& signature, ByteView x, MutableByteView y,
                                   const CallOptions& call) {
  Merger::Matmul own{&connection, {op.x, x}, ResultPart(signature).tensor.dtype, y, call.deadline};
  if constexpr (requires { op.activations; }) own.activations = op.activations;
  return weights.merger.Run(own, [&](const Merger::Matmul& matmul) {
    if (&matmul == &own)
      return Send(connection, weights, op, signature, {{"x", x}}, {{"y", y}}, call);
    Op joint = op;
    joint.x = matmul.x.info;
    Signature longer = signature;
    longer.units = Rows(joint.x.shape);
    for (Part* part : {longer.inputs.data(), longer.outputs.data()})
      part->tensor.shape = {longer.units, Cols(part->tensor.shape)};
    return Send(connection, weights, joint, longer, {{"x", matmul.x.data}}, {{"y", matmul.y}},
                {matmul.deadline});
  });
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

absl::Status PutBlock(Connection& connection, Resident& block, const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  return Worded(connection.WithStream(ApplyOp::kRpc, call, true, [&](Exchange& exchange) {
    return Upload(block, exchange, call);
  }));
}

absl::StatusOr<bool> Drop(Connection& connection, const Resident& resident,
                          const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  v1::DropWeightsRequest request;
  v1::DropWeightsResponse reply;
  request.set_handle(resident.handles.latest());
  QUANTD_RETURN_IF_ERROR(connection.Unary("DropWeights", request, reply, call));
  return reply.found();
}

absl::StatusOr<Signature> SignatureFor(const Resident& resident, const ApplyOp& op) {
  return Checked([&] { return ops::Describe(resident.info, op).signature(); });
}

absl::StatusOr<Summary> Apply(Connection& connection, Resident& resident, const ApplyOp& op,
                              const Signature& signature,
                              const std::map<std::string, ByteView>& inputs,
                              const std::map<std::string, MutableByteView>& outputs,
                              const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  const auto x = inputs.find("x");
  const auto y = outputs.find("y");
  if (op.action == ApplyOp::Action::kRun && !op.reproducible && x != inputs.end() &&
      y != outputs.end() && MayMerge(signature, x->second, y->second, call)) {
    return SendMerged(connection, resident, op, signature, x->second, y->second, call);
  }
  return Send(connection, resident, op, signature, inputs, outputs, call);
}

absl::StatusOr<Signature> SignatureFor(const Resident& weights, const TensorInfo& x,
                                       const ResidentMatmulOptions& options) {
  return Checked(
      [&] { return ops::Describe(weights.info.layers[0], OpFor(x, options)).signature(); });
}

const Part& ResultPart(const Signature& signature) {
  return ops::PartNamed(signature.outputs, "y");
}

absl::StatusOr<Summary> Multiply(Connection& connection, Resident& weights,
                                 const Signature& signature, const TensorView& x, MutableByteView y,
                                 const ResidentMatmulOptions& options, const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  ResidentMatmulOp op = OpFor(x.info, options);
  if (!options.reproducible && MayMerge(signature, x.data, y, call)) {
    return SendMerged(connection, weights, op, signature, x.data, y, call);
  }
  std::map<std::string, ByteView> inputs = {{"x", x.data}};
  if (x.info.dtype == DType::kI8) inputs["x_stats"] = options.x_stats;
  if (options.bias) inputs["bias"] = options.bias->data;
  return Send(connection, weights, std::move(op), signature, std::move(inputs), {{"y", y}}, call);
}

}  // namespace quantd::client
