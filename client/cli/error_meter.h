#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "quantd/client.h"

namespace quantd::cli {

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

// Compares a dequantized tensor with the original as it streams by, in order.
class ErrorMeter : public Sink {
 public:
  explicit ErrorMeter(TensorView original) : original_(std::move(original)) {}

  const Error& error() const { return error_; }

  absl::Status Write(const Part& /*part*/, int64_t /*offset*/, ByteView bytes) override {
    pending_.insert(pending_.end(), bytes.begin(), bytes.end());
    if (IsFloat(original_.info.dtype)) {
      format::VisitFloat(original_.info.dtype, [this]<class T>(T /*tag*/) { Compare<T>(); });
    } else {
      Compare<uint8_t>();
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
  void Compare() {
    const size_t whole = pending_.size() / sizeof(T) * sizeof(T);
    Error piece;
    for (size_t at = 0; at < whole; at += sizeof(T)) {
      const double original = ValueAt<T>(&original_.data[at]);
      const double difference = std::abs(ValueAt<T>(&pending_[at]) - original);
      piece.Add({difference * difference, original * original, difference});
    }
    error_.Add(piece);
    original_.data.remove_prefix(whole);
    pending_.erase(pending_.begin(), pending_.begin() + static_cast<ptrdiff_t>(whole));
  }

  // What is still to compare.
  TensorView original_;
  std::vector<uint8_t> pending_;
  Error error_;
};

}  // namespace quantd::cli
