// The server's log, on standard error. Every event is one line, whatever its text holds. A thread
// of its own writes them, so a reader that stops costs the oldest lines and holds up nobody.
#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace quantd::server {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

using LogFields = std::vector<std::pair<const char*, std::variant<std::string, int64_t, double>>>;

// `format` is text or json; `level` is debug, info, warning or error. Call it before any other
// thread starts. Until then, only errors are logged.
absl::Status ConfigureLog(const std::string& format, const std::string& level);
bool LogIsJson();

void Log(Level level, absl::string_view message, const LogFields& fields = {});
// Waits until all that has been logged is written, or for that long.
void FlushLog(absl::Duration patience);
int64_t DroppedLogLines();

}  // namespace quantd::server
