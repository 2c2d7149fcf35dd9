#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "quantd/client.h"

namespace quantd::convert {

struct Error {
  double squared_difference = 0;
  double squared_original = 0;
  double largest = 0;

  // ||dequantized - original|| / ||original||.
  double relative() const {
    return squared_difference == 0 ? 0 : std::sqrt(squared_difference / squared_original);
  }
  void Add(const Error& other) {
    squared_difference += other.squared_difference;
    squared_original += other.squared_original;
    largest = std::max(largest, other.largest);
  }
};

// Compares a dequantized tensor with the original as it streams by.
class ErrorMeter : public Sink {
 public:
  explicit ErrorMeter(TensorView original) : original_(std::move(original)) {}

  const Error& error() const { return error_; }

  absl::Status Write(const Part& /*part*/, int64_t offset, ByteView bytes) override {
    const ByteView original = original_.data.subspan(offset, bytes.size());
    if (IsFloat(original_.info.dtype)) {
      format::VisitFloat(original_.info.dtype,
                         [&]<class T>(T /*tag*/) { Compare<T>(bytes, original); });
    } else {
      Compare<uint8_t>(bytes, original);
    }
    return absl::OkStatus();
  }

 private:
  // A file's tensors can lie at any address.
  template <class T>
  static double ValueAt(const uint8_t* address) {
    T value;
    std::memcpy(&value, address, sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return format::Widen(value);
    }
  }

  template <class T>
  void Compare(ByteView restored, ByteView original) {
    Error piece;
    for (size_t at = 0; at < restored.size(); at += sizeof(T)) {
      const double value = ValueAt<T>(&original[at]);
      const double difference = std::abs(ValueAt<T>(&restored[at]) - value);
      piece.Add({difference * difference, value * value, difference});
    }
    error_.Add(piece);
  }

  TensorView original_;
  Error error_;
};

}  // namespace quantd::convert
