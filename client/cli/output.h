// Writes what a command makes of its input: a file for a file, and a directory for a directory.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/checkpoint.h"
#include "client/cli/model.h"
#include "client/cli/report.h"

namespace quantd::cli {

// One tensor of the output, with all of its keys.
struct Entry {
  std::string name;
  // Of the input.
  size_t shard = 0;
  // Also its units of work on the progress bar.
  int64_t bytes = 0;
  // For the record, if it is quantized.
  std::optional<QuantizedInfo> info;
  std::function<absl::Status(SafetensorsWriter&)> declare;
  // Empty for a copy. Several run at once.
  std::function<absl::Status(SafetensorsWriter&, ProgressBar&)> produce;

  static Entry Copy(const Model& model, const std::string& key, const std::string& name);
};

struct Output {
  std::vector<Entry> entries = {};
  Metadata metadata = {};
  // Of the quantized tensors that are copied.
  Record record = {};
  // For a directory: its config, and any options that change the bytes but not the entries.
  std::string config = {};
  std::string variant = {};
};

struct OutputOptions {
  std::string path;
  int jobs = 4;
  int64_t shard_mib = 2048;
  bool dry_run = false;
};

// Returns lines for the end of the report.
absl::StatusOr<std::string> Write(const Model& model, const Output& output,
                                  const OutputOptions& options);

// One file of the output.
struct Shard {
  std::string path;
  std::vector<const Entry*> entries = {};

  int64_t bytes() const;
};

// Each appears whole or not at all. A dry run only checks that they could be laid out.
absl::Status WriteShards(const Model& model, const Output& output, const std::vector<Shard>& shards,
                         const OutputOptions& options);

// Goes on from what an earlier run of the same conversion has finished.
absl::StatusOr<std::string> WriteDirectory(const Model& model, const Output& output,
                                           const OutputOptions& options);

}  // namespace quantd::cli
