#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <mutex>
#include <string>

#include "common/local_socket.h"
#include "quantd/client.h"
#include "quantd/v1/quantizer.pb.h"

namespace quantd::client {

// These three speak to a server's socket for shared memory. `flag` is the one that opens it.
absl::StatusOr<Descriptor> ConnectToShare(const std::string& socket_path, const char* flag);
absl::StatusOr<v1::ShareResponse> AskToShare(const Descriptor& socket,
                                             const v1::ShareRequest& request, int descriptor,
                                             absl::Duration patience, const CallOptions& call);
absl::StatusOr<std::string> RegionIn(const v1::ShareResponse& reply);

// A sealed memfd, mapped here and offered to a server. Thread-safe.
class Region {
 public:
  static absl::StatusOr<std::shared_ptr<Region>> Create(int64_t bytes);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  MutableByteView bytes() const { return bytes_; }

  // The server's name for it. It is offered again if the server that had it has gone.
  absl::StatusOr<std::string> Handle(const std::string& socket_path, const std::string& token,
                                     const CallOptions& call);

 private:
  Region() = default;

  Descriptor memory_;
  MutableByteView bytes_;
  // Guards the two below, and is held while the server is asked.
  std::timed_mutex mutex_;
  // The server keeps the region for as long as this is open.
  Descriptor socket_;
  std::string handle_;
};

}  // namespace quantd::client
