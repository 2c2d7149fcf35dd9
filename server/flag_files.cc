#include "server/flag_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/files.h"
#include "common/status.h"

namespace quantd::server {
namespace {

constexpr int kMostNesting = 8;

absl::StatusOr<std::vector<std::string>> LinesOf(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  std::vector<std::string> lines;
  for (absl::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    if (line.front() != '-') {
      return Invalid("'", path, "' has a line that is no flag: ", Quoted(line));
    }
    lines.emplace_back(line);
  }
  return lines;
}

absl::Status Expand(const std::vector<std::string>& arguments, int depth,
                    std::vector<std::string>& out) {
  for (auto argument = arguments.begin(); argument != arguments.end(); ++argument) {
    absl::string_view paths = *argument;
    const bool named =
        absl::ConsumePrefix(&paths, "--flagfile") || absl::ConsumePrefix(&paths, "-flagfile");
    if (named && paths.empty() && argument + 1 != arguments.end()) {
      paths = *++argument;
    } else if (!named || !absl::ConsumePrefix(&paths, "=")) {
      out.push_back(*argument);
      continue;
    }
    for (const absl::string_view path : absl::StrSplit(paths, ',', absl::SkipEmpty())) {
      if (depth == kMostNesting) return Invalid("flag files include each other, at '", path, "'");
      QUANTD_ASSIGN_OR_RETURN(const auto lines, LinesOf(std::string(path)));
      QUANTD_RETURN_IF_ERROR(Expand(lines, depth + 1, out));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandFlagFiles(
    const std::vector<std::string>& arguments) {
  std::vector<std::string> expanded;
  QUANTD_RETURN_IF_ERROR(Expand(arguments, 0, expanded));
  return expanded;
}

}  // namespace quantd::server
