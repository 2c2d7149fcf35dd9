// What quantctl shows: tables, sizes and the progress bar.
#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <string>
#include <vector>

#include "quantd/client.h"

namespace quantd::cli {

using Row = std::vector<std::string>;

// Prints to standard output. `align` has an 'l' or an 'r' for each column.
void PrintTable(const std::string& align, const std::vector<Row>& rows);

std::string FormatBytes(int64_t bytes);
std::string FormatRate(int64_t bytes, absl::Duration time);
std::string FormatTensor(const TensorInfo& tensor);

// Draws on standard error if that is a terminal, and erases itself.
class ProgressBar {
 public:
  // `total` is in any unit of work.
  explicit ProgressBar(int64_t total);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // `call`, reporting here, for the next `work` units.
  CallOptions Track(CallOptions call, const std::string& label, int64_t work);

 private:
  void Draw(const std::string& label, double done);

  bool visible_;
  int64_t total_;
  int64_t assigned_ = 0;
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace quantd::cli
