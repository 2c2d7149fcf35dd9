#include "server/rpc/log.h"

#include <absl/strings/ascii.h>
#include <grpc/support/log.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/status.h"

namespace quantd::server {
namespace {

constexpr std::array kLevelNames = {"debug", "info", "warning", "error"};

struct Settings {
  Settings() { logger.set_level(spdlog::level::err); }

  spdlog::logger logger{"quantd", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  bool json = false;
};

// Never destroyed, since gRPC's threads may log while the process exits.
Settings& TheSettings() {
  static auto* const kSettings = new Settings;
  return *kSettings;
}

spdlog::level::level_enum Spdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

// In ASCII, with U+FFFD for bytes that are not UTF-8.
std::string Json(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

absl::Status ConfigureLog(const std::string& format, const std::string& level) {
  if (format != "text" && format != "json") {
    return Invalid("--log_format is ", Quoted(format), "; it must be text or json");
  }
  Settings& settings = TheSettings();
  settings.json = format == "json";
  settings.logger.set_pattern(settings.json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v})"
                                            : "%Y-%m-%dT%H:%M:%S.%eZ %l: %v",
                              spdlog::pattern_time_type::utc);
  const auto* name = std::find(kLevelNames.begin(), kLevelNames.end(), level);
  if (name == kLevelNames.end()) {
    return Invalid("--log_level is ", Quoted(level), "; it must be debug, info, warning or error");
  }
  settings.logger.set_level(Spdlog(static_cast<Level>(name - kLevelNames.begin())));
#ifdef QUANTD_GRPC_LOG_HOOK
  gpr_set_log_function([](gpr_log_func_args* event) {
    Log(event->severity == GPR_LOG_SEVERITY_ERROR ? Level::kWarning : Level::kDebug, event->message,
        {{"source", "grpc"}});
  });
#endif
  return absl::OkStatus();
}

bool LogIsJson() { return TheSettings().json; }

void Log(Level level, absl::string_view message, const LogFields& fields) {
  Settings& settings = TheSettings();
  if (!settings.logger.should_log(Spdlog(level))) return;
  std::string line(message);
  if (settings.json) {
    line = R"("message":)" + Json(line);
  } else {
    std::replace_if(line.begin(), line.end(), absl::ascii_iscntrl, '?');
  }
  for (const auto& [name, value] : fields) {
    const std::string text = std::visit([](const auto& held) { return Json(held); }, value);
    absl::StrAppend(&line, settings.json ? ",\"" : " ", name, settings.json ? "\":" : "=", text);
  }
  settings.logger.log(Spdlog(level), spdlog::string_view_t(line));
}

}  // namespace quantd::server
