// Chooses the tensors to quantize, and gives them as their loader wants them.
#pragma once

#include <string>
#include <vector>

#include "client/convert/context.h"
#include "client/convert/conventions/checkpoint.h"
#include "client/convert/model.h"

namespace quantd::convert {

// Regular expressions.
struct Filters {
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

struct Job {
  // In the input, and in the output.
  std::string key;
  std::string name;
  TensorView stored;
  bool transpose = false;
  // Its tensor is `stored` after any transposing and narrowing.
  QuantizeOp op;
  Signature signature;

  // The values for `op`. Any that have to be made are kept in `room`.
  TensorView Values(std::vector<uint8_t>& room) const;
  // An upper bound, if a part is ragged.
  int64_t QuantizedBytes() const;
};

struct Selection {
  std::vector<Job> jobs;
  std::vector<Passed> left;
};

absl::StatusOr<Selection> Select(const Model& model, const Scheme& scheme, const Filters& filters);

}  // namespace quantd::convert
