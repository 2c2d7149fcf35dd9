#include "client/transfer.h"

#include <algorithm>

#include "common/status.h"

namespace quantd::client {
namespace {

// For the parts that travel in chunks.
std::vector<Cursor> CursorsFor(std::vector<Stretch>& stretches, const Request& request) {
  std::vector<Cursor> cursors;
  for (Stretch& stretch : stretches) {
    if (std::ranges::count(request.shared, stretch.part->name, &SharedPart::part) > 0) continue;
    cursors.push_back({&stretch});
  }
  return cursors;
}

double Position(const Cursor& cursor) {
  if (cursor.done == cursor.stretch->bytes) return INFINITY;
  const int64_t unit_bytes = cursor.stretch->part->unit_bytes;
  return unit_bytes == 0 ? -1 : static_cast<double>(cursor.done) / static_cast<double>(unit_bytes);
}

// Moves the mark up to `done`, and returns how many bytes are new.
int64_t Reach(Stretch& stretch, int64_t done) {
  return done > stretch.reached ? done - std::exchange(stretch.reached, done) : 0;
}

}  // namespace

Sender::Sender(wire::Rpc rpc, Segment& segment, Payload& payload)
    : payload_(payload), cursors_(CursorsFor(segment.inputs, segment.request)) {
  for (const Cursor& cursor : cursors_) total_ += cursor.stretch->bytes;
  left_ = total_;
  writer_.AddFields(wire::Serialize(rpc, segment.request));
}

absl::StatusOr<grpc::ByteBuffer> Sender::NextMessage() {
  while (writer_.payload_bytes() < wire::kMessagePayloadBytes && left_ > 0) {
    Cursor& cursor = *std::ranges::min_element(cursors_, {}, Position);
    Stretch& stretch = *cursor.stretch;
    // A small part's pieces are small too, or it would run far ahead of the large one.
    const double share = stretch.part->unit_bytes == 0
                             ? 1
                             : static_cast<double>(stretch.bytes) / static_cast<double>(total_);
    const auto most = static_cast<int64_t>(share * 4 * wire::kMessagePayloadBytes) + 4096;
    const int64_t bytes = std::min(
        {stretch.bytes - cursor.done, most, wire::kMessagePayloadBytes - writer_.payload_bytes()});
    QUANTD_ASSIGN_OR_RETURN(grpc::Slice slice, SliceOf(cursor, bytes));
    writer_.AddChunk(stretch.part->name, cursor.done, std::move(slice));
    cursor.done += bytes;
    left_ -= bytes;
    payload_.Count(Reach(stretch, cursor.done), 0);
  }
  return writer_.Finish();
}

absl::StatusOr<grpc::Slice> Sender::SliceOf(const Cursor& cursor, int64_t bytes) {
  const auto size = static_cast<size_t>(bytes);
  if (const uint8_t* lent = payload_.Lend(*cursor.stretch, cursor.done, bytes)) {
    // A copy: gRPC keeps what a frozen server does not read, and the call has to end all the same.
    return grpc::Slice(lent, size);
  }
  grpc::Slice slice(size);
  // The slice is new, so nothing else reads it yet.
  QUANTD_RETURN_IF_ERROR(
      payload_.Read(*cursor.stretch, cursor.done, {const_cast<uint8_t*>(slice.begin()), size}));
  return slice;
}

Receiver::Receiver(Segment& segment, Payload& payload)
    : segment_(segment),
      payload_(payload),
      cursors_(CursorsFor(segment.outputs, segment.request)) {}

absl::Status Receiver::Accept(grpc::ByteBuffer& message) {
  const absl::StatusOr<wire::Frame> frame = wire::Decode(message);
  if (!frame.ok() || !reply_.MergeFromString(frame->envelope)) {
    return absl::DataLossError("the server sent a message that cannot be parsed");
  }
  if (reply_.has_header() && !std::exchange(announced_, true)) {
    if (const Method& method = MethodOf(segment_.request);
        method != Method() && reply_.header().method() != Name(method)) {
      return absl::UnimplementedError(
          absl::StrCat("the server is too old for the method ", std::string(Name(method))));
    }
    if (ActivationsOf(segment_.request) &&
        reply_.header().activations() == v1::DATA_TYPE_UNSPECIFIED) {
      return absl::UnimplementedError("the server is too old to quantize activations");
    }
    for (const Stretch& output : segment_.outputs) {
      const auto& parts = reply_.header().parts();
      const auto same = [&](const v1::PartInfo& part) { return part.name() == output.part->name; };
      if (std::none_of(parts.begin(), parts.end(), same)) {
        return absl::UnimplementedError(
            absl::StrCat("the server is too old to give the part '", output.part->name, "'"));
      }
    }
  }
  for (const wire::Chunk& chunk : frame->chunks) QUANTD_RETURN_IF_ERROR(Accept(chunk));
  return absl::OkStatus();
}

absl::Status Receiver::Accept(const wire::Chunk& chunk) {
  const auto cursor = std::find_if(cursors_.begin(), cursors_.end(), [&](const Cursor& known) {
    return known.stretch->part->name == chunk.part;
  });
  const auto bytes = static_cast<int64_t>(chunk.data.size());
  if (cursor == cursors_.end() || chunk.offset != static_cast<uint64_t>(cursor->done) ||
      bytes > cursor->stretch->bytes - cursor->done) {
    return absl::DataLossError(absl::StrCat("the server sent an unexpected chunk of part ",
                                            Quoted(chunk.part), " at offset ", chunk.offset));
  }
  Stretch& stretch = *cursor->stretch;
  cursor->done += bytes;
  if (cursor->done <= stretch.reached) return absl::OkStatus();
  absl::Cord fresh = std::move(cursor->carry);
  fresh.Append(chunk.data);
  fresh.RemovePrefix(fresh.size() - (cursor->done - stretch.reached));
  const size_t rest = fresh.size() % SizeOf(stretch.part->tensor.dtype);
  cursor->carry = fresh.Subcord(fresh.size() - rest, rest);
  fresh.RemoveSuffix(rest);
  return fresh.empty() ? absl::OkStatus() : payload_.Deliver(stretch, fresh);
}

absl::StatusOr<Outcome> Receiver::Finish() {
  if (reply_.weights_missing()) return Outcome{{}, "", true};
  if (!reply_.has_summary()) return absl::DataLossError("the reply ended without a summary");
  const v1::Summary& phases = reply_.summary();
  Summary summary{reply_.header().device(),
                  absl::Seconds(phases.queue_seconds()),
                  absl::Seconds(phases.upload_seconds()),
                  absl::Seconds(phases.kernel_seconds()),
                  absl::Seconds(phases.download_seconds()),
                  absl::Seconds(phases.total_seconds()),
                  {},
                  static_cast<int>(phases.batch_size())};
  for (const Cursor& cursor : cursors_) {
    const Part& part = *cursor.stretch->part;
    if (cursor.done < cursor.stretch->bytes && !part.ragged) {
      return absl::DataLossError(absl::StrCat("the server sent ", cursor.done, " of the ",
                                              cursor.stretch->bytes, " bytes of '", part.name,
                                              "'"));
    }
  }
  // What is left of these lies in shared memory.
  for (Stretch& input : segment_.inputs) payload_.Count(Reach(input, input.bytes), 0);
  for (Stretch& output : segment_.outputs) {
    if (!output.part->ragged) payload_.Count(0, Reach(output, output.bytes));
    summary.part_bytes[output.part->name] = output.reached;
  }
  payload_.Report();
  for (const std::string& warning : phases.warnings())
    QUANTD_RETURN_IF_ERROR(payload_.Warn(warning));
  return Outcome{std::move(summary), phases.handle()};
}

}  // namespace quantd::client
