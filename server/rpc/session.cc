#include "server/rpc/session.h"

#include "common/status.h"
#include "proto/chunk_codec.h"

namespace quantd::server {

absl::Status Session::Receive(grpc::ByteBuffer& message) {
  QUANTD_ASSIGN_OR_RETURN(wire::Frame frame, wire::Decode(message));
  QUANTD_ASSIGN_OR_RETURN(const std::optional<Request> request, wire::Parse(rpc_, frame.envelope));
  if (request.has_value()) QUANTD_RETURN_IF_ERROR(Start(*request));
  for (wire::Chunk& chunk : frame.chunks) {
    if (execution_ != nullptr) {
      QUANTD_RETURN_IF_ERROR(
          execution_->inbox().Add(chunk.part, chunk.offset, std::move(chunk.data)));
    } else if (stray_ == Stray::kTooEarly) {
      return Invalid("header is not set, but the first message must have one");
    } else if (stray_ == Stray::kTooLate && !chunk.data.empty()) {
      return Invalid("too many bytes: a chunk at offset ", chunk.offset,
                     " came after its operation had all its input");
    }
  }
  return absl::OkStatus();
}

absl::Status Session::Start(const Request& request) {
  if (execution_ != nullptr) return Annotate(Close(), "a new header came");
  Caller caller = caller_;
  if (request.timeout != absl::InfiniteDuration()) {
    caller.deadline = std::min(caller.deadline, After(Clock::now(), request.timeout));
  }
  deadline_ = caller.deadline;
  running_ = wire::RpcFor(request);
  announced_ = false;
  QUANTD_ASSIGN_OR_RETURN(execution_, engine_.Start(request, std::move(caller), kept_));
  stray_ = execution_ != nullptr ? Stray::kTooLate : Stray::kIgnored;
  if (execution_ == nullptr) outbox_.AddWeightsMissing();
  return absl::OkStatus();
}

absl::Status Session::Advance() {
  if (execution_ == nullptr) return absl::OkStatus();
  std::vector<Output> outputs;
  QUANTD_ASSIGN_OR_RETURN(const Execution::State state, execution_->Advance(outputs));
  needs_input_ = state == Execution::State::kNeedsInput;
  Report& report = execution_->report();
  if (!std::exchange(announced_, true)) outbox_.AddHeader(report);
  for (Output& output : outputs) outbox_.Add(std::move(output));
  if (state != Execution::State::kDone) return absl::OkStatus();
  report.seconds = SecondsSince(report.start);
  outbox_.AddSummary(report);
  finished_ = {running_, std::move(report)};
  execution_ = nullptr;
  // The other streams go on to use what they have put.
  if (rpc_ == PutWeightsOp::kRpc) kept_ = nullptr;
  return absl::OkStatus();
}

absl::Status Session::Close() {
  return execution_ != nullptr ? execution_->inbox().CheckComplete() : absl::OkStatus();
}

std::optional<grpc::ByteBuffer> Session::TakeReply() {
  if (!outbox_.Ready(execution_ == nullptr || execution_->inbox().complete())) return std::nullopt;
  return outbox_.TakeMessage();
}

}  // namespace quantd::server
