#include "client/convert/hub.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <re2/re2.h>

#include <cstdlib>
#include <filesystem>

#include "common/files.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// Where huggingface_hub keeps it.
std::filesystem::path HubCache() {
  for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return std::filesystem::path(value) / below;
  }
  return {};
}

}  // namespace

absl::StatusOr<std::string> ResolveHubId(const std::string& path) {
  static const LazyRE2 kId = {R"((\w[\w.-]*/)?\w[\w.-]*)"};
  std::error_code ignored;
  if (std::filesystem::exists(std::filesystem::symlink_status(path, ignored)) ||
      !RE2::FullMatch(path, *kId) || absl::EndsWith(path, ".safetensors")) {
    return path;
  }
  const std::filesystem::path model =
      HubCache() / absl::StrCat("models--", absl::StrReplaceAll(path, {{"/", "--"}}));
  const std::string commit(absl::StripAsciiWhitespace(ReadText(model / "refs/main").value_or("")));
  const std::filesystem::path snapshot = model / "snapshots" / commit;
  if (!commit.empty() && std::filesystem::is_directory(snapshot, ignored)) return snapshot.string();
  return absl::NotFoundError(absl::StrCat(
      "cannot open '", path, "': there is no such file or directory, and no such model in ",
      HubCache().string(), ". If it is a model on the hub, fetch it with `hf download ", path,
      "`"));
}

}  // namespace quantd::convert
