#include "client/cli/report.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <re2/re2.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

namespace quantd::cli {
namespace {

constexpr const char* kEraseLine = "\r\033[K";

// In characters of UTF-8.
size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

void PrintPassed(const char* head, const std::vector<convert::Passed>& tensors) {
  if (tensors.empty()) return;
  std::vector<Row> table = {{head, "why"}};
  for (const auto& [name, reason] : tensors) table.push_back({name, reason});
  PrintTable("ll", table);
  std::cout << '\n' << std::flush;
}

}  // namespace

std::string Printable(std::string text) {
  // First what is not UTF-8; then the controls of C0 and C1, and those that reorder text.
  text = convert::Json::parse(
             convert::Json(text).dump(-1, ' ', false, convert::Json::error_handler_t::replace))
             .get<std::string>();
  static const LazyRE2 kControls = {R"([\p{Cc}\x{2028}-\x{202e}\x{2066}-\x{2069}])"};
  RE2::GlobalReplace(&text, *kControls, "?");
  return text;
}

void PrintTable(const std::string& align, const std::vector<Row>& rows) {
  std::vector<size_t> widths(align.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - Width(row[i]), ' ');
      absl::StrAppend(&line, align[i] == 'r' ? padding + row[i] : row[i] + padding, "  ");
    }
    std::cout << absl::StripTrailingAsciiWhitespace(Printable(line)) << '\n';
  }
}

void Terminal::Leaves(const std::vector<convert::Passed>& tensors) {
  PrintPassed("left as it is", tensors);
}

void Terminal::Drops(const std::vector<convert::Passed>& tensors) {
  PrintPassed("dropped", tensors);
}

void PrintWritten(const convert::Written& written, const convert::OutputOptions& options) {
  if (written.shards == 0 && !options.dry_run) return;
  std::cout << (options.dry_run ? "\nDry run: " : "\n") << Printable(options.path)
            << (options.dry_run ? " would have " : " has ") << FormatBytes(written.bytes);
  if (written.shards > 0) {
    std::cout << " in " << written.shards << (written.shards == 1 ? " shard" : " shards")
              << ", from " << FormatBytes(written.input_bytes);
  }
  std::cout << ".\n";
  if (written.resumed > 0) {
    std::cout << "Resumed: an earlier run had finished " << written.resumed << " of them.\n";
  }
  for (const auto& [what, names] :
       {std::pair{"With them: ", &written.copied}, {"Not copied: ", &written.not_copied}}) {
    if (!names->empty()) std::cout << what << Printable(absl::StrJoin(*names, ", ")) << '\n';
  }
}

void PrintVerdicts(const std::vector<convert::Verdict>& verdicts) {
  constexpr std::array kHeads = {"Loads in ", "Not tried in ", "Does not load in "};
  for (const convert::Verdict& verdict : verdicts) {
    std::cout << kHeads.at(static_cast<size_t>(verdict.outcome)) << verdict.engine
              << (verdict.reason.empty() ? "" : ": ") << Printable(verdict.reason) << ".\n";
  }
}

void PrintWarnings(const std::vector<std::string>& warnings, std::ostream& out) {
  for (const std::string& warning : warnings) out << "Warning: " << Printable(warning) << ".\n";
}

double BitsEach(int64_t bytes, int64_t elements) {
  return 8 * static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(elements, 1));
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto size = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTP";
  for (; size >= 1024 && unit[1] != 0; ++unit) size /= 1024;
  return absl::StrFormat("%.1f %ciB", size, *unit);
}

std::string FormatRate(int64_t bytes, absl::Duration time) {
  const double seconds = std::max(absl::ToDoubleSeconds(time), 1e-9);
  return absl::StrFormat("%.0f MB/s", static_cast<double>(bytes) / seconds / 1e6);
}

std::string FormatTensor(const TensorInfo& tensor) {
  return absl::StrCat(std::string(Name(tensor.dtype)), " ", ToString(tensor.shape));
}

ProgressBar::ProgressBar(int64_t total) : visible_(isatty(STDERR_FILENO) != 0), total_(total) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::cerr << kEraseLine;
}

CallOptions ProgressBar::Track(CallOptions call, const std::string& label, int64_t work) {
  if (!visible_) return call;
  call.progress = [this, label, work, counted = 0.0](const Progress& progress) mutable {
    const auto moved = static_cast<double>(progress.bytes_sent + progress.bytes_received);
    const auto all = static_cast<double>(progress.bytes_to_send + progress.bytes_to_receive);
    const double now = static_cast<double>(work) * moved / std::max(all, 1.0);
    Advance(label, now - std::exchange(counted, now));
  };
  return call;
}

void ProgressBar::Advance(const std::string& label, double work) {
  constexpr size_t kCells = 30;
  const Lock lock(mutex_);
  done_ += work;
  if (absl::Now() - drawn_ < absl::Milliseconds(50)) return;
  drawn_ = absl::Now();
  const double done = done_ / std::max(static_cast<double>(total_), 1.0);
  std::string bar(static_cast<size_t>(done * kCells), '#');
  bar.resize(kCells, '-');
  const std::string line = absl::StrFormat("[%s] %3.0f%% %s", bar, done * 100, Printable(label));
  winsize window{};
  const bool sized = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  std::cerr << kEraseLine << line.substr(0, sized ? window.ws_col - 1 : 79) << std::flush;
}

}  // namespace quantd::cli
