#include "client/transfer.h"

#include <absl/synchronization/notification.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>

#include "client/channel.h"
#include "common/status.h"
#include "proto/chunk_codec.h"
#include "proto/convert.h"

namespace quantd::client {
namespace {

// A part, and how much of it has gone or come.
struct Cursor {
  const Part* part;
  int64_t bytes;
  int64_t done = 0;
};

std::vector<Cursor> CursorsFor(const std::vector<Part>& parts, int64_t& total) {
  std::vector<Cursor> cursors;
  for (const Part& part : parts) {
    cursors.push_back({&part, part.bytes()});
    total += cursors.back().bytes;
  }
  return cursors;
}

// Cuts the input into messages, in the order in which the server can use it: first the parts that
// every tile needs, then the others abreast.
class Sender {
 public:
  Sender(const Operation& operation, const Signature& signature, Source& source, Progress& progress)
      : source_(source),
        progress_(progress),
        cursors_(CursorsFor(signature.inputs, progress.bytes_to_send)) {
    writer_.AddFields(std::visit(
        [](const auto& op) { return wire::RequestFor(op).SerializeAsString(); }, operation));
  }
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;

  // gRPC may keep a slice for a moment after its call has ended.
  ~Sender() {
    writer_.Finish();
    loan_ = nullptr;
    repaid_->WaitForNotification();
  }

  bool finished() const {
    return writer_.empty() && progress_.bytes_sent == progress_.bytes_to_send;
  }

  absl::StatusOr<grpc::ByteBuffer> NextMessage() {
    while (writer_.payload_bytes() < wire::kMessagePayloadBytes &&
           progress_.bytes_sent < progress_.bytes_to_send) {
      Cursor& cursor = *std::min_element(
          cursors_.begin(), cursors_.end(),
          [](const Cursor& a, const Cursor& b) { return Position(a) < Position(b); });
      // A small part's pieces are small too, or it would run far ahead of the large one.
      const double share =
          static_cast<double>(cursor.bytes) / static_cast<double>(progress_.bytes_to_send);
      const auto most = static_cast<int64_t>(share * 4 * wire::kMessagePayloadBytes) + 4096;
      const int64_t bytes = std::min(
          {cursor.bytes - cursor.done, most, wire::kMessagePayloadBytes - writer_.payload_bytes()});
      QUANTD_ASSIGN_OR_RETURN(grpc::Slice slice, Piece(cursor, bytes));
      writer_.AddChunk(cursor.part->name, cursor.done, std::move(slice));
      cursor.done += bytes;
      progress_.bytes_sent += bytes;
    }
    return writer_.Finish();
  }

 private:
  static double Position(const Cursor& cursor) {
    if (cursor.done == cursor.bytes) return INFINITY;
    if (cursor.part->unit_bytes == 0) return -1;
    return static_cast<double>(cursor.done) / static_cast<double>(cursor.part->unit_bytes);
  }

  absl::StatusOr<grpc::Slice> Piece(const Cursor& cursor, int64_t bytes) {
    if (const uint8_t* lent = source_.Lend(*cursor.part, cursor.done, bytes)) {
      return wire::Borrow({lent, static_cast<size_t>(bytes)}, loan_);
    }
    grpc::Slice slice(static_cast<size_t>(bytes));
    // The slice is new, so nothing else reads it yet.
    QUANTD_RETURN_IF_ERROR(source_.Read(*cursor.part, cursor.done,
                                        {const_cast<uint8_t*>(slice.begin()), slice.size()}));
    return slice;
  }

  Source& source_;
  Progress& progress_;
  std::vector<Cursor> cursors_;
  wire::FrameWriter writer_;
  std::shared_ptr<absl::Notification> repaid_ = std::make_shared<absl::Notification>();
  // Shared by every slice over the caller's memory.
  std::shared_ptr<const void> loan_{this, [repaid = repaid_](const void*) { repaid->Notify(); }};
};

// Checks the reply and passes its bytes on.
class Receiver {
 public:
  Receiver(const Signature& signature, Sink& sink, Progress& progress)
      : sink_(sink),
        progress_(progress),
        cursors_(CursorsFor(signature.outputs, progress.bytes_to_receive)) {}

  absl::Status Accept(grpc::ByteBuffer& message) {
    const absl::StatusOr<wire::Frame> frame = wire::Decode(message);
    if (!frame.ok() || !reply_.MergeFromString(frame->envelope)) {
      return absl::DataLossError("the server sent a message that cannot be parsed");
    }
    for (const wire::Chunk& chunk : frame->chunks) {
      const auto cursor = std::find_if(cursors_.begin(), cursors_.end(), [&](const Cursor& known) {
        return known.part->name == chunk.part;
      });
      if (cursor == cursors_.end() || chunk.offset != static_cast<uint64_t>(cursor->done) ||
          static_cast<int64_t>(chunk.data.size()) > cursor->bytes - cursor->done) {
        return absl::DataLossError(absl::StrCat("the server sent an unexpected chunk of part '",
                                                chunk.part, "' at offset ", chunk.offset));
      }
      for (const absl::string_view piece : chunk.data.Chunks()) {
        QUANTD_RETURN_IF_ERROR(sink_.Write(*cursor->part, cursor->done, AsBytes(piece)));
        cursor->done += std::ssize(piece);
        progress_.bytes_received += std::ssize(piece);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Summary> Finish() const {
    if (!reply_.has_summary()) return absl::DataLossError("the reply ended without a summary");
    const v1::Summary& phases = reply_.summary();
    Summary summary{reply_.header().device(),
                    absl::Seconds(phases.queue_seconds()),
                    absl::Seconds(phases.upload_seconds()),
                    absl::Seconds(phases.kernel_seconds()),
                    absl::Seconds(phases.download_seconds()),
                    absl::Seconds(phases.total_seconds()),
                    {}};
    for (const Cursor& cursor : cursors_) {
      if (cursor.done < cursor.bytes && !cursor.part->ragged) {
        return absl::DataLossError(absl::StrCat("the server sent ", cursor.done, " of the ",
                                                cursor.bytes, " bytes of '", cursor.part->name,
                                                "'"));
      }
      summary.part_bytes[cursor.part->name] = cursor.done;
    }
    return summary;
  }

 private:
  Sink& sink_;
  Progress& progress_;
  std::vector<Cursor> cursors_;
  v1::Response reply_;
};

std::string MethodOf(const Operation& operation) {
  if (std::holds_alternative<QuantizeOp>(operation)) return "/quantd.v1.Quantizer/Quantize";
  if (std::holds_alternative<DequantizeOp>(operation)) return "/quantd.v1.Quantizer/Dequantize";
  return "/quantd.v1.Quantizer/QuantizedMatmul";
}

// Keeps one read and one write outstanding, on the caller's thread.
class Exchange {
 public:
  Exchange(const std::shared_ptr<grpc::Channel>& channel, const std::string& method,
           const CallOptions& options)
      : context_(options),
        stream_(grpc::GenericStub(channel).PrepareCall(context_.get(), method, &queue_)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // Also ends the call after a failure, or an exception, of the caller's own.
  ~Exchange() {
    if (!finished_) {
      context_.get()->TryCancel();
      Finish().IgnoreError();
    }
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

  absl::Status Run(Sender& sender, Receiver& receiver, const std::function<void()>& report) {
    writing_ = true;
    stream_->StartCall(&writing_);
    bool reading_started = false;
    while (writing_ || reading_) {
      bool ok = false;
      const bool* side = Next(ok);
      if (!ok) continue;
      if (side == &reading_) {
        grpc::ByteBuffer message;
        message.Swap(&incoming_);
        Read();
        QUANTD_RETURN_IF_ERROR(receiver.Accept(message));
      } else if (!sender.finished()) {
        if (!std::exchange(reading_started, true)) Read();
        QUANTD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, sender.NextMessage());
        writing_ = true;
        stream_->Write(
            message,
            sender.finished() ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
            &writing_);
      }
      report();
    }
    return Finish();
  }

 private:
  void Read() {
    reading_ = true;
    stream_->Read(&incoming_, &reading_);
  }

  // An operation's tag is the flag that says that it is outstanding.
  const bool* Next(bool& ok) {
    void* tag = nullptr;
    queue_.Next(&tag, &ok);
    *static_cast<bool*>(tag) = false;
    return static_cast<bool*>(tag);
  }

  absl::Status Finish() {
    grpc::Status status;
    bool finishing = true;
    bool ok = false;
    stream_->Finish(&status, &finishing);
    while (finishing || writing_ || reading_) Next(ok);
    finished_ = true;
    return FromGrpc(status);
  }

  grpc::CompletionQueue queue_;
  CallContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer incoming_;
  bool reading_ = false;
  bool writing_ = false;
  bool finished_ = false;
};

}  // namespace

absl::StatusOr<Summary> Transfer(const std::shared_ptr<grpc::Channel>& channel,
                                 const Operation& operation, const Signature& signature,
                                 Source& source, Sink& sink, const CallOptions& options) {
  Progress progress;
  Sender sender(operation, signature, source, progress);
  Receiver receiver(signature, sink, progress);
  QUANTD_RETURN_IF_ERROR(Exchange(channel, MethodOf(operation), options).Run(sender, receiver, [&] {
    if (options.progress) options.progress(progress);
  }));
  return receiver.Finish();
}

}  // namespace quantd::client
