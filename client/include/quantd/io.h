// Where an operation's bytes come from and where they go.
#pragma once

#include <absl/status/status.h>
#include <absl/types/span.h>

#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <utility>

#include "quantd/format/layout.h"

namespace quantd {

using ByteView = absl::Span<const uint8_t>;
using MutableByteView = absl::Span<uint8_t>;

// The bytes of a contiguous container, such as a std::vector<float>.
template <class Container>
ByteView AsBytes(const Container& values) {
  return {reinterpret_cast<const uint8_t*>(std::data(values)),
          std::size(values) * sizeof(*std::data(values))};
}
template <class Container>
MutableByteView AsMutableBytes(Container& values) {
  return {reinterpret_cast<uint8_t*>(std::data(values)),
          std::size(values) * sizeof(*std::data(values))};
}

// Supplies input a piece at a time, so a tensor need not fit in memory. One call uses its source
// from one thread at a time. Go by the offsets: a piece may be asked for again, or out of order.
// An error ends the call, which returns it.
class Source {
 public:
  virtual ~Source() = default;

  // Called for each part before anything is sent.
  virtual absl::Status Open(const Part& /*part*/) { return absl::OkStatus(); }
  // A source that already has the bytes in memory returns them here, and stripes read them side
  // by side. They must not change until the call returns.
  virtual const uint8_t* Lend(const Part& /*part*/, int64_t /*offset*/, int64_t /*bytes*/) {
    return nullptr;
  }
  // Fills `out`, for a piece that Lend did not supply.
  virtual absl::Status Read(const Part& part, int64_t offset, MutableByteView out) = 0;
};

// Takes output as it arrives, from one thread at a time. Each element comes once, in a piece of
// whole elements; pieces come in any order. If the call fails, the sink may have had some of the
// output.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual absl::Status Open(const Part& /*part*/) { return absl::OkStatus(); }
  // A sink that has memory for these bytes returns it here, and stripes fill it side by side. It
  // must stay in place until the call returns.
  virtual uint8_t* Receive(const Part& /*part*/, int64_t /*offset*/, int64_t /*bytes*/) {
    return nullptr;
  }
  // For a piece that Receive had no memory for. `bytes` is valid only until it returns.
  virtual absl::Status Write(const Part& part, int64_t offset, ByteView bytes) = 0;
};

// Parts in the caller's memory, by name. Each must have exactly its part's size.
class MemorySource : public Source {
 public:
  explicit MemorySource(std::map<std::string, ByteView> parts) : parts_(std::move(parts)) {}

  absl::Status Open(const Part& part) override;
  const uint8_t* Lend(const Part& part, int64_t offset, int64_t bytes) override;
  absl::Status Read(const Part& part, int64_t offset, MutableByteView out) override;

 private:
  std::map<std::string, ByteView> parts_;
};

class MemorySink : public Sink {
 public:
  explicit MemorySink(std::map<std::string, MutableByteView> parts) : parts_(std::move(parts)) {}

  absl::Status Open(const Part& part) override;
  uint8_t* Receive(const Part& part, int64_t offset, int64_t bytes) override;
  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override;

 private:
  std::map<std::string, MutableByteView> parts_;
};

}  // namespace quantd
