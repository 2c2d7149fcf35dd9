// Quantizes one tensor, and measures what that loses.
#pragma once

#include <algorithm>
#include <cmath>

#include "client/convert/calibration.h"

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

// Takes a tensor's parts, and can give them back.
class PartStore : public Sink, public Source {};

struct Quantized {
  // Of the parts.
  int64_t bytes = 0;
  int64_t outlier_cols = 0;
  absl::Duration time = {};
  std::optional<Error> error = {};
  bool calibrated = false;
};

// The server measures the error in the same pass. One that cannot is asked to dequantize the parts.
// Parts that the calibration has are taken from there.
absl::StatusOr<Quantized> RunJob(const Server& server, const Job& job, bool measure,
                                 PartStore& parts, Tracker& tracker,
                                 const Calibration* calibration = nullptr);

}  // namespace quantd::convert
