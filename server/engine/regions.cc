#include "server/engine/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <openssl/rand.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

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

absl::Status SharedParts::CheckOwners() const {
  const Descriptor* checked = nullptr;
  for (const auto& [name, place] : parts) {
    if (place.owner == nullptr || std::exchange(checked, place.owner) == place.owner) continue;
    if (HasHungUp(*place.owner)) {
      return absl::NotFoundError(absl::StrCat("the region of part '", name, "' was given up"));
    }
  }
  return absl::OkStatus();
}

struct Regions::Region {
  explicit Region(Budget& budget) : claim(budget) {}

  Budget::Claim claim;
  int64_t bytes = 0;
  // These two are for device memory.
  std::shared_ptr<const Descriptor> owner;
  size_t device = 0;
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
  QUANTD_ASSIGN_OR_RETURN(region->pin, devices_[0]->driver().Pin(region->mapping.get(), bytes));
  return Add(std::move(region));
}

absl::StatusOr<std::string> Regions::Import(const std::string& gpu_uuid,
                                            const std::string& ipc_handle,
                                            std::shared_ptr<const Descriptor> owner) {
  if (allocations_.limit() == 0) {
    return absl::FailedPreconditionError("the server runs without --share_device_memory");
  }
  const auto device =
      std::ranges::find(devices_, gpu_uuid, [](const auto& one) { return one->properties().uuid; });
  if (device == devices_.end()) {
    return absl::FailedPreconditionError("the server does not have that GPU");
  }
  auto region = std::make_shared<Region>(allocations_);
  if (!region->claim.Resize(1)) {
    return absl::ResourceExhaustedError(absl::StrCat("the server has mapped ", allocations_.limit(),
                                                     " allocations, which is its limit"));
  }
  QUANTD_ASSIGN_OR_RETURN(Driver::Imported imported, (*device)->driver().Import(ipc_handle));
  region->bytes = imported.bytes;
  region->owner = std::move(owner);
  region->device = device - devices_.begin();
  region->mapping = std::move(imported.memory);
  return Add(std::move(region));
}

absl::StatusOr<std::string> Regions::Add(std::shared_ptr<Region> region) {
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
    SharedParts::Place place{{found->second, region.mapping.get() + entry.offset},
                             region.owner.get()};
    if (place.owner != nullptr) {
      if (std::exchange(resolved.device, region.device).value_or(region.device) != region.device) {
        return absl::FailedPreconditionError(what + " is not on the GPU of the other parts");
      }
      place.usable_in_place =
          reinterpret_cast<uintptr_t>(place.start.get()) % format::kAlignment == 0 &&
          std::cmp_less_equal(format::RoundUp(part->bytes(), format::kAlignment),
                              size - entry.offset);
    }
    if (!resolved.parts.emplace(entry.part, place).second) return Invalid(what, " is named twice");
  }
  return resolved;
}

}  // namespace quantd::server
