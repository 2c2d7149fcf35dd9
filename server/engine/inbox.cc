#include "server/engine/inbox.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstring>

#include "common/cords.h"
#include "common/status.h"

namespace quantd::server {

Inbox::Inbox(const std::vector<Part>& inputs, const SharedParts& shared, int64_t allowance,
             Budget& reorder)
    : allowance_(allowance), reorder_(&reorder) {
  for (const Part& input : inputs) {
    Stream& stream =
        parts_.emplace_back(Stream{input.name, input.bytes(), shared.Find(input.name).start.get()});
    if (stream.shared != nullptr) stream.received = stream.bytes;
    missing_ += stream.bytes - stream.received;
  }
}

absl::Status Inbox::Add(const std::string& part, uint64_t offset, absl::Cord data) {
  const auto stream = std::find_if(parts_.begin(), parts_.end(),
                                   [&](const Stream& known) { return known.name == part; });
  if (stream == parts_.end()) {
    const auto name = [](std::string* out, const Stream& known) { *out += known.name; };
    // A block may have thousands, and gRPC limits the length of a status.
    const auto end = parts_.begin() + std::min<int64_t>(std::ssize(parts_), 32);
    return Invalid("chunk.part is ", Quoted(part),
                   ", but this operation takes: ", absl::StrJoin(parts_.begin(), end, ", ", name),
                   end == parts_.end() ? "" : " and more");
  }
  if (stream->shared != nullptr) {
    return Invalid("part '", part, "' is in shared memory, so it takes no chunks");
  }
  if (offset != static_cast<uint64_t>(stream->received)) {
    return Invalid("chunk.offset is ", offset, ", but the next byte of part '", part, "' is at ",
                   stream->received);
  }
  const auto bytes = static_cast<int64_t>(data.size());
  if (bytes > stream->bytes - stream->received) {
    return Invalid("too many bytes: part '", part, "' has ", stream->bytes,
                   ", but a chunk ends at ", offset + bytes);
  }
  missing_ -= bytes;
  stream->received += bytes;
  stream->waiting.Append(std::move(data));
  return absl::OkStatus();
}

const absl::Cord* Inbox::Peek(const std::string& name) const {
  const auto stream = std::ranges::find(parts_, name, &Stream::name);
  return stream == parts_.end() || stream->shared != nullptr ? nullptr : &stream->waiting;
}

void Inbox::Take(size_t part, int64_t bytes, uint8_t* out) {
  Stream& stream = parts_[part];
  if (stream.shared != nullptr) std::memcpy(out, stream.shared + stream.taken, bytes);
  stream.taken += bytes;
  if (stream.shared != nullptr) return;
  CopyCord(stream.waiting, out, bytes);
  stream.waiting.RemovePrefix(bytes);
}

std::vector<absl::Cord> Inbox::TakeAll() {
  std::vector<absl::Cord> all;
  for (Stream& stream : parts_) {
    const absl::string_view shared(reinterpret_cast<const char*>(stream.shared),
                                   stream.shared != nullptr ? stream.bytes : 0);
    all.push_back(shared.empty() ? std::exchange(stream.waiting, {})
                                 : absl::MakeCordFromExternal(shared, [] {}));
    stream.taken = stream.bytes;
  }
  return all;
}

absl::Status Inbox::Settle() {
  int64_t waiting = 0;
  size_t longest = 0;
  for (size_t i = 0; i < parts_.size(); ++i) {
    waiting += static_cast<int64_t>(parts_[i].waiting.size());
    if (parts_[i].waiting.size() > parts_[longest].waiting.size()) longest = i;
  }
  if (excess_ == nullptr) excess_ = std::make_unique<Budget::Claim>(*reorder_);
  if (excess_->Resize(std::max<int64_t>(waiting - allowance_, 0))) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "part '", parts_[longest].name, "' is ", available(longest),
      " bytes ahead of the others, and the server has no room to keep them (--reorder_mib); send "
      "the smaller parts first, or interleave the parts"));
}

absl::Status Inbox::CheckComplete() const {
  for (const Stream& stream : parts_) {
    if (stream.received < stream.bytes) {
      return Invalid("too few bytes: part '", stream.name, "' has ", stream.bytes, ", but only ",
                     stream.received, " came");
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
