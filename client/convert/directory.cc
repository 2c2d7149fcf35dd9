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

// A shard of the input is never joined with another, but may be cut.
std::vector<Shard> PlanShards(const Output& output, const OutputOptions& options) {
  std::multimap<std::pair<size_t, std::string>, const Entry*> order;
  for (const Entry& entry : output.entries) order.insert({{entry.shard, entry.name}, &entry});
  std::vector<Shard> shards;
  int64_t bytes = 0;
  for (const auto& [key, entry] : order) {
    bytes += entry->bytes;
    if (shards.empty() || shards.back().entries[0]->shard != entry->shard ||
        bytes > options.shard_mib << 20) {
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

// Covers all that decides the shards' bytes. To hash the input itself would take as long as to
// convert it, so its files count by size and time.
absl::StatusOr<std::string> Stamp(const Model& model, const Output& output,
                                  const std::vector<Shard>& shards) {
  std::string facts = output.config + output.variant;
  for (const SafetensorsFile& input : model.shards) {
    struct stat status{};
    if (stat(input.path.c_str(), &status) != 0) return FileError("open", input.path);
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

absl::Status WriteText(const fs::path& path, const std::string& text) {
  QUANTD_ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(path));
  QUANTD_RETURN_IF_ERROR(file->Write(0, AsBytes(text)));
  return file->Commit();
}

absl::Status CopyFile(const fs::path& from, const fs::path& to) {
  const Descriptor source(open(from.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!source.valid()) return FileError("open", from.string());
  QUANTD_ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(to));
  std::vector<uint8_t> block(1 << 20);
  for (int64_t at = 0, count = 0; (count = read(source.get(), block.data(), block.size())) != 0;
       at += count) {
    if (count < 0) return FileError("read", from.string());
    QUANTD_RETURN_IF_ERROR(file->Write(at, ByteView(block).first(count)));
  }
  return file->Commit();
}

// Whether the directory holds this same conversion, whole or in part. Fails if it holds anything
// else.
absl::StatusOr<bool> Resumes(const fs::path& directory, const std::string& stamp) {
  std::error_code error;
  if (!fs::exists(directory, error)) return false;
  if (!fs::is_directory(directory, error))
    return Invalid("'", directory.string(), "' exists and is not a directory");
  const absl::StatusOr<std::string> earlier = ReadText(directory / kStampName);
  if (earlier.ok() && *earlier == stamp) return true;
  for (const auto& entry : fs::directory_iterator(directory, error)) {
    const std::string name = entry.path().filename();
    if (name[0] == '.' || name == "lost+found") continue;
    return Invalid(
        "'", directory.string(), "' ",
        earlier.ok() ? "holds a conversion of other input, or with other options" : "is not empty",
        "; remove it, or name another directory");
  }
  return false;
}

// The lock lasts as long as the result.
absl::StatusOr<Descriptor> Claim(const fs::path& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  if (error) return Invalid("cannot create '", directory.string(), "': ", error.message());
  Descriptor lock(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock.valid()) return FileError("open", directory.string());
  // Some network file systems have no such locks.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Invalid("another quantctl is writing to '", directory.string(), "'");
  }
  return lock;
}

absl::Status WriteIndex(const fs::path& directory, const std::vector<Shard>& shards) {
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
  return WriteText(directory / kIndexName, index.dump(2) + "\n");
}

}  // namespace

absl::StatusOr<Written> WriteDirectory(const Model& model, const Output& output,
                                       const OutputOptions& options, Observer& observer) {
  const fs::path directory = options.path;
  const std::vector<Shard> shards = PlanShards(output, options);
  QUANTD_ASSIGN_OR_RETURN(const std::string stamp, Stamp(model, output, shards));
  std::vector<std::string> companions = model.companions;
  // GPTQ's and AWQ's settings, which would be wrong for the output.
  std::erase_if(companions, [](const auto& name) {
    return name == "quantize_config.json" || name == "quant_config.json";
  });

  QUANTD_ASSIGN_OR_RETURN(const Descriptor lock, options.dry_run ? Descriptor() : Claim(directory));
  QUANTD_ASSIGN_OR_RETURN(const bool resumes, Resumes(directory, stamp));
  std::vector<Shard> missing;
  std::ranges::copy_if(shards, std::back_inserter(missing), [&](const Shard& shard) {
    return !resumes || !SafetensorsFile::Open(shard.path).ok();
  });
  if (!options.dry_run && !resumes)
    QUANTD_RETURN_IF_ERROR(WriteText(directory / kStampName, stamp));
  QUANTD_RETURN_IF_ERROR(WriteShards(model, output, missing, options, observer));
  if (!options.dry_run) {
    if (shards.size() > 1) QUANTD_RETURN_IF_ERROR(WriteIndex(directory, shards));
    for (const std::string& name : companions) {
      QUANTD_RETURN_IF_ERROR(CopyFile(fs::path(model.path) / name, directory / name));
    }
    // So that no crash leaves the config without the rest.
    fsync(lock.get());
    QUANTD_RETURN_IF_ERROR(WriteText(directory / kConfigName, output.config));
  }
  Written written{0, 0, shards.size(), shards.size() - missing.size(), companions, model.others};
  for (const auto& tensor : model.file.tensors)
    written.input_bytes += std::ssize(tensor.second.bytes);
  for (const Shard& shard : shards) written.bytes += shard.bytes();
  return written;
}

}  // namespace quantd::convert
