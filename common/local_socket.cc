#include "common/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "common/status.h"

namespace quantd {
namespace {

constexpr size_t kMaxPacketBytes = 16 << 10;

absl::Status SocketError(absl::string_view what) {
  return absl::UnavailableError(absl::StrCat(what, ": ", std::generic_category().message(errno)));
}

struct Address {
  sockaddr_un local{};

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local); }
};

absl::StatusOr<Address> AddressOf(const std::string& path) {
  Address address;
  address.local.sun_family = AF_UNIX;
  if (path.size() >= sizeof(address.local.sun_path)) {
    return Invalid("the socket path '", path, "' is longer than ",
                   sizeof(address.local.sun_path) - 1, " bytes");
  }
  path.copy(address.local.sun_path, path.size());
  return address;
}

bool Poll(const Descriptor& socket, int16_t events, absl::Duration within) {
  pollfd watched{socket.get(), events, 0};
  timespec left = absl::ToTimespec(within);
  // The system call, unlike its wrapper, counts the time down across interruptions.
  return TEMP_FAILURE_RETRY(syscall(SYS_ppoll, &watched, 1, &left, nullptr, 0)) > 0;
}

// One message, with room for one descriptor.
struct Envelope {
  Envelope(const char* data, size_t size) : vector{const_cast<char*>(data), size} {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec vector;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor::~Descriptor() {
  if (valid()) close(number_);
}

absl::Status ClaimSocketPath(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(const Address address, AddressOf(path));
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) return absl::OkStatus();
  if (!S_ISSOCK(status.st_mode)) return Invalid("'", path, "' exists and is not a socket");
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), address.get(), sizeof(address)) == 0 || errno != ECONNREFUSED) {
    return absl::UnavailableError(absl::StrCat("another program listens on '", path, "'"));
  }
  return unlink(path.c_str()) == 0 ? absl::OkStatus() : SocketError("cannot remove '" + path + "'");
}

absl::StatusOr<Descriptor> ListenLocal(const std::string& path, int type) {
  QUANTD_RETURN_IF_ERROR(ClaimSocketPath(path));
  QUANTD_ASSIGN_OR_RETURN(const Address address, AddressOf(path));
  Descriptor listener(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (bind(listener.get(), address.get(), sizeof(address)) != 0 || chmod(path.c_str(), 0660) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SocketError("cannot listen on '" + path + "'");
  }
  return listener;
}

absl::StatusOr<Descriptor> ConnectLocal(const std::string& path, absl::Duration timeout) {
  QUANTD_ASSIGN_OR_RETURN(const Address address, AddressOf(path));
  Descriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  // A limit of 0 would mean none.
  const timeval limit =
      absl::ToTimeval(std::clamp(timeout, absl::Milliseconds(1), absl::Hours(24)));
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &limit, sizeof(limit));
  }
  if (connect(connection.get(), address.get(), sizeof(address)) != 0) {
    return SocketError("cannot connect to '" + path + "'");
  }
  return connection;
}

absl::Status SendPacket(const Descriptor& socket, const std::string& bytes, int descriptor) {
  Envelope envelope(bytes.data(), bytes.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  if (descriptor < 0) envelope.header.msg_controllen = 0;
  if (sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0) return absl::OkStatus();
  return SocketError("cannot write to the local socket");
}

absl::StatusOr<Packet> ReceivePacket(const Descriptor& socket) {
  Packet packet{std::string(kMaxPacketBytes, '\0'), Descriptor()};
  Envelope envelope(packet.bytes.data(), packet.bytes.size());
  ssize_t size = 0;
  do {
    size = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  } while (size < 0 && errno == EINTR);
  if (size < 0) return SocketError("cannot read from the local socket");
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    // The padding leaves room for a second descriptor, which must be closed too.
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof(int));
      Descriptor received(number);
      if (at == 0) packet.descriptor = std::move(received);
    }
  }
  if (size == 0 && !packet.descriptor.valid()) {
    return absl::UnavailableError("the local socket was closed");
  }
  packet.bytes.resize(size);
  return packet;
}

bool Readable(const Descriptor& socket, absl::Duration within) {
  return Poll(socket, POLLIN, within);
}

bool HasHungUp(const Descriptor& socket, absl::Duration within) {
  return Poll(socket, POLLRDHUP, within);
}

}  // namespace quantd
