#pragma once

#include <absl/status/statusor.h>

#include <list>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "common/local_socket.h"
#include "server/engine/regions.h"
#include "server/rpc/tokens.h"

namespace quantd::server {

// The socket on which clients hand over shared memory. A connection owns its regions, so the kernel
// tells us when their owner has died.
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
    // Regions of device memory keep it open, so its end tells a client that the server has let go.
    std::shared_ptr<const Descriptor> socket;
    Clock::time_point since = Clock::now();
    // Whether a request with a valid token has come.
    bool known = false;
    // Whether it has shared a memfd, after which it may ask nothing more.
    bool spent = false;
    std::set<std::string> regions = {};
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
  absl::StatusOr<std::string> Obey(Owner& owner, const Packet& packet);
  void ReleaseAll(const Owner& owner);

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
