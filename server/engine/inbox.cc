#include "server/engine/inbox.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace quantd::server {

Inbox::Inbox(const std::vector<Plan::Place>& inputs, int64_t allowance, Budget& reorder)
    : allowance_(allowance), excess_(reorder) {
  for (const Plan::Place& input : inputs) {
    parts_.push_back({input.part.name, input.bytes});
    missing_ += input.bytes;
  }
}

absl::Status Inbox::Add(const std::string& part, uint64_t offset, absl::Cord data) {
  const auto stream = std::find_if(parts_.begin(), parts_.end(),
                                   [&](const Stream& known) { return known.name == part; });
  if (stream == parts_.end()) {
    const auto name = [](std::string* out, const Stream& known) { *out += known.name; };
    return Invalid("chunk.part is '", absl::CHexEscape(part.substr(0, 64)),
                   "', but this operation takes: ", absl::StrJoin(parts_, ", ", name));
  }
  if (offset != static_cast<uint64_t>(stream->received())) {
    return Invalid("chunk.offset is ", offset, ", but the next byte of part '", part, "' is at ",
                   stream->received());
  }
  const auto bytes = static_cast<int64_t>(data.size());
  if (bytes > stream->bytes - stream->received()) {
    return Invalid("too many bytes: part '", part, "' has ", stream->bytes,
                   ", but a chunk ends at ", offset + bytes);
  }
  missing_ -= bytes;
  stream->waiting.Append(std::move(data));
  return absl::OkStatus();
}

void Inbox::Take(size_t part, int64_t bytes, uint8_t* out) {
  Stream& stream = parts_[part];
  size_t left = bytes;
  for (const absl::string_view piece : stream.waiting.Chunks()) {
    const size_t count = std::min(left, piece.size());
    std::memcpy(out + bytes - left, piece.data(), count);
    left -= count;
    if (left == 0) break;
  }
  stream.waiting.RemovePrefix(bytes);
  stream.taken += bytes;
}

absl::Status Inbox::Settle() {
  int64_t waiting = 0;
  size_t longest = 0;
  for (size_t i = 0; i < parts_.size(); ++i) {
    waiting += available(i);
    if (available(i) > available(longest)) longest = i;
  }
  if (excess_.Resize(std::max<int64_t>(waiting - allowance_, 0))) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "part '", parts_[longest].name, "' is ", available(longest),
      " bytes ahead of the others, and the server has no room to keep them (--reorder_mib); send "
      "the smaller parts first, or interleave the parts"));
}

absl::Status Inbox::CheckComplete() const {
  for (const Stream& stream : parts_) {
    if (stream.received() < stream.bytes) {
      return Invalid("too few bytes: part '", stream.name, "' has ", stream.bytes, ", but only ",
                     stream.received(), " came");
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
