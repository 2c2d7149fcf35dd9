#pragma once

#include <absl/status/statusor.h>

#include <list>
#include <memory>
#include <string>
#include <thread>

#include "common/local_socket.h"
#include "server/engine/regions.h"
#include "server/rpc/tokens.h"

namespace quantd::server {

// The socket on which clients hand over shared memory. A connection owns one region, so the kernel
// tells us when an owner has died.
class ShareSocket {
 public:
  static absl::StatusOr<std::unique_ptr<ShareSocket>> Listen(const std::string& path,
                                                             Regions& regions, Tokens& tokens,
                                                             int64_t max_connections);
  ~ShareSocket();
  ShareSocket(const ShareSocket&) = delete;
  ShareSocket& operator=(const ShareSocket&) = delete;

 private:
  struct Owner {
    Descriptor socket;
    Clock::time_point since = Clock::now();
    // Empty until its request has come.
    std::string region = {};
  };

  ShareSocket(std::string path, Regions& regions, Tokens& tokens, int64_t max_connections)
      : path_(std::move(path)),
        regions_(regions),
        tokens_(tokens),
        max_connections_(max_connections) {}

  void Serve();
  void Accept();
  // Returns whether the connection stays.
  bool Answer(Owner& owner);
  absl::StatusOr<std::string> Register(const Packet& packet);

  const std::string path_;
  Regions& regions_;
  Tokens& tokens_;
  const int64_t max_connections_;
  Descriptor listener_;
  Descriptor stop_;
  std::list<Owner> owners_;
  std::thread thread_;
};

}  // namespace quantd::server
