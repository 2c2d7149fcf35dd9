// Tries a scheme on a file or a model, and writes nothing.
#pragma once

#include "client/convert/measure.h"

namespace quantd::convert {

struct TrialLayer {
  std::string name;
  int64_t elements = 0;
  int64_t bytes = 0;
  Error error = {};
};

struct Trial {
  std::string scheme;
  // The worst first.
  std::vector<TrialLayer> layers;
  std::vector<Passed> left;
  std::vector<std::string> warnings;
  std::string method;
  TrialLayer total = {};
  // With the tensors that are left.
  int64_t model_bytes = 0;
};

// Adds the jobs to the trial. Those of one tensor, which follow each other, make one layer.
absl::Status Measure(const Server& server, const std::vector<Job>& jobs, int at_once,
                     Observer& observer, Trial& trial);

// `jobs` tensors are measured at a time.
absl::StatusOr<Trial> Try(const Server& server, const Model& model, const Recipe& recipe, int jobs,
                          Observer& observer);

}  // namespace quantd::convert
