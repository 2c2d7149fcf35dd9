// quantctl's commands, apart from the parsing of their arguments.
#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>
#include <vector>

#include "client/convert/gguf/convert.h"

namespace quantd::cli {

using convert::DequantizeArgs;
using convert::Server;

absl::Status Info(const Server& server);

struct QuantizeArgs : convert::QuantizeArgs {
  // For a GGUF file, but for the filters and the method.
  convert::GgufRecipe gguf = {};
};
absl::Status Quantize(const Server& server, const QuantizeArgs& args);

absl::Status Dequantize(const Server& server, const DequantizeArgs& args);

struct CompareArgs {
  std::string in;
  std::vector<Scheme> schemes;
  // For a GGUF file, in their place.
  std::vector<convert::Mix> mixes;
  std::string imatrix;
  // Each is tried with each scheme. With none, that is `nearest`.
  std::vector<Method> methods;
  convert::Filters filters;
  int jobs = convert::OutputOptions().jobs;
  int worst = 3;
  bool json = false;
};
absl::Status Compare(const Server& server, const CompareArgs& args);

struct LayersArgs {
  std::string in;
};
absl::Status Layers(const Server& server, const LayersArgs& args);

struct MatmulArgs {
  std::string weights;
  std::string x;
  std::string out;
  // Names of tensors; empty if not given.
  std::string weight;
  std::string input;
  std::string bias;
  std::string input_stats;
  bool transpose = true;
  std::optional<float> threshold;
  std::optional<Scheme> scheme;
  std::optional<DType> dtype;
  std::optional<DType> activations;
};
absl::Status Matmul(const Server& server, const MatmulArgs& args);

struct BenchArgs {
  Scheme scheme;
  std::vector<int64_t> sizes_mib = {1, 16, 256};
  std::vector<int> concurrency = {1, 4};
  int repeat = 5;
  std::vector<int64_t> rows = {1, 16};
  double seconds = 0.5;
};
absl::Status Bench(const Server& server, const BenchArgs& args);

}  // namespace quantd::cli
