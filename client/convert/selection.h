// Chooses the tensors to quantize and their schemes, and gives them as their loader wants them.
#pragma once

#include <string>
#include <vector>

#include "client/convert/restore.h"

namespace quantd::convert {

// Regular expressions.
struct Filters {
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

struct Rule {
  std::string pattern;
  Scheme scheme;

  // From "REGEX=SPEC". Throws FormatError.
  static Rule Parse(const std::string& text);
};

struct Recipe {
  // For the tensors that no rule matches. The first rule that does, counts.
  Scheme scheme;
  std::vector<Rule> rules = {};
  Filters filters = {};
  // Whether the config is to have the engine quantize activations as it runs.
  bool dynamic_activations = false;
  // One that takes no input of its own.
  Method method = {};
};

struct Job {
  // In the plain model, and in the output.
  std::string key;
  std::string name;
  // As the plain model has it.
  TensorInfo original;
  bool transposed = false;
  // After any transposing and narrowing.
  Value values;
  QuantizeOp op;
  // An upper bound, if a part is ragged.
  int64_t quantized_bytes = 0;
  // If the method takes it.
  ByteView importance = {};
  // Of the layers that an engine fuses with it, or empty.
  std::string group = {};
};

struct Selection {
  std::vector<Job> jobs;
  std::vector<Passed> left;
  // Those that are left, by their names in the output.
  Values copies;
  // The rest is for a directory.
  std::optional<Export> exported;
  std::vector<std::string> warnings;
};

// What is to be quantized.
struct Input {
  const Model& model;
  const Values& values;
  // Those of a file that are quantized already.
  const QuantizedTensors& quantized;
  // Whether to choose as the first release did, by names alone.
  bool as_released = false;
};

absl::StatusOr<Selection> Select(const Input& input, Recipe recipe);

}  // namespace quantd::convert
