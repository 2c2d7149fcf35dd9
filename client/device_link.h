#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "client/gpu.h"
#include "common/local_socket.h"
#include "quantd/v1/quantizer.pb.h"

namespace quantd::client {

// A connection on which a server maps the program's allocations on a GPU. To map one takes longer
// than most work does, so it stays mapped until the program frees it, which a thread looks out for.
// Thread-safe.
class DeviceLink {
 public:
  using Token = std::function<absl::StatusOr<std::string>()>;

  DeviceLink(Descriptor socket, Token token);
  ~DeviceLink() { Close(); }
  DeviceLink(const DeviceLink&) = delete;
  DeviceLink& operator=(const DeviceLink&) = delete;

  bool open() const { return !closed_ && !HasHungUp(socket_); }
  // The server's name for the allocation, or why it cannot have it.
  absl::StatusOr<std::string> RegionOf(const gpu::Allocation& allocation, const CallOptions& call);
  // Takes all the allocations back. The server starts no more work on them, and this waits a while
  // for the work that it has started.
  void Close();

 private:
  struct Offered {
    uint64_t id;
    absl::StatusOr<std::string> region;
  };

  absl::StatusOr<std::string> Ask(v1::ShareRequest request, const CallOptions& call);
  void ReleaseFreed(const CallOptions& call);
  void Sweep(const std::stop_token& stop);

  const Descriptor socket_;
  const Token token_;
  std::atomic<bool> closed_ = false;
  // Guards the map, and is held while the server is asked.
  std::timed_mutex mutex_;
  // By their addresses.
  std::map<const void*, Offered> offered_;
  std::jthread sweeper_;
};

}  // namespace quantd::client
