// The server's log, on standard error. Every event is one line, whatever its text holds.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace quantd::server {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

using LogFields = std::vector<std::pair<const char*, std::variant<std::string, int64_t, double>>>;

// `format` is text or json; `level` is debug, info, warning or error. Call it before any thread
// starts. Until then, only errors are logged.
absl::Status ConfigureLog(const std::string& format, const std::string& level);
bool LogIsJson();

void Log(Level level, absl::string_view message, const LogFields& fields = {});

}  // namespace quantd::server
