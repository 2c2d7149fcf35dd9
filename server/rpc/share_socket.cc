#include "server/rpc/share_socket.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/files.h"
#include "common/status.h"
#include "quantd/v1/quantizer.pb.h"

namespace quantd::server {
namespace {

constexpr int64_t kMostRegions = 512;
// For a new connection to send its request.
constexpr std::chrono::seconds kPatience(5);

}  // namespace

absl::StatusOr<std::unique_ptr<ShareSocket>> ShareSocket::Listen(const std::string& path,
                                                                 Regions& regions, Tokens& tokens,
                                                                 int64_t max_connections) {
  std::unique_ptr<ShareSocket> socket(new ShareSocket(path, regions, tokens, max_connections));
  QUANTD_ASSIGN_OR_RETURN(socket->listener_, ListenLocal(path, SOCK_SEQPACKET));
  socket->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!socket->stop_.valid()) return FileError("serve", path);
  socket->thread_ = std::thread(&ShareSocket::Serve, socket.get());
  return socket;
}

ShareSocket::~ShareSocket() {
  if (listener_.valid()) unlink(path_.c_str());
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
  for (const Owner& owner : owners_) ReleaseAll(owner);
}

void ShareSocket::Serve() {
  while (true) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Owner& owner : owners_) watched.push_back({owner.socket->get(), POLLIN, 0});
    poll(watched.data(), watched.size(), 1000);
    if (watched[0].revents != 0) return;
    auto event = watched.begin() + 2;
    for (auto owner = owners_.begin(); owner != owners_.end(); ++event) {
      const bool late = !owner->known && Clock::now() - owner->since > kPatience;
      if (event->revents != 0 ? Answer(*owner) : !late) {
        ++owner;
      } else {
        ReleaseAll(*owner);
        owner = owners_.erase(owner);
      }
    }
    if (watched[1].revents != 0) Accept();
  }
}

void ShareSocket::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket.valid()) {
    // Out of descriptors, most likely, and poll would return at once.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  } else if (std::ssize(owners_) < std::min(2 * kMostRegions, max_connections_)) {
    owners_.push_back({std::make_shared<Descriptor>(std::move(socket))});
  }
}

bool ShareSocket::Answer(Owner& owner) {
  const absl::StatusOr<Packet> packet = ReceivePacket(*owner.socket);
  if (!packet.ok() || owner.spent) return false;
  const absl::StatusOr<std::string> region = Obey(owner, *packet);
  v1::ShareResponse reply;
  reply.set_code(region.status().raw_code());
  reply.set_message(std::string(region.status().message()));
  reply.set_region(region.value_or(""));
  // One allocation that cannot be mapped leaves the others shared.
  return SendPacket(*owner.socket, reply.SerializeAsString()).ok() &&
         (region.ok() || (owner.known && !owner.spent));
}

absl::StatusOr<std::string> ShareSocket::Obey(Owner& owner, const Packet& packet) {
  owner.known = false;
  v1::ShareRequest request;
  if (!request.ParseFromString(packet.bytes)) return Invalid("the message is not a ShareRequest");
  QUANTD_RETURN_IF_ERROR(tokens_.Check(request.token()).status());
  const bool for_device = request.has_device() || !request.release().empty();
  if (!for_device && !packet.descriptor.valid()) {
    return Invalid("no descriptor came with the request");
  }
  if (std::ssize(owners_) > kMostRegions && owner.regions.empty()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the server has ", kMostRegions, " regions, which is its limit"));
  }
  owner.known = true;
  owner.spent = !for_device;
  if (owner.regions.erase(request.release()) > 0) regions_.Release(request.release());
  if (for_device && !request.has_device()) return request.release();
  const v1::DeviceAllocation& device = request.device();
  QUANTD_ASSIGN_OR_RETURN(
      std::string region,
      for_device ? regions_.Import(device.gpu_uuid(), device.ipc_handle(), owner.socket)
                 : regions_.Register(packet.descriptor.get()));
  owner.regions.insert(region);
  return region;
}

void ShareSocket::ReleaseAll(const Owner& owner) {
  for (const std::string& region : owner.regions) regions_.Release(region);
}

}  // namespace quantd::server
