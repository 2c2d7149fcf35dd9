#include "server/rpc/outbox.h"

#include <algorithm>
#include <utility>

#include "proto/chunk_codec.h"
#include "proto/convert.h"

namespace quantd::server {
namespace {

// A reply up to this size is copied out of its slots, so that it can wait to be sent whole.
constexpr int64_t kSmallReplyBytes = 256 << 10;

}  // namespace

void Outbox::AddHeader(const Report& report) {
  v1::Response response;
  response.mutable_header()->set_device(report.device);
  response.mutable_header()->set_method(std::string(report.method));
  if (report.activations)
    response.mutable_header()->set_activations(static_cast<v1::DataType>(*report.activations));
  for (const Part& output : report.outputs) {
    wire::ToProto(output, *response.mutable_header()->add_parts());
  }
  header_ = response.SerializeAsString();
  small_ = report.output_bytes <= kSmallReplyBytes;
}

void Outbox::Add(Output output) {
  pieces_.push_back({std::move(output.part), output.offset,
                     small_ && output.pooled
                         ? grpc::Slice(output.bytes.data(), output.bytes.size())
                         : wire::Borrow(output.bytes, std::move(output.owner))});
}

void Outbox::AddSummary(const Report& report) {
  v1::Response response;
  v1::Summary& summary = *response.mutable_summary();
  summary.set_queue_seconds(report.phases.queue);
  summary.set_upload_seconds(report.phases.upload);
  summary.set_kernel_seconds(report.phases.kernel);
  summary.set_download_seconds(report.phases.download);
  summary.set_total_seconds(report.seconds);
  summary.set_handle(report.handle);
  summary.set_batch_size(report.batch_size);
  summary.mutable_warnings()->Assign(report.warnings.begin(), report.warnings.end());
  summary_ = response.SerializeAsString();
}

void Outbox::AddWeightsMissing() {
  v1::Response response;
  response.set_weights_missing(true);
  summary_ = response.SerializeAsString();
}

bool Outbox::Ready(bool input_complete) const {
  if (!summary_.empty()) return true;
  return input_complete ? !small_ && !pieces_.empty() : !empty();
}

grpc::ByteBuffer Outbox::TakeMessage() {
  wire::FrameWriter writer;
  if (!header_.empty()) writer.AddFields(std::exchange(header_, {}));
  while (!pieces_.empty() && writer.payload_bytes() < wire::kMessagePayloadBytes) {
    Piece& piece = pieces_.front();
    const auto room = static_cast<size_t>(wire::kMessagePayloadBytes - writer.payload_bytes());
    if (piece.bytes.size() <= room) {
      writer.AddChunk(piece.part, piece.offset, std::move(piece.bytes));
      pieces_.pop_front();
    } else {
      writer.AddChunk(piece.part, piece.offset, piece.bytes.sub(0, room));
      piece.bytes = piece.bytes.sub(room, piece.bytes.size());
      piece.offset += static_cast<int64_t>(room);
    }
  }
  if (pieces_.empty() && !summary_.empty()) writer.AddFields(std::exchange(summary_, {}));
  return writer.Finish();
}

}  // namespace quantd::server
