// Writes a model's directory. Each file appears whole, and config.json last, so no loader takes an
// unfinished directory for a model.
#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "client/convert/output.h"
#include "common/files.h"
#include "common/local_socket.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

namespace fs = std::filesystem;

// Says which conversion a directory holds. Its first line is its format's version.
constexpr const char* kStampName = ".quantctl";

// So that a shard's header stays within the format's 100 MB. The first release had no such limit.
constexpr size_t kMostEntries = 40000;
constexpr size_t kReleasedEntries = SIZE_MAX;

// A shard of the input is never joined with another, but may be cut.
std::vector<Shard> PlanShards(const Output& output, const OutputOptions& options,
                              size_t most_entries) {
  std::multimap<std::pair<size_t, std::string>, const Entry*> order;
  for (const Entry& entry : output.entries) order.insert({{entry.shard, entry.name}, &entry});
  std::vector<Shard> shards;
  int64_t bytes = 0;
  for (const auto& [key, entry] : order) {
    bytes += entry->bytes;
    if (shards.empty() || shards.back().entries[0]->shard != entry->shard ||
        bytes > options.shard_mib << 20 || shards.back().entries.size() == most_entries) {
      shards.emplace_back();
      bytes = entry->bytes;
    }
    shards.back().entries.push_back(entry);
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string number = absl::StrFormat("-%05d-of-%05d", i + 1, shards.size());
    shards[i].path =
        fs::path(options.path) / ("model" + (shards.size() > 1 ? number : "") + ".safetensors");
  }
  return shards;
}

// Covers the plan, and the input's sizes and times. Each shard has a hash of its own values.
std::string Stamp(const Model& model, const Output& output, const std::vector<Shard>& shards) {
  std::string facts = output.config + output.variant;
  for (const SafetensorsFile& input : model.shards) {
    const struct stat& status = input.status;
    absl::StrAppend(&facts, status.st_size, " ", status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec,
                    "\n");
  }
  for (const Shard& shard : shards) {
    for (const Entry* entry : shard.entries) {
      absl::StrAppend(&facts, entry->name, " ", entry->bytes, " ",
                      entry->info ? ToString(entry->info->scheme) : "", "\n");
    }
    facts += "\n";
  }
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(AsBytes(facts).data(), facts.size(), AsMutableBytes(digest).data());
  return absl::StrCat("1\n", absl::BytesToHexString(digest), "\n");
}

fs::perms PermissionsOf(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).permissions();
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

absl::Status WriteText(const fs::path& path, const std::string& text, fs::perms source) {
  QUANTD_ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(path, source));
  QUANTD_RETURN_IF_ERROR(file->Write(0, AsBytes(text)));
  return file->Commit();
}

// It is open to no one who cannot read `like`. One that exists stays as it is.
absl::Status MakeDirectory(const fs::path& directory, const fs::path& like) {
  std::error_code error;
  const fs::path whole = (directory / "").parent_path();
  if (whole.has_parent_path()) fs::create_directories(whole.parent_path(), error);
  if (error) return Invalid("cannot create '", directory.string(), "': ", error.message());
  const mode_t mode = 0700 | (static_cast<mode_t>(PermissionsOf(like)) & 0077);
  return mkdir(whole.c_str(), mode) == 0 || errno == EEXIST
             ? absl::OkStatus()
             : FileError("create", directory.string());
}

absl::Status CopyCompanion(const fs::path& input, const fs::path& output, const fs::path& name) {
  fs::path below;
  for (const fs::path& step : name.parent_path()) {
    below /= step;
    QUANTD_RETURN_IF_ERROR(MakeDirectory(output / below, input / below));
  }
  const fs::path from = input / name;
  const Descriptor source(open(from.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!source.valid()) return FileError("open", from.string());
  QUANTD_ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(output / name, PermissionsOf(from)));
  std::vector<uint8_t> block(1 << 20);
  for (int64_t at = 0, count = 0; (count = read(source.get(), block.data(), block.size())) != 0;
       at += count) {
    if (count < 0) return FileError("read", from.string());
    QUANTD_RETURN_IF_ERROR(file->Write(at, ByteView(block).first(count)));
  }
  return file->Commit();
}

// What is still to be done in a directory.
struct Remainder {
  std::vector<Shard> shards;
  // Files of the first release's plan that this one has no place for.
  std::vector<fs::path> stale = {};
  bool stamped = false;
};

// The first release chose layers by other rules, and its config may be wrong. Those of its shards
// that are still right are kept.
absl::Status FindStale(const Output& released, const Output& output,
                       const std::vector<Shard>& shards, const OutputOptions& options,
                       Remainder& remainder) {
  const fs::path directory = options.path;
  for (const Shard& old : PlanShards(released, options, kReleasedEntries)) {
    const auto in = [&](const std::vector<Shard>& list) {
      return std::ranges::count(list, old.path, &Shard::path) > 0;
    };
    if (Exists(old.path) && (!in(shards) || in(remainder.shards)))
      remainder.stale.emplace_back(old.path);
  }
  const absl::StatusOr<std::string> config = ReadText(directory / kConfigName);
  if (config.ok() && *config != released.config && *config != output.config &&
      !remainder.stale.empty()) {
    return Invalid("'", options.path,
                   "' has to be converted again, but its config was edited; move that away, or "
                   "name another directory");
  }
  if (!remainder.stale.empty()) remainder.stale.push_back(directory / kIndexName);
  // First, so that no loader takes the directory for finished.
  if (config.ok() && *config == released.config)
    remainder.stale.insert(remainder.stale.begin(), directory / kConfigName);
  return absl::OkStatus();
}

// Fails if the directory holds anything but this same conversion, whole or in part.
absl::StatusOr<Remainder> Inspect(const Model& model, const Output& output,
                                  const std::vector<Shard>& shards, const OutputOptions& options) {
  const fs::path directory = options.path;
  std::error_code error;
  if (!Exists(directory)) return Remainder{shards};
  if (!fs::is_directory(directory, error))
    return Invalid("'", options.path, "' exists and is not a directory");
  const absl::StatusOr<std::string> earlier = ReadText(directory / kStampName);
  Remainder remainder{.shards = {},
                      .stamped = earlier.ok() && *earlier == Stamp(model, output, shards)};
  std::optional<Output> released =
      earlier.ok() && !remainder.stamped ? output.released() : std::nullopt;
  if (released &&
      *earlier != Stamp(model, *released, PlanShards(*released, options, kReleasedEntries)))
    released.reset();
  if (!remainder.stamped && !released) {
    QUANTD_ASSIGN_OR_RETURN(std::set<std::string> names, ListDirectory(directory));
    names.erase("lost+found");
    if (names.empty()) return Remainder{shards};
    return Invalid(
        "'", options.path, "' ",
        earlier.ok() ? "holds a conversion of other input, or with other options" : "is not empty",
        "; remove it, or name another directory");
  }
  for (const Shard& shard : shards) {
    QUANTD_ASSIGN_OR_RETURN(const bool written, IsWritten(model, shard, options.jobs));
    if (!written) remainder.shards.push_back(shard);
  }
  if (released) QUANTD_RETURN_IF_ERROR(FindStale(*released, output, shards, options, remainder));
  return remainder;
}

// The lock lasts as long as the result.
absl::StatusOr<Descriptor> Claim(const fs::path& directory, const Model& model) {
  QUANTD_RETURN_IF_ERROR(MakeDirectory(directory, model.path));
  if (std::error_code ignored; !fs::is_directory(directory, ignored)) {
    return Invalid("'", directory.string(), "' exists and is not a directory");
  }
  Descriptor lock(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock.valid()) return FileError("open", directory.string());
  // Some network file systems have no such locks.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Invalid("another quantctl is writing to '", directory.string(), "'");
  }
  return lock;
}

absl::Status WriteIndex(const fs::path& directory, const std::vector<Shard>& shards,
                        fs::perms source) {
  nlohmann::json map;
  size_t total = 0;
  for (const Shard& shard : shards) {
    QUANTD_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(shard.path));
    for (const auto& [key, tensor] : file.tensors) {
      if (map.contains(key)) return Invalid("the output would have two tensors named '", key, "'");
      map[key] = fs::path(shard.path).filename().string();
      total += tensor.bytes.size();
    }
  }
  const nlohmann::json index = {{"metadata", {{"total_size", total}}}, {"weight_map", map}};
  return WriteText(directory / kIndexName, index.dump(2) + "\n", source);
}

}  // namespace

absl::StatusOr<Written> WriteDirectory(const Model& model, const Output& output,
                                       const OutputOptions& options, Observer& observer) {
  const fs::path directory = options.path;
  const std::vector<Shard> shards = PlanShards(output, options, kMostEntries);
  std::vector<std::string> companions = model.companions.files;
  // They describe the input's quantization, and would be wrong for the output.
  std::erase_if(companions,
                [](const auto& name) { return std::ranges::count(kSettingsFiles, name) > 0; });

  QUANTD_ASSIGN_OR_RETURN(const Descriptor lock,
                          options.dry_run ? Descriptor() : Claim(directory, model));
  QUANTD_ASSIGN_OR_RETURN(const Remainder remainder, Inspect(model, output, shards, options));
  if (!options.dry_run && !remainder.stamped) {
    for (const fs::path& path : remainder.stale) {
      if (unlink(path.c_str()) != 0 && errno != ENOENT) return FileError("remove", path.string());
    }
    QUANTD_RETURN_IF_ERROR(
        WriteText(directory / kStampName, Stamp(model, output, shards), model.permissions()));
  }
  QUANTD_RETURN_IF_ERROR(WriteShards(model, output, remainder.shards, options, observer));
  // Files that are there already may have been edited since, so they stay.
  if (!options.dry_run) {
    if (shards.size() > 1 && !Exists(directory / kIndexName))
      QUANTD_RETURN_IF_ERROR(WriteIndex(directory, shards, model.permissions()));
    for (const std::string& name : companions) {
      if (!Exists(directory / name))
        QUANTD_RETURN_IF_ERROR(CopyCompanion(model.path, directory, name));
    }
    // So that no crash leaves the config without the rest.
    fsync(lock.get());
    if (!Exists(directory / kConfigName)) {
      QUANTD_RETURN_IF_ERROR(WriteText(directory / kConfigName, output.config,
                                       PermissionsOf(fs::path(model.path) / kConfigName)));
    }
  }
  Written written{0,
                  0,
                  shards.size(),
                  shards.size() - remainder.shards.size(),
                  companions,
                  model.companions.others};
  for (const auto& tensor : model.file.tensors)
    written.input_bytes += std::ssize(tensor.second.bytes);
  for (const Shard& shard : shards) written.bytes += shard.bytes();
  return written;
}

}  // namespace quantd::convert
