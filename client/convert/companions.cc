#include "client/convert/companions.h"

#include <absl/strings/match.h>
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "client/convert/containers/json.h"
#include "common/files.h"
#include "common/local_socket.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

namespace fs = std::filesystem;

constexpr int kMostDepth = 8;

bool EndsWithAny(const std::string& name, std::initializer_list<const char*> suffixes) {
  return std::ranges::any_of(suffixes, [&](const char* one) { return absl::EndsWith(name, one); });
}

bool HoldsWeights(const std::string& name) {
  return IsPickle(name) ||
         EndsWithAny(name, {".safetensors", ".gguf", ".h5", ".msgpack", ".ot", ".onnx",
                            ".onnx_data", ".tflite", ".npz", ".index.json"});
}

absl::Status CheckReadable(const fs::path& path) {
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) {
    return Invalid("'", path.string(), "' is a broken link, or not a regular file");
  }
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string start(64, '\0');
  if (!file.valid() || read(file.get(), start.data(), start.size()) < 0)
    return FileError("read", path.string());
  const bool needed =
      EndsWithAny(path, {".json", ".model", ".txt", ".tiktoken", ".jinja"}) || HoldsWeights(path);
  return needed ? CheckFetched(path, start) : absl::OkStatus();
}

// sentence-transformers keeps each of its later modules in a directory, with any weights.
std::set<std::string> ModuleDirectories(const fs::path& directory) {
  std::set<std::string> names;
  try {
    for (const Json& module : ParseJson(ReadText(directory / "modules.json").value_or("[]"))) {
      const fs::path path = module.at("path").get<std::string>();
      if (!path.empty()) names.insert(*path.lexically_normal().begin());
    }
  } catch (const std::exception&) {
    // It is some other program's file, which is copied like the rest.
    names.clear();
  }
  return names;
}

absl::Status AddTree(const fs::path& root, const fs::path& below, int depth,
                     std::vector<std::string>& files) {
  if (std::error_code ignored; !fs::is_directory(root / below, ignored)) {
    files.push_back(below);
    return absl::OkStatus();
  }
  if (depth == kMostDepth) return Invalid("'", (root / below).string(), "' is nested too deeply");
  QUANTD_ASSIGN_OR_RETURN(const std::set<std::string> names, ListDirectory(root / below));
  for (const std::string& name : names) {
    // A link to a directory could lead anywhere.
    std::error_code ignored;
    if (fs::is_symlink(root / below / name, ignored) &&
        fs::is_directory(root / below / name, ignored))
      continue;
    QUANTD_RETURN_IF_ERROR(AddTree(root, below / name, depth + 1, files));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Companions> FindCompanions(const std::string& directory,
                                          const std::set<std::string>& names) {
  const fs::path root = directory;
  const std::set<std::string> modules = ModuleDirectories(root);
  Companions companions;
  for (const std::string& name : names) {
    std::error_code ignored;
    const bool needed = modules.contains(name);
    const bool linked =
        fs::is_symlink(root / name, ignored) && fs::is_directory(root / name, ignored);
    // A conversion's own output is no companion, whether or not it has weights yet.
    const bool foreign = (linked && name != "additional_chat_templates") || name == "lost+found" ||
                         name == "__pycache__" || fs::exists(root / name / ".quantctl", ignored);
    std::vector<std::string> files;
    if (needed || !foreign) QUANTD_RETURN_IF_ERROR(AddTree(root, name, 0, files));
    if (!needed && (foreign || std::ranges::any_of(files, HoldsWeights))) {
      companions.others.push_back(name);
      continue;
    }
    for (const std::string& file : files) QUANTD_RETURN_IF_ERROR(CheckReadable(root / file));
    companions.files.insert(companions.files.end(), files.begin(), files.end());
  }
  return companions;
}

absl::StatusOr<std::set<std::string>> ListDirectory(const std::string& directory) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(directory, error)) {
    if (const std::string name = entry.path().filename(); name[0] != '.') names.insert(name);
  }
  if (error) return Invalid("cannot list '", directory, "': ", error.message());
  return names;
}

bool IsPickle(const std::string& name) {
  return EndsWithAny(name, {".bin", ".pt", ".pth", ".ckpt"});
}

absl::Status CheckFetched(const std::string& path, absl::string_view start) {
  if (!absl::StartsWith(start, "version https://git-lfs")) return absl::OkStatus();
  return Invalid(path, " is a Git LFS pointer; fetch the real file with `git lfs pull`");
}

}  // namespace quantd::convert
