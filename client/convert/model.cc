#include "client/convert/model.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <set>

#include "client/convert/containers/json.h"
#include "client/convert/conventions/record.h"
#include "client/convert/hub.h"
#include "common/files.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

absl::StatusOr<json> ReadObject(const std::string& path, std::string& text) {
  QUANTD_ASSIGN_OR_RETURN(text, ReadText(path));
  QUANTD_RETURN_IF_ERROR(CheckFetched(path, text));
  try {
    json object = ParseJson(text);
    if (object.is_object()) return object;
    return Invalid(path, " is not a JSON object");
  } catch (const std::exception& error) {
    return Invalid(path, " is not valid JSON: ", error.what());
  }
}

absl::StatusOr<ModelConfig> ReadConfig(const fs::path& directory) {
  ModelConfig config;
  QUANTD_ASSIGN_OR_RETURN(json object, ReadObject(directory / kConfigName, config.text));
  const json& vocabulary = object["vocab_size"];
  config.architecture =
      Architecture::Of(object["model_type"].is_string() ? object["model_type"] : "",
                       vocabulary.is_number_integer() ? vocabulary.get<int64_t>() : 0);
  config.dtype = TorchType(object["dtype"].is_null() ? object["torch_dtype"] : object["dtype"]);
  return config;
}

// Each shard's name, with the tensors that the index promises to be there.
using Promises = std::map<std::string, std::vector<std::string>>;

absl::StatusOr<Promises> ReadIndex(const std::string& path) {
  std::string text;
  QUANTD_ASSIGN_OR_RETURN(json index, ReadObject(path, text));
  const json& map = index["weight_map"];
  if (!map.is_object() || map.empty()) return Invalid(path, " has no weight_map");
  Promises promises;
  for (auto entry = map.begin(); entry != map.end(); ++entry) {
    if (!entry->is_string()) return Invalid(path, ": '", entry.key(), "' has no shard's name");
    const auto& shard = entry->get_ref<const std::string&>();
    // By the name alone: the shard may be a link into a cache.
    const fs::path name(shard);
    if (name.is_absolute() || std::ranges::count(name, "..") > 0 ||
        absl::StrContains(shard, '\0')) {
      return Invalid(path, ": the shard ", Quoted(shard), " leaves the model's directory");
    }
    promises[name.lexically_normal()].push_back(entry.key());
  }
  return promises;
}

absl::StatusOr<Promises> FindShards(const std::string& path, const std::set<std::string>& names) {
  // As transformers does, a single file comes before an index.
  if (names.contains("model.safetensors")) return Promises{{"model.safetensors", {}}};
  if (names.contains(kIndexName)) return ReadIndex(fs::path(path) / kIndexName);
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found),
                       [](const auto& name) { return absl::EndsWith(name, ".safetensors"); });
  if (found.size() == 1 && !absl::StrContains(found[0], "-of-")) return Promises{{found[0], {}}};
  if (!found.empty())
    return Invalid(path, " has ", absl::StrJoin(found, ", "), ", but no ", kIndexName);
  for (const std::string& name : names) {
    if (absl::EndsWith(name, ".gguf")) {
      return Invalid(path, " has only the GGUF file ", name, "; give that file's path");
    }
    if (IsPickle(name)) {
      return Invalid(path, " has only the PyTorch pickle ", name,
                     ", which could run code; convert it to safetensors first");
    }
  }
  if (names.contains("snapshots")) {
    return Invalid(path, " is a cache of revisions; name one of the directories in its snapshots/");
  }
  return Invalid(path, " has no safetensors file");
}

// `homes` has the shard that the index gives for each key.
absl::Status AddShard(Model& model, const std::string& name, const Promises& promises,
                      const std::map<std::string, std::string>& homes) {
  const fs::path path = fs::path(model.path) / name;
  if (std::error_code ignored; !fs::exists(path, ignored)) {
    return absl::NotFoundError(
        absl::StrCat("the shard '", path.string(), "' is missing",
                     fs::is_symlink(path, ignored) ? ": its link is broken" : ""));
  }
  QUANTD_ASSIGN_OR_RETURN(SafetensorsFile shard, SafetensorsFile::Open(path));
  for (const std::string& key : promises.at(name)) {
    if (shard.Find(key) == nullptr)
      return Invalid(shard.path, " lacks '", key, "', which the index puts there");
  }
  for (const auto& [key, tensor] : shard.tensors) {
    // An older copy, over which the index has put another file's.
    if (const auto home = homes.find(key); home != homes.end() && home->second != name) continue;
    if (!model.shard_of.emplace(key, model.shards.size()).second) {
      return Invalid("'", key, "' is in both ", model.shards[model.shard_of[key]].path, " and ",
                     shard.path);
    }
    model.file.tensors[key] = tensor;
  }
  model.shards.push_back(std::move(shard));
  return absl::OkStatus();
}

absl::Status MergeMetadata(Model& model) {
  Record record;
  for (const SafetensorsFile& shard : model.shards) {
    QUANTD_ASSIGN_OR_RETURN(Record part, ReadRecord(shard));
    record.merge(part);
    model.file.metadata.insert(shard.metadata.begin(), shard.metadata.end());
  }
  model.file.metadata = WithRecord(model.file.metadata, record);
  return absl::OkStatus();
}

absl::Status OpenDirectory(Model& model) {
  QUANTD_ASSIGN_OR_RETURN(std::set<std::string> names, ListDirectory(model.path));
  QUANTD_ASSIGN_OR_RETURN(const Promises promises, FindShards(model.path, names));
  std::map<std::string, std::string> homes;
  for (const auto& [name, keys] : promises) {
    for (const std::string& key : keys) homes[key] = name;
  }
  for (const auto& shard : promises)
    QUANTD_RETURN_IF_ERROR(AddShard(model, shard.first, promises, homes));
  if (!names.contains(kConfigName)) {
    return Invalid(model.path, " has no ", kConfigName,
                   ", so it is not a whole model; name a safetensors file to convert that alone");
  }
  QUANTD_ASSIGN_OR_RETURN(model.config, ReadConfig(model.path));
  // Other libraries' settings are looked for beside this path.
  model.file.path = fs::path(model.path) / "";
  std::erase_if(names, [&](const std::string& name) {
    return promises.contains(name) || name == kConfigName || name == kIndexName;
  });
  QUANTD_ASSIGN_OR_RETURN(model.companions, FindCompanions(model.path, names));
  return MergeMetadata(model);
}

}  // namespace

absl::StatusOr<Model> Model::Open(const std::string& path) {
  Model model;
  QUANTD_ASSIGN_OR_RETURN(model.path, ResolveHubId(path));
  if (std::error_code ignored; fs::is_directory(model.path, ignored)) {
    QUANTD_RETURN_IF_ERROR(OpenDirectory(model));
    return model;
  }
  QUANTD_ASSIGN_OR_RETURN(model.file, SafetensorsFile::Open(path));
  for (const auto& tensor : model.file.tensors) model.shard_of[tensor.first] = 0;
  model.shards = {model.file};
  return model;
}

Values Model::Tensors() const {
  Values values;
  for (const auto& [key, tensor] : file.tensors)
    values.emplace_hint(values.end(), key, Value{tensor, shard_of.at(key), {key}});
  return values;
}

absl::Status Model::CheckUnchanged() const {
  for (const SafetensorsFile& shard : shards) QUANTD_RETURN_IF_ERROR(shard.CheckUnchanged());
  return absl::OkStatus();
}

std::filesystem::perms Model::permissions() const {
  auto common = fs::perms::all;
  for (const SafetensorsFile& shard : shards) common &= shard.permissions();
  return common;
}

void Forget(ByteView mapped) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t skip = -reinterpret_cast<uintptr_t>(mapped.data()) % page;
  if (mapped.size() < skip + page) return;
  madvise(const_cast<uint8_t*>(mapped.data()) + skip, (mapped.size() - skip) / page * page,
          MADV_DONTNEED);
}

}  // namespace quantd::convert
