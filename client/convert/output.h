// Writes what a conversion makes of its input: a file for a file, and a directory for a directory.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/context.h"
#include "client/convert/conventions/checkpoint.h"
#include "client/convert/model.h"

namespace quantd::convert {

// One tensor of the output, with all of its keys.
struct Entry {
  std::string name;
  // Of the input.
  size_t shard = 0;
  // Also its units of work for the tracker.
  int64_t bytes = 0;
  // For the record, if it is quantized.
  std::optional<QuantizedInfo> info;
  std::function<absl::Status(SafetensorsWriter&)> declare;
  // Empty for a copy. Several run at once.
  std::function<absl::Status(SafetensorsWriter&, Tracker&)> produce;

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

// What was written, or in a dry run what would be.
struct Written {
  int64_t input_bytes = 0;
  int64_t bytes = 0;
  // The rest is for a directory. A file has no shards.
  size_t shards = 0;
  // Of those, how many an earlier run had finished.
  size_t resumed = 0;
  std::vector<std::string> copied = {};
  std::vector<std::string> not_copied = {};
};

absl::StatusOr<Written> Write(const Model& model, const Output& output,
                              const OutputOptions& options, Observer& observer);

// One file of the output.
struct Shard {
  std::string path;
  std::vector<const Entry*> entries = {};

  int64_t bytes() const;
};

// Each appears whole or not at all. A dry run only checks that they could be laid out.
absl::Status WriteShards(const Model& model, const Output& output, const std::vector<Shard>& shards,
                         const OutputOptions& options, Observer& observer);

// Goes on from what an earlier run of the same conversion has finished.
absl::StatusOr<Written> WriteDirectory(const Model& model, const Output& output,
                                       const OutputOptions& options, Observer& observer);

}  // namespace quantd::convert
