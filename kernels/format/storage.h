// What the layers above need to know of a format, with none of its arithmetic.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "quantd/format/scheme.h"

namespace quantd::format {

inline constexpr size_t kMaxParts = 8;
// Every part, value array and scratch array starts at a multiple of this, and may be read up to
// the next one.
inline constexpr int64_t kAlignment = 256;

// A task that is only sized has no memory, and no offset may be added to null.
inline uint8_t* At(uint8_t* base, int64_t offset) {
  return base == nullptr ? nullptr : base + offset;
}

// Where a quantized matrix lies in a device's memory. Only its format knows the order of `parts`,
// which is that of its Layout.
struct Storage {
  int64_t rows = 0;
  int64_t cols = 0;
  std::array<void*, kMaxParts> parts = {};
  // The scheme's Tables(), if it has any.
  const void* tables = nullptr;

  int64_t elements() const { return rows * cols; }
  template <class U>
  U* part(size_t i) const {
    return static_cast<U*>(parts.at(i));
  }
};

struct Matrix {
  Scheme scheme;
  DType dtype = DType::kF32;
  Storage storage;
};

struct Traits {
  // Whether a matmul can have it as its weights.
  bool decodable = false;
  // Whether a matmul of two different float types gives f32, and not the type of x.
  bool promotes = false;
  // The part, if any, whose bytes must pass CheckContent before a kernel reads them.
  std::string_view checked_part = {};
};
Traits TraitsOf(const Scheme& scheme);

// These throw FormatError. `bytes` starts at byte `offset` of the part, on an element boundary.
void CheckWritable(const QuantizedInfo& info);
void CheckContent(const QuantizedInfo& info, int64_t offset, std::span<const uint8_t> bytes);

// The bytes to which Storage::tables must point; none for most schemes.
std::vector<uint8_t> Tables(const Scheme& scheme);

// Hands out a task's scratch arrays. With no memory behind it, it only adds up their sizes, so the
// code that lays scratch out is also the code that sizes it.
class ScratchArena {
 public:
  explicit ScratchArena(void* base = nullptr) : base_(static_cast<uint8_t*>(base)) {}

  template <class U>
  U* Scratch(int64_t count) {
    uint8_t* array = base_ == nullptr ? nullptr : base_ + used_;
    used_ += RoundUp(count * static_cast<int64_t>(sizeof(U)), kAlignment);
    return reinterpret_cast<U*>(array);
  }
  int64_t used() const { return used_; }

 private:
  uint8_t* base_;
  int64_t used_ = 0;
};

}  // namespace quantd::format
