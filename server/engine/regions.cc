#include "server/engine/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <openssl/rand.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <system_error>

#include "common/status.h"

namespace quantd::server {
namespace {

// Touching a page that the owner has cut off, or a huge page that the system lacks, would kill the
// server with SIGBUS.
absl::StatusOr<int64_t> TrustedSize(int descriptor) {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return Invalid("the descriptor is not a memfd sealed with F_SEAL_SHRINK");
  }
  struct statfs system{};
  struct stat status{};
  if (fstatfs(descriptor, &system) != 0 || system.f_type == HUGETLBFS_MAGIC) {
    return Invalid("a memfd made with MFD_HUGETLB cannot be shared");
  }
  if (fstat(descriptor, &status) != 0 || status.st_size <= 0) return Invalid("the memfd is empty");
  return status.st_size;
}

const Part* PartNamed(const Signature& signature, const std::string& name) {
  for (const auto* parts : {&signature.inputs, &signature.outputs}) {
    for (const Part& part : *parts) {
      if (part.name == name) return &part;
    }
  }
  return nullptr;
}

}  // namespace

struct Regions::Region {
  explicit Region(Budget& budget) : claim(budget) {}

  Budget::Claim claim;
  int64_t bytes = 0;
  std::shared_ptr<uint8_t> mapping;
  std::shared_ptr<void> pin;
};

absl::StatusOr<std::string> Regions::Register(int descriptor) {
  auto region = std::make_shared<Region>(budget_);
  QUANTD_ASSIGN_OR_RETURN(const int64_t bytes, TrustedSize(descriptor));
  if (!region->claim.Resize(bytes)) {
    return absl::ResourceExhaustedError(absl::StrCat("the region has ", bytes, " bytes, and ",
                                                     budget_.used(), " of ", budget_.limit(),
                                                     " are in use (--shared_memory_mib)"));
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    return Invalid("cannot map the memfd for writing: ", std::generic_category().message(errno));
  }
  region->bytes = bytes;
  region->mapping.reset(static_cast<uint8_t*>(address), [bytes](void* at) { munmap(at, bytes); });
  QUANTD_ASSIGN_OR_RETURN(region->pin, driver_.Pin(region->mapping.get(), bytes));

  std::array<char, 16> secret{};
  if (RAND_bytes(reinterpret_cast<uint8_t*>(secret.data()), secret.size()) != 1) {
    return absl::InternalError("the system has no randomness for a handle");
  }
  std::string handle = absl::BytesToHexString({secret.data(), secret.size()});
  const Lock lock(mutex_);
  regions_[handle] = std::move(region);
  return handle;
}

void Regions::Release(const std::string& handle) {
  Lock lock(mutex_);
  const auto released = regions_.extract(handle);
  // Unpinning is slow.
  lock.Release();
}

absl::StatusOr<SharedParts> Regions::Resolve(const std::vector<SharedPart>& shared,
                                             const Signature& signature) const {
  SharedParts resolved;
  for (const SharedPart& entry : shared) {
    const std::string what = "options.shared: part " + Quoted(entry.part);
    const Part* part = PartNamed(signature, entry.part);
    if (part == nullptr) return Invalid(what, " is not one of this operation's");
    if (part->ragged) return Invalid(what, " has no fixed size, so it cannot be shared");
    const Lock lock(mutex_);
    const auto found = regions_.find(entry.region);
    if (found == regions_.end()) return absl::NotFoundError(what + " is in an unknown region");
    const Region& region = *found->second;
    const auto size = static_cast<uint64_t>(region.bytes);
    if (entry.offset > size || static_cast<uint64_t>(part->bytes()) > size - entry.offset) {
      return Invalid(what, " has ", part->bytes(), " bytes at offset ", entry.offset,
                     ", but its region has ", size);
    }
    const std::shared_ptr<uint8_t> start(found->second, region.mapping.get() + entry.offset);
    if (!resolved.parts.emplace(entry.part, start).second) return Invalid(what, " is named twice");
  }
  return resolved;
}

}  // namespace quantd::server
