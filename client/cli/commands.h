// quantctl's commands, apart from the parsing of their arguments.
#pragma once

#include <absl/status/status.h>
#include <absl/time/clock.h>

#include <optional>
#include <string>
#include <vector>

#include "client/cli/output.h"
#include "client/cli/selection.h"
#include "quantd/client.h"

namespace quantd::cli {

struct Server {
  Client client;
  // For each call.
  absl::Duration timeout;

  CallOptions Call() const { return {.deadline = absl::Now() + timeout}; }
};

absl::Status Info(const Server& server);

struct QuantizeArgs {
  std::string in;
  OutputOptions output;
  Scheme scheme;
  Filters filters;
  bool skip_error = false;
};
absl::Status Quantize(const Server& server, const QuantizeArgs& args);

struct DequantizeArgs {
  std::string in;
  OutputOptions output;
  ReadHints hints;
};
absl::Status Dequantize(const Server& server, const DequantizeArgs& args);

struct CompareArgs {
  std::string in;
  std::vector<Scheme> schemes;
  Filters filters;
  int jobs = OutputOptions().jobs;
  int worst = 3;
  bool json = false;
};
absl::Status Compare(const Server& server, const CompareArgs& args);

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
