// Writes what a conversion makes of its input: a file for a file, and a directory for a directory.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "client/convert/context.h"
#include "client/convert/conventions/checkpoint.h"
#include "client/convert/model.h"

namespace quantd::convert {

// One tensor of the output, with all of its keys.
struct Entry {
  std::string name;
  // Of the input: where it lies, and the keys that it is made from.
  size_t shard = 0;
  std::vector<std::string> sources;
  int64_t bytes = 0;
  // For the record, if it is quantized.
  std::optional<QuantizedInfo> info;
  std::function<absl::Status(SafetensorsWriter&)> declare;
  // Several run at once. One that calls the server reports `bytes` units of work.
  std::function<absl::Status(SafetensorsWriter&, Tracker&)> produce;
  bool calls_server = true;

  // The server and the value must outlive it.
  static Entry Of(const Server& server, const std::string& name, const Value& value);
};

struct Output {
  std::vector<Entry> entries = {};
  Metadata metadata = {};
  // Of the quantized tensors that are copied.
  Record record = {};
  // For a directory: its config, and any options that change the bytes but not the entries.
  std::string config = {};
  std::string variant = {};
  // What the first release planned for the same command, if it took that. Only names, sizes,
  // schemes and the two fields above count: they tell whether it began a directory.
  std::function<std::optional<Output>()> released = nullptr;
};

struct OutputOptions {
  std::string path;
  int jobs = std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 4, 8);
  int64_t shard_mib = 2048;
  bool dry_run = false;
  // For a GGUF model that is split: as many files again, and not one.
  bool keep_split = false;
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

// Whether the file at the shard's path is that shard, finished. Fails if it is one of the same
// form, but made from other values.
absl::StatusOr<bool> IsWritten(const Model& model, const Shard& shard, int jobs);

// Each appears whole or not at all. A dry run only checks that they could be laid out.
absl::Status WriteShards(const Model& model, const Output& output, const std::vector<Shard>& shards,
                         const OutputOptions& options, Observer& observer);

// Goes on from what an earlier run of the same conversion has finished.
absl::StatusOr<Written> WriteDirectory(const Model& model, const Output& output,
                                       const OutputOptions& options, Observer& observer);

}  // namespace quantd::convert
