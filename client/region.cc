#include "client/region.h"

#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(20);
// To pin gigabytes takes seconds.
constexpr absl::Duration kPatience = absl::Minutes(2);

}  // namespace

absl::StatusOr<Descriptor> ConnectToShare(const std::string& socket_path, const char* flag) {
  absl::StatusOr<Descriptor> socket = ConnectLocal(socket_path + kSharedMemorySuffix, kTick);
  QUANTD_RETURN_IF_ERROR(Annotate(socket.status(), absl::StrCat("no server with ", flag)));
  return socket;
}

absl::StatusOr<v1::ShareResponse> AskToShare(const Descriptor& socket,
                                             const v1::ShareRequest& request, int descriptor,
                                             absl::Duration patience, const CallOptions& call) {
  QUANTD_RETURN_IF_ERROR(SendPacket(socket, request.SerializeAsString(), descriptor));
  for (const absl::Time asked = absl::Now(); !Readable(socket, kTick);) {
    QUANTD_RETURN_IF_ERROR(CheckWanted(call));
    if (absl::Now() - asked > patience) return absl::UnavailableError("the server does not answer");
  }
  QUANTD_ASSIGN_OR_RETURN(const Packet packet, ReceivePacket(socket));
  v1::ShareResponse reply;
  if (reply.ParseFromString(packet.bytes)) return reply;
  return absl::DataLossError("the server sent a message that cannot be parsed");
}

absl::StatusOr<std::string> RegionIn(const v1::ShareResponse& reply) {
  QUANTD_RETURN_IF_ERROR(
      absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message()));
  return reply.region();
}

absl::StatusOr<std::shared_ptr<Region>> Region::Create(int64_t bytes) {
  if (bytes <= 0) return Invalid("a shared buffer cannot have ", bytes, " bytes");
  std::shared_ptr<Region> region(new Region);
  region->memory_ = Descriptor(memfd_create("quantd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int memory = region->memory_.get();
  const bool sealed = memory >= 0 && ftruncate(memory, bytes) == 0 &&
                      fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  void* address =
      sealed ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0) : MAP_FAILED;
  if (address == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot make ", bytes,
                     " bytes of shared memory: ", std::generic_category().message(errno)));
  }
  region->bytes_ = {static_cast<uint8_t*>(address), static_cast<size_t>(bytes)};
  return region;
}

Region::~Region() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<std::string> Region::Handle(const std::string& socket_path, const std::string& token,
                                           const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const auto lock, LockFor(mutex_, call));
  // The server sends nothing after its reply, so any event is the end.
  if (socket_.valid() && !Readable(socket_, absl::ZeroDuration())) return handle_;
  QUANTD_ASSIGN_OR_RETURN(Descriptor socket, ConnectToShare(socket_path, "--shared_memory_mib"));
  v1::ShareRequest request;
  request.set_token(token);
  QUANTD_ASSIGN_OR_RETURN(const v1::ShareResponse reply,
                          AskToShare(socket, request, memory_.get(), kPatience, call));
  QUANTD_ASSIGN_OR_RETURN(handle_, RegionIn(reply));
  socket_ = std::move(socket);
  return handle_;
}

}  // namespace quantd::client
