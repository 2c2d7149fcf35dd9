#include "common/files.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "common/local_socket.h"
#include "common/status.h"

namespace quantd {

absl::Status FileError(absl::string_view verb, absl::string_view path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " '", path, "'"));
}

absl::StatusOr<std::string> ReadText(const std::string& path) {
  constexpr size_t kMaxBytes = 256 << 20;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return FileError("open", path);
  std::string text;
  std::array<char, 16 << 10> block{};
  for (ssize_t count = 0; (count = read(file.get(), block.data(), block.size())) != 0;) {
    if (count < 0) return FileError("read", path);
    text.append(block.data(), count);
    if (text.size() > kMaxBytes) return Invalid("'", path, "' is too large for a text file");
  }
  if (absl::StartsWith(text, "\xff\xfe") || absl::StartsWith(text, "\xfe\xff")) {
    return Invalid("'", path, "' is in UTF-16; save it as UTF-8");
  }
  return std::string(absl::StripPrefix(text, "\xef\xbb\xbf"));
}

}  // namespace quantd
