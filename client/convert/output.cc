#include "client/convert/output.h"

#include <absl/strings/match.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// In the metadata of a directory's shard. Sizes and times cannot tell two fine-tunes apart.
constexpr const char* kDigestKey = "quantd_source";

// A hash of the input's tensors that a shard is made from. Each entry adds those that no earlier
// one has, while it is reading them anyway.
class SourceDigest {
 public:
  SourceDigest(const Model& model, const Shard& shard)
      : model_(model), shard_(shard), hashes_(shard.entries.size()) {
    for (size_t i = 0; i < shard.entries.size(); ++i) {
      for (const std::string& key : shard.entries[i]->sources)
        readers_.try_emplace(key, i, i).first->second.second = i;
    }
  }

  // Different entries may be added at once.
  void Add(size_t entry) {
    for (const std::string& key : shard_.entries[entry]->sources) {
      const ByteView bytes = model_.file.Find(key)->bytes;
      if (readers_.at(key).first == entry)
        hashes_[entry] = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hashes_[entry]);
    }
  }

  // Gives up the pages that no later entry reads.
  void Release(size_t entry) const {
    for (const std::string& key : shard_.entries[entry]->sources) {
      if (readers_.at(key).second == entry) Forget(model_.file.Find(key)->bytes);
    }
  }

  std::string Text() const {
    return absl::StrCat(
        absl::Hex(XXH3_64bits(hashes_.data(), AsBytes(hashes_).size()), absl::kZeroPad16));
  }

 private:
  const Model& model_;
  const Shard& shard_;
  // The first and the last entry that read each key.
  std::map<std::string_view, std::pair<size_t, size_t>> readers_;
  std::vector<uint64_t> hashes_;
};

absl::Status DeclareAll(const Shard& shard, SafetensorsWriter& writer, Record& record) {
  for (const Entry* entry : shard.entries) {
    QUANTD_RETURN_IF_ERROR(Annotate(entry->declare(writer), entry->name));
    if (entry->info) record.emplace(entry->name, *entry->info);
  }
  return absl::OkStatus();
}

absl::Status WriteShard(const Model& model, const Output& output, const Shard& shard,
                        const OutputOptions& options, Tracker& tracker) {
  SafetensorsWriter writer(shard.path, model.permissions());
  Record record = output.record;
  QUANTD_RETURN_IF_ERROR(DeclareAll(shard, writer, record));
  SourceDigest digest(model, shard);
  Metadata metadata = WithRecord(output.metadata, record);
  metadata.erase(kDigestKey);
  if (model.config) metadata[kDigestKey] = digest.Text();
  QUANTD_RETURN_IF_ERROR(writer.Begin(std::move(metadata), !options.dry_run));
  if (options.dry_run) return absl::OkStatus();
  const auto produce = [&](size_t i) {
    if (model.config) digest.Add(i);
    const absl::Status status = shard.entries[i]->produce(writer, tracker);
    digest.Release(i);
    return Annotate(status, shard.entries[i]->name);
  };
  const absl::Status produced = InParallel(shard.entries.size(), options.jobs, produce);
  // First, since a file that has changed can fail a call in any way.
  QUANTD_RETURN_IF_ERROR(model.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(produced);
  if (model.config) writer.Amend(kDigestKey, digest.Text());
  return writer.Commit();
}

}  // namespace

Entry Entry::Of(const Server& server, const std::string& name, const Value& value) {
  const auto produce = [&server, name, &value](SafetensorsWriter& writer, Tracker& tracker) {
    return value.WriteTo([&](int64_t bytes) { return tracker.Track(server.Call(), name, bytes); },
                         writer, name);
  };
  return {name,
          value.shard,
          value.sources,
          value.tensor.size(),
          std::nullopt,
          [name, &value](SafetensorsWriter& writer) { return writer.Declare(name, value.tensor); },
          produce,
          value.make != nullptr};
}

absl::StatusOr<bool> IsWritten(const Model& model, const Shard& shard, int jobs) {
  const absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(shard.path);
  SafetensorsWriter writer(shard.path, {});
  Record record;
  QUANTD_RETURN_IF_ERROR(DeclareAll(shard, writer, record));
  if (!file.ok() || !writer.Matches(*file)) return false;
  const auto written = file->metadata.find(kDigestKey);
  // The first release wrote none.
  if (written == file->metadata.end()) return true;
  SourceDigest digest(model, shard);
  QUANTD_RETURN_IF_ERROR(InParallel(shard.entries.size(), jobs, [&](size_t i) {
    digest.Add(i);
    digest.Release(i);
    return absl::OkStatus();
  }));
  if (digest.Text() == written->second) return true;
  return Invalid("'", shard.path,
                 "' is a conversion of other input; remove its directory, or name another");
}

int64_t Shard::bytes() const {
  int64_t total = 0;
  for (const Entry* entry : entries) total += entry->bytes;
  return total;
}

absl::Status WriteShards(const Model& model, const Output& output, const std::vector<Shard>& shards,
                         const OutputOptions& options, Observer& observer) {
  int64_t work = 0;
  for (const Shard& shard : shards) {
    for (const Entry* entry : shard.entries) work += entry->calls_server ? entry->bytes : 0;
  }
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  for (const Shard& shard : shards) {
    QUANTD_RETURN_IF_ERROR(WriteShard(model, output, shard, options, *tracker));
  }
  return absl::OkStatus();
}

absl::StatusOr<Written> Write(const Model& model, const Output& output,
                              const OutputOptions& options, Observer& observer) {
  if (absl::EndsWithIgnoreCase(options.path, ".gguf")) {
    return Invalid("only a GGUF file can become one, and ", model.path,
                   " is none; llama.cpp's convert_hf_to_gguf.py makes one");
  }
  if (model.config) return WriteDirectory(model, output, options, observer);
  Shard only{options.path};
  for (const Entry& entry : output.entries) only.entries.push_back(&entry);
  QUANTD_RETURN_IF_ERROR(WriteShards(model, output, {only}, options, observer));
  return Written{.bytes = only.bytes()};
}

}  // namespace quantd::convert
