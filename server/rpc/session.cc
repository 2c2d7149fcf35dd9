#include "server/rpc/session.h"

#include "common/status.h"
#include "proto/chunk_codec.h"
#include "server/rpc/outbox.h"

namespace quantd::server {
namespace {

class Session {
 public:
  Session(const Method& method, Stream& stream, Engine& engine, Metrics& metrics)
      : method_(method), stream_(stream), engine_(engine), metrics_(metrics) {}

  absl::Status Run() {
    while (!stream_.broken()) {
      if (auto message = stream_.TakeMessage()) QUANTD_RETURN_IF_ERROR(Receive(*message));
      if (pipeline_ != nullptr) QUANTD_RETURN_IF_ERROR(Advance());
      if (!stream_.writing() &&
          outbox_.Ready(pipeline_ == nullptr || pipeline_->inbox().complete())) {
        stream_.Write(outbox_.TakeMessage());
      }
      // Reading only on demand is the back-pressure. It also lets the next operation wait in
      // gRPC's buffers until this one's reply is on its way.
      if (pipeline_ != nullptr ? pipeline_->wants_input() : outbox_.empty()) {
        if (stream_.input_ended()) {
          return pipeline_ != nullptr ? pipeline_->inbox().CheckComplete() : absl::OkStatus();
        }
        stream_.RequestRead();
      }
      stream_.Wait();
    }
    return absl::CancelledError("the call was cancelled");
  }

 private:
  absl::Status Receive(grpc::ByteBuffer& message) {
    QUANTD_ASSIGN_OR_RETURN(wire::Frame frame, wire::Decode(message));
    QUANTD_ASSIGN_OR_RETURN(const auto operation, method_.parse(frame.envelope));
    if (operation.has_value()) {
      if (pipeline_ != nullptr) {
        return Annotate(pipeline_->inbox().CheckComplete(), "a new header came");
      }
      QUANTD_ASSIGN_OR_RETURN(pipeline_, engine_.Start(*operation, stream_.waker()));
      announced_ = false;
      started_any_ = true;
    }
    for (wire::Chunk& chunk : frame.chunks) {
      if (pipeline_ != nullptr) {
        QUANTD_RETURN_IF_ERROR(
            pipeline_->inbox().Add(chunk.part, chunk.offset, std::move(chunk.data)));
      } else if (!started_any_) {
        return Invalid("header is not set, but the first message must have one");
      } else if (!chunk.data.empty()) {
        return Invalid("too many bytes: a chunk at offset ", chunk.offset,
                       " came after its operation had all its input");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Advance() {
    std::vector<Output> outputs;
    QUANTD_RETURN_IF_ERROR(pipeline_->Advance(outputs));
    if (!announced_ && pipeline_->admitted()) {
      announced_ = true;
      outbox_.AddHeader(*pipeline_);
    }
    for (Output& output : outputs) outbox_.Add(std::move(output));
    if (pipeline_->done()) {
      outbox_.AddSummary(*pipeline_);
      metrics_.OperationDone(method_.name, *pipeline_);
      pipeline_ = nullptr;
    }
    return absl::OkStatus();
  }

  const Method& method_;
  Stream& stream_;
  Engine& engine_;
  Metrics& metrics_;
  std::unique_ptr<Pipeline> pipeline_;
  Outbox outbox_;
  bool announced_ = false;
  bool started_any_ = false;
};

}  // namespace

absl::Status ServeCall(const Method& method, Stream& stream, Engine& engine, Metrics& metrics) {
  try {
    return Session(method, stream, engine, metrics).Run();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of host memory");
  }
}

}  // namespace quantd::server
