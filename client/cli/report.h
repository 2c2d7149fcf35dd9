// What quantctl shows: tables, sizes and the progress bar.
#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "quantd/client.h"

namespace quantd::cli {

using Row = std::vector<std::string>;

// Prints to standard output. `align` has an 'l' or an 'r' for each column.
void PrintTable(const std::string& align, const std::vector<Row>& rows);

// Two columns and a blank line, or nothing if there are no rows.
void PrintList(const Row& head, const std::vector<Row>& rows);

double BitsEach(int64_t bytes, int64_t elements);
std::string FormatBytes(int64_t bytes);
std::string FormatRate(int64_t bytes, absl::Duration time);
std::string FormatTensor(const TensorInfo& tensor);

// Draws on standard error if that is a terminal, and erases itself. Thread-safe.
class ProgressBar {
 public:
  // `total` is in any unit of work.
  explicit ProgressBar(int64_t total);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // `call`, reporting here, for `work` units.
  CallOptions Track(CallOptions call, const std::string& label, int64_t work);

 private:
  void Advance(const std::string& label, double work);

  bool visible_;
  int64_t total_;
  std::mutex mutex_;
  double done_ = 0;
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace quantd::cli
