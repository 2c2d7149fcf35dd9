#include "client/convert/containers/atomic_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>

#include "common/files.h"
#include "common/status.h"

namespace quantd::convert {

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(const std::string& path,
                                                               std::filesystem::perms source) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // A rename would put a plain file in the place of a device or a pipe.
  const fs::file_status existing = fs::status(path, ignored);
  if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    return Invalid("cannot write '", path, "': it exists and is not a regular file");
  }
  if (fs::exists(existing)) source &= existing.permissions();
  // Its owner may always change it, even where the source is a read-only copy.
  const mode_t mode = 0600 | (static_cast<mode_t>(source) & 0066);
  const fs::path parent = fs::path(path).parent_path();
  const fs::path directory = parent.empty() ? "." : parent;
  std::unique_ptr<AtomicFile> file(new AtomicFile);
  file->path_ = path;
  file->temporary_ = directory / absl::StrCat(".quantctl-", absl::Hex(std::random_device()()));
  // Giving a nameless file a name goes through /proc.
  if (fs::exists("/proc/self/fd", ignored)) {
    file->descriptor_ = open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
  }
  if (file->descriptor_ < 0) {
    file->descriptor_ = open(file->temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    if (file->descriptor_ < 0) return FileError("create", path);
    file->named_ = true;
  }
  return file;
}

AtomicFile::~AtomicFile() {
  if (!mapped_.empty()) munmap(mapped_.data(), mapped_.size());
  if (descriptor_ >= 0) close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

// pwrite locks the whole file. In memory that is the limit, and threads can share a mapping
// instead.
void AtomicFile::Expect(int64_t bytes) {
  struct statfs system{};
  if (fstatfs(descriptor_, &system) != 0 || system.f_type != TMPFS_MAGIC ||
      ftruncate(descriptor_, bytes) != 0)
    return;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (address != MAP_FAILED) mapped_ = {static_cast<uint8_t*>(address), static_cast<size_t>(bytes)};
}

bool AtomicFile::WriteMapped(int64_t offset, ByteView bytes) {
  if (bytes.size() < (64 << 10) || offset + bytes.size() > mapped_.size()) return false;
  const int64_t lead = offset % getpagesize();
  uint8_t* pages = mapped_.data() + offset - lead;
  // MADV_POPULATE_WRITE, which the headers of glibc before 2.35 lack.
  constexpr int kPopulateWrite = 23;
  // On a full file system this fails, where a plain store would raise SIGBUS.
  if (madvise(pages, lead + bytes.size(), kPopulateWrite) != 0) return false;
  std::memcpy(pages + lead, bytes.data(), bytes.size());
  madvise(pages, lead + bytes.size(), MADV_DONTNEED);
  return true;
}

absl::Status AtomicFile::Write(int64_t offset, ByteView bytes) {
  if (WriteMapped(offset, bytes)) return absl::OkStatus();
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0) return FileError("write", path_);
    bytes.remove_prefix(written);
    offset += written;
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Read(int64_t offset, MutableByteView out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0) return FileError("read back", path_);
    if (count == 0) {
      return absl::DataLossError(absl::StrCat("'", path_, "' is shorter than written"));
    }
    out.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  if (fsync(descriptor_) != 0) return FileError("write", path_);
  if (!named_) {
    const std::string self = absl::StrCat("/proc/self/fd/", descriptor_);
    named_ = linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (!named_ || rename(temporary_.c_str(), path_.c_str()) != 0) return FileError("create", path_);
  named_ = false;
  return absl::OkStatus();
}

}  // namespace quantd::convert
