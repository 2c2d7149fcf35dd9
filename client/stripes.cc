#include "client/stripes.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "common/mutex.h"
#include "common/parallel.h"
#include "common/status.h"

namespace quantd::client {
namespace {

using format::CeilDiv;

// Of the values. A stripe's start and end leave its connection idle, and a retry repeats all of it.
constexpr int64_t kLeastStripe = 8 << 20;
constexpr int64_t kMostStripe = 128 << 20;

// Whether a run of its units is the same operation on a smaller tensor.
bool RunsOverValues(const Operation& operation) {
  // A stripe of a flat format has other columns than those that a method's input is for.
  return !method::InputOf(ops::MethodOf(operation)) &&
         std::visit([](const auto& op) { return requires { op.info; }; }, operation);
}

class Cutter {
 public:
  Cutter(const Operation& operation, const Payload& payload, int workers, bool staged)
      : operation_(operation), payload_(payload), signature_(payload.signature()) {
    if (workers < 2 || signature_.whole || !RunsOverValues(operation)) return;
    const int64_t bytes = Bytes(Subject(operation).tensor);
    if (bytes < (staged ? 1 : 2) * kLeastStripe) return;
    const int64_t wanted =
        std::clamp(bytes / (2 * workers), kLeastStripe, staged ? kLeastStripe : kMostStripe);
    const ops::Operands operands = ops::Describe(operation);
    layout_ = operands.layout;
    grain_ = operands.grain;
    units_ = CeilDiv(signature_.units, CeilDiv(bytes, wanted));
    const int64_t count = CeilDiv(signature_.units, units_);
    if (Cut(0) && Cut(count - 1)) count_ = count;
  }

  // 1 if the operation is not to be cut.
  int64_t count() const { return count_; }

  // Empty unless the format describes that stripe with just the parts that it should have.
  std::optional<Segment> Cut(int64_t index) const {
    const Shape& whole = Subject(operation_).tensor.shape;
    const int64_t first = index * units_ * grain_ * layout_.unit;
    const int64_t total = layout_.flat ? Elements(whole) : Rows(whole);
    const int64_t length = std::min(units_ * grain_ * layout_.unit, total - first);
    Shape shape = {length, Cols(whole)};
    if (layout_.flat) {
      shape =
          length % layout_.unit == 0 ? Shape{length / layout_.unit, layout_.unit} : Shape{length};
    }
    Operation part = operation_;
    std::visit(
        [&](auto& op) {
          if constexpr (requires { op.info; }) op.info.tensor.shape = shape;
        },
        part);
    const absl::StatusOr<Signature> signature = Describe(part);
    Segment segment = payload_.Whole({part});
    segment.request.origin = ops::Origin{whole, first * (layout_.flat ? 1 : Cols(whole))};
    if (!signature.ok() || !Narrow(segment.inputs, signature->inputs, index) ||
        !Narrow(segment.outputs, signature->outputs, index)) {
      return std::nullopt;
    }
    return segment;
  }

 private:
  bool Narrow(std::vector<Stretch>& stretches, const std::vector<Part>& parts,
              int64_t index) const {
    for (Stretch& stretch : stretches) {
      const int64_t step = units_ * stretch.part->unit_bytes;
      if (step > 0) {
        stretch.offset = index * step;
        stretch.bytes = std::min(step, stretch.bytes - stretch.offset);
      } else if (index > 0) {
        // Every stripe carries this part, and progress counts it once.
        stretch.reached = stretch.bytes;
      }
    }
    return std::ranges::equal(stretches, parts, {}, &Stretch::bytes, &Part::bytes);
  }

  const Operation& operation_;
  const Payload& payload_;
  const Signature& signature_;
  Layout layout_;
  int64_t grain_ = 1;
  // In each stripe.
  int64_t units_ = 0;
  int64_t count_ = 1;
};

// What the stripes came to. Thread-safe.
class Tally {
 public:
  void Add(size_t index, const Summary& stripe) {
    const Lock lock(mutex_);
    if (index == 0) summary_.device = stripe.device;
    summary_.queue += stripe.queue;
    summary_.upload += stripe.upload;
    summary_.kernel += stripe.kernel;
    summary_.download += stripe.download;
    for (const auto& [part, bytes] : stripe.part_bytes) summary_.part_bytes[part] += bytes;
  }

  Summary Result(int64_t stripes) {
    const Lock lock(mutex_);
    summary_.total = absl::Now() - start_;
    summary_.stripes = static_cast<int>(stripes);
    return std::move(summary_);
  }

 private:
  const absl::Time start_ = absl::Now();
  Mutex mutex_;
  Summary summary_ ABSL_GUARDED_BY(mutex_);
};

// To open a stream would take longer than the work does.
absl::StatusOr<Summary> RunOnGpu(Connection& connection, Segment& whole, Payload& payload,
                                 const CallOptions& call) {
  Outcome outcome;
  const auto attempt = [&](Exchange& exchange) -> absl::Status {
    QUANTD_ASSIGN_OR_RETURN(outcome, connection.Carry(exchange, whole, payload, call, false));
    return absl::OkStatus();
  };
  QUANTD_RETURN_IF_ERROR(connection.WithStream(wire::RpcFor(whole.request), call, false, attempt));
  return std::move(outcome.summary);
}

}  // namespace

absl::StatusOr<Summary> RunOperation(Connection& connection, const Operation& operation,
                                     Source& source, Sink& sink, const CallOptions& call) {
  const InCall in_call;
  QUANTD_RETURN_IF_ERROR(in_call.status());
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(operation));
  Payload payload(signature, source, sink, call);
  QUANTD_RETURN_IF_ERROR(payload.Open());
  if (call.stripes < 0 || call.stripes > 256) {
    return Invalid("stripes is ", call.stripes, "; it must be from 0 to 256");
  }
  Segment whole = payload.Whole({operation});
  // A failure to find shared parts shows again in the call.
  if (payload.may_share_gpu() &&
      connection.sharing().Find(whole, payload, call).value_or(nullptr) != nullptr) {
    return RunOnGpu(connection, whole, payload, call);
  }
  payload.ShareNoGpu();
  // With two on a connection, one can use the socket while the other copies.
  const int workers = call.stripes > 0 ? call.stripes : 2 * connection.connections();
  const Cutter cutter(operation, payload, workers, connection.stages());
  // One call saturates the bus by itself.
  const bool shared = (cutter.count() > 1 || connection.stages()) &&
                      connection.sharing().Find(whole, payload, call).ok() &&
                      whole.request.shared.size() == whole.inputs.size() + whole.outputs.size();
  if (cutter.count() == 1 || shared) {
    QUANTD_ASSIGN_OR_RETURN(Outcome outcome, shared ? connection.Run(whole, payload, call)
                                                    : connection.RunStaged(whole, payload, call));
    return std::move(outcome.summary);
  }

  Tally tally;
  const auto run = [&](size_t index) -> absl::Status {
    std::optional<Segment> segment = cutter.Cut(static_cast<int64_t>(index));
    if (!segment) return absl::InternalError("a bad stripe");
    QUANTD_ASSIGN_OR_RETURN(const Outcome outcome, connection.RunStaged(*segment, payload, call));
    tally.Add(index, outcome.summary);
    return absl::OkStatus();
  };
  // The first stripe's failure is the one that a single call would have met.
  QUANTD_RETURN_IF_ERROR(InParallel(cutter.count(), workers, run, call.tick));
  return tally.Result(cutter.count());
}

}  // namespace quantd::client
