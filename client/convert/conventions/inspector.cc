#include "client/convert/conventions/inspector.h"

#include <absl/strings/match.h>

#include <filesystem>
#include <fstream>

namespace quantd::convert {
namespace {

Json ReadBeside(const std::string& path) {
  const std::filesystem::path directory = std::filesystem::path(path).parent_path();
  for (const char* name : {"quantize_config.json", "quant_config.json", "config.json"}) {
    std::ifstream stream(directory / name);
    if (!stream) continue;
    Json config = Json::parse(stream, nullptr, false);
    Require(config.is_object(), (directory / name).string(), " is not a JSON object");
    if (!absl::StartsWith(name, "config")) return config;
    for (const char* key : {"quantization", "quantization_config"}) {
      if (config[key].is_object()) return config[key];
    }
  }
  return Json::object();
}

}  // namespace

const Json& Inspector::Config() const {
  if (!config_) config_ = ReadBeside(file_.path);
  return *config_;
}

}  // namespace quantd::convert
