// What quantctl shows: tables, sizes and the progress bar.
#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "client/convert/output.h"
#include "common/mutex.h"

namespace quantd::cli {

using Row = std::vector<std::string>;

// Names come from files, and must not steer the terminal.
std::string Printable(std::string text);

// Prints to standard output. `align` has an 'l' or an 'r' for each column.
void PrintTable(const std::string& align, const std::vector<Row>& rows);

// The lines that close a conversion's report.
void PrintWritten(const convert::Written& written, const convert::OutputOptions& options);

void PrintVerdicts(const std::vector<convert::Verdict>& verdicts);
void PrintWarnings(const std::vector<std::string>& warnings, std::ostream& out = std::cout);

double BitsEach(int64_t bytes, int64_t elements);
std::string FormatBytes(int64_t bytes);
std::string FormatRate(int64_t bytes, absl::Duration time);
std::string FormatTensor(const TensorInfo& tensor);

// Draws on standard error if that is a terminal, and erases itself. Thread-safe.
class ProgressBar : public convert::Tracker {
 public:
  // `total` is in any unit of work.
  explicit ProgressBar(int64_t total);
  ~ProgressBar() override;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  CallOptions Track(CallOptions call, const std::string& label, int64_t work) override;

 private:
  void Advance(const std::string& label, double work);

  bool visible_;
  int64_t total_;
  Mutex mutex_;
  double done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time drawn_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

class Terminal : public convert::Observer {
 public:
  void Leaves(const std::vector<convert::Passed>& tensors) override;
  void Drops(const std::vector<convert::Passed>& tensors) override;
  std::unique_ptr<convert::Tracker> Starts(int64_t total) override {
    return std::make_unique<ProgressBar>(total);
  }
};

}  // namespace quantd::cli
