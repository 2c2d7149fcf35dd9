#pragma once

#include <string_view>

#include "quantd/format/numeric.h"
#include "quantd/io.h"

namespace quantd::convert {

// Goes through little-endian bytes. It throws FormatError rather than pass their end.
class ByteReader {
 public:
  explicit ByteReader(ByteView bytes) : bytes_(bytes) {}

  size_t position() const { return position_; }
  size_t left() const { return bytes_.size() - position_; }
  ByteView Since(size_t start) const { return bytes_.subspan(start, position_ - start); }

  // `count` items of `size` bytes.
  ByteView Take(uint64_t count, size_t size = 1) {
    Require(count <= left() / size, "it ends at byte ", bytes_.size(),
            ", within what starts at byte ", position_, ": the file is truncated or damaged");
    const size_t start = std::exchange(position_, position_ + count * size);
    return Since(start);
  }

  template <class T>
  T Read() {
    return format::LoadAligned<T>(Take(sizeof(T)).data());
  }

  // After its length.
  template <class Length>
  std::string_view ReadText() {
    const ByteView text = Take(Read<Length>());
    return {reinterpret_cast<const char*>(text.data()), text.size()};
  }

 private:
  ByteView bytes_;
  size_t position_ = 0;
};

}  // namespace quantd::convert
