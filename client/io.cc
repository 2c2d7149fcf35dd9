#include "quantd/io.h"

#include <cstring>

#include "common/status.h"

namespace quantd {
namespace {

template <class Parts>
absl::Status CheckBuffer(const Parts& parts, const Part& part) {
  const auto found = parts.find(part.name);
  if (found == parts.end()) return Invalid("there is no buffer for part '", part.name, "'");
  const auto size = static_cast<int64_t>(found->second.size());
  if (size == part.bytes()) return absl::OkStatus();
  return Invalid(size < part.bytes() ? "too few" : "too many", " bytes: part '", part.name, "' is ",
                 std::string(Name(part.tensor.dtype)), " ", ToString(part.tensor.shape), ", or ",
                 part.bytes(), " bytes, but its buffer has ", size);
}

}  // namespace

absl::Status MemorySource::Open(const Part& part) { return CheckBuffer(parts_, part); }

const uint8_t* MemorySource::Lend(const Part& part, int64_t offset, int64_t /*bytes*/) {
  return parts_.at(part.name).data() + offset;
}

absl::Status MemorySource::Read(const Part& part, int64_t offset, MutableByteView out) {
  std::memcpy(out.data(), parts_.at(part.name).data() + offset, out.size());
  return absl::OkStatus();
}

absl::Status MemorySink::Open(const Part& part) { return CheckBuffer(parts_, part); }

uint8_t* MemorySink::Receive(const Part& part, int64_t offset, int64_t /*bytes*/) {
  return parts_.at(part.name).data() + offset;
}

absl::Status MemorySink::Write(const Part& part, int64_t offset, ByteView bytes) {
  std::memcpy(parts_.at(part.name).data() + offset, bytes.data(), bytes.size());
  return absl::OkStatus();
}

}  // namespace quantd
