#include "server/rpc/log.h"

#include <absl/strings/ascii.h>
#include <absl/time/clock.h>
#include <grpc/support/log.h>
#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/status.h"

#ifndef QUANTD_GRPC_LOG_HOOK
#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#endif

namespace quantd::server {
namespace {

constexpr std::array kLevelNames = {"debug", "info", "warning", "error"};
constexpr size_t kQueuedLines = 4096;

struct Settings {
  Settings() { logger->set_level(spdlog::level::err); }

  std::shared_ptr<spdlog::async_logger> LoggerTo(spdlog::sinks_init_list sinks) const {
    return std::make_shared<spdlog::async_logger>("quantd", sinks, queue,
                                                  spdlog::async_overflow_policy::overrun_oldest);
  }

  std::shared_ptr<spdlog::details::thread_pool> queue =
      std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
  std::shared_ptr<spdlog::async_logger> logger =
      LoggerTo({std::make_shared<spdlog::sinks::stderr_sink_mt>()});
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

#ifdef QUANTD_GRPC_LOG_HOOK
void TakeOverGrpcLog() {
  gpr_set_log_function([](gpr_log_func_args* event) {
    Log(event->severity == GPR_LOG_SEVERITY_ERROR ? Level::kWarning : Level::kDebug, event->message,
        {{"source", "grpc"}});
  });
}
#else
void TakeOverGrpcLog() {
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& event) override {
      Log(event.log_severity() >= absl::LogSeverity::kError ? Level::kWarning : Level::kDebug,
          event.text_message(), {{"source", "grpc"}});
      if (event.log_severity() == absl::LogSeverity::kFatal) FlushLog(absl::Seconds(1));
    }
  };
  static auto* const kSink = new Sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(kSink);
}
#endif

}  // namespace

absl::Status ConfigureLog(const std::string& format, const std::string& level) {
  if (format != "text" && format != "json") {
    return Invalid("--log_format is ", Quoted(format), "; it must be text or json");
  }
  Settings& settings = TheSettings();
  settings.json = format == "json";
  settings.logger->set_pattern(settings.json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v})"
                                             : "%Y-%m-%dT%H:%M:%S.%eZ %l: %v",
                               spdlog::pattern_time_type::utc);
  const auto* name = std::find(kLevelNames.begin(), kLevelNames.end(), level);
  if (name == kLevelNames.end()) {
    return Invalid("--log_level is ", Quoted(level), "; it must be debug, info, warning or error");
  }
  settings.logger->set_level(Spdlog(static_cast<Level>(name - kLevelNames.begin())));
  TakeOverGrpcLog();
  return absl::OkStatus();
}

bool LogIsJson() { return TheSettings().json; }

void Log(Level level, absl::string_view message, const LogFields& fields) {
  Settings& settings = TheSettings();
  if (!settings.logger->should_log(Spdlog(level))) return;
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
  settings.logger->log(Spdlog(level), spdlog::string_view_t(line));
}

void FlushLog(absl::Duration patience) {
  const Settings& settings = TheSettings();
  // A line for nobody. Once that has left the queue, those before it have been written.
  settings.LoggerTo({})->critical("");
  const absl::Time give_up = absl::Now() + patience;
  while (settings.queue->queue_size() > 0 && absl::Now() < give_up) {
    absl::SleepFor(absl::Milliseconds(1));
  }
}

int64_t DroppedLogLines() { return static_cast<int64_t>(TheSettings().queue->overrun_counter()); }

}  // namespace quantd::server
