// Unix sockets that keep message boundaries and carry file descriptors.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <string>
#include <utility>

namespace quantd {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  bool valid() const { return number_ >= 0; }
  // For a new owner.
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Shared memory is passed on the socket whose path is the gRPC socket's with this added.
inline constexpr const char* kSharedMemorySuffix = ".shm";

// Fails unless a server may take the path: nothing is there, or a socket that nobody listens on,
// which is removed.
absl::Status ClaimSocketPath(const std::string& path);

// The socket is open to its group. `type` is SOCK_SEQPACKET, or SOCK_STREAM for gRPC.
absl::StatusOr<Descriptor> ListenLocal(const std::string& path, int type);
// `timeout` holds for each use of the socket. UNAVAILABLE if nobody listens.
absl::StatusOr<Descriptor> ConnectLocal(const std::string& path, absl::Duration timeout);

struct Packet {
  std::string bytes;
  // The first that came with it, if any did.
  Descriptor descriptor;
};

absl::Status SendPacket(const Descriptor& socket, const std::string& bytes, int descriptor = -1);
// UNAVAILABLE once the peer has gone.
absl::StatusOr<Packet> ReceivePacket(const Descriptor& socket);
// Whether a packet, or the connection's end, comes within that time.
bool Readable(const Descriptor& socket, absl::Duration within);
// Whether the peer has said, or says within that time, that it will send no more.
bool HasHungUp(const Descriptor& socket, absl::Duration within = absl::ZeroDuration());

}  // namespace quantd
