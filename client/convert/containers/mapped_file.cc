#include "client/convert/containers/mapped_file.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/files.h"
#include "common/status.h"

namespace quantd::convert {

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& path, absl::string_view kind) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return FileError("open", path);
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  MappedFile file{path, nullptr};
  if (fstat(descriptor, &file.status) != 0) return FileError("open", path);
  if (!S_ISREG(file.status.st_mode)) {
    return Invalid("'", path, "' is ",
                   S_ISDIR(file.status.st_mode) ? "a directory" : "a pipe or a device", ", not ",
                   kind);
  }
  if (const auto size = static_cast<size_t>(file.status.st_size); size > 0) {
    void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return FileError("map", path);
    file.mapping.reset(address, [size](void* mapped) { munmap(mapped, size); });
  }
  return file;
}

absl::Status MappedFile::CheckUnchanged() const {
  struct stat now{};
  if (stat(path.c_str(), &now) != 0 || now.st_ino != status.st_ino) return absl::OkStatus();
  const auto marks = [](const struct stat& of) {
    return std::tie(of.st_size, of.st_mtim.tv_sec, of.st_mtim.tv_nsec, of.st_ctim.tv_sec,
                    of.st_ctim.tv_nsec);
  };
  if (marks(now) == marks(status)) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("the input '", path, "' was ",
                                         now.st_size < status.st_size ? "truncated" : "changed",
                                         " while it was being read"));
}

const char* Impostor(ByteView bytes) {
  const absl::string_view content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (content.empty()) return "it is empty";
  if (absl::StartsWith(content, "version https://git-lfs")) {
    return "it is a Git LFS pointer; fetch the real file with `git lfs pull`";
  }
  if (absl::StartsWith(content, "GGUF")) return "it is a GGUF file";
  if (absl::StartsWith(content, "PK\x03\x04") || absl::StartsWith(content, "\x80\x02")) {
    return "it is a PyTorch pickle or a zip archive";
  }
  if (absl::StartsWith(content, "\x93NUMPY")) return "it is a NumPy file";
  if (absl::StartsWith(content, "<")) return "it is a web page";
  return "it does not start with a header";
}

}  // namespace quantd::convert
