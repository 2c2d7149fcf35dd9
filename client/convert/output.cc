#include "client/convert/output.h"

#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

absl::Status WriteShard(const Output& output, const Shard& shard, const OutputOptions& options,
                        Tracker& tracker) {
  SafetensorsWriter writer(shard.path);
  Record record = output.record;
  for (const Entry* entry : shard.entries) {
    QUANTD_RETURN_IF_ERROR(Annotate(entry->declare(writer), entry->name));
    if (entry->info) record.emplace(entry->name, *entry->info);
  }
  if (options.dry_run) return absl::OkStatus();
  QUANTD_RETURN_IF_ERROR(writer.Begin(WithRecord(output.metadata, record)));
  const auto produce = [&](size_t i) {
    const Entry& entry = *shard.entries[i];
    return entry.produce ? Annotate(entry.produce(writer, tracker), entry.name) : absl::OkStatus();
  };
  QUANTD_RETURN_IF_ERROR(InParallel(shard.entries.size(), options.jobs, produce));
  return writer.Commit();
}

}  // namespace

Entry Entry::Copy(const Model& model, const std::string& key, const std::string& name) {
  const StoredTensor* tensor = model.file.Find(key);
  return {name,
          model.shard_of.at(key),
          std::ssize(tensor->bytes),
          std::nullopt,
          [name, tensor](SafetensorsWriter& writer) { return writer.Declare(name, *tensor); },
          nullptr};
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
    for (const Entry* entry : shard.entries) work += entry->produce ? entry->bytes : 0;
  }
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  for (const Shard& shard : shards) {
    QUANTD_RETURN_IF_ERROR(WriteShard(output, shard, options, *tracker));
    for (const auto& tensor : model.shards[shard.entries[0]->shard].tensors)
      Forget(tensor.second.bytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<Written> Write(const Model& model, const Output& output,
                              const OutputOptions& options, Observer& observer) {
  if (model.config) return WriteDirectory(model, output, options, observer);
  Shard only{options.path};
  for (const Entry& entry : output.entries) only.entries.push_back(&entry);
  QUANTD_RETURN_IF_ERROR(WriteShards(model, output, {only}, options, observer));
  return Written{.bytes = only.bytes()};
}

}  // namespace quantd::convert
