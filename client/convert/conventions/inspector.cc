#include "client/convert/conventions/inspector.h"

#include <absl/strings/match.h>

#include <filesystem>

#include "common/files.h"

namespace quantd::convert {
namespace {

// Null if there is no such file.
Json ReadObject(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> text = ReadText(path);
  if (absl::IsNotFound(text.status())) return nullptr;
  Require(text.ok(), text.status().message());
  try {
    Json object = ParseJson(*text);
    if (object.is_object()) return object;
  } catch (const std::exception& error) {
    Reject(path.string(), " is not a JSON object: ", error.what());
  }
  Reject(path.string(), " is not a JSON object");
}

}  // namespace

const Json& SectionOf(const Json& config) {
  for (const char* key : kSectionKeys) {
    if (const Json& section = Member(config, key); section.is_object() && !section.empty())
      return section;
  }
  for (auto tower = config.begin(); tower != config.end(); ++tower) {
    if (!tower->is_object() || !absl::EndsWith(tower.key(), "_config")) continue;
    if (const Json& section = SectionOf(*tower); !section.is_null()) return section;
  }
  static const Json kNone;
  return kNone;
}

Json SettingsBeside(const std::string& path) {
  const std::filesystem::path directory = std::filesystem::path(path).parent_path();
  Json settings = SectionOf(ReadObject(directory / "config.json"));
  if (settings.is_null()) settings = Json::object();
  for (const char* name : kSettingsFiles) {
    const Json own = ReadObject(directory / name);
    if (own.is_null()) continue;
    // ModelOpt's has its settings one level down.
    settings.update(own.contains("producer") ? Member(own, "quantization") : own);
  }
  return settings;
}

const Json& Inspector::Config() const {
  if (!config_) config_ = SettingsBeside(file_.path);
  return *config_;
}

}  // namespace quantd::convert
