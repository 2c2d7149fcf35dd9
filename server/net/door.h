// Accepts connections for a library that then serves them, and bounds their number.
//
// gRPC 1.51 has no such bound and never accepts again once descriptors have run out. Nor does any
// release tell of a message until all of it has come, which on a slow link looks like a stall.
#pragma once

#include <absl/status/status.h>
#include <absl/strings/string_view.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "common/mutex.h"
#include "server/net/listen.h"

namespace quantd::server {

// A connection whose descriptor the library owns, and may have closed. Thread-safe.
class Link {
 public:
  explicit Link(int socket);

  const Peer& peer() const { return peer_; }
  bool open() const { return Is(socket_); }
  // That have crossed it, both ways. 0 if that is unknown.
  int64_t bytes() const;
  // Makes the library close it.
  void HangUp() const;

 private:
  bool Is(int descriptor) const;

  int socket_;
  // Tells this socket from a later one with the same number.
  ino_t inode_;
  Peer peer_;
};

// At the limit, a newcomer takes the place of the TCP connection that has been without a call for
// longest, or else is closed. Thread-safe once started.
class Door {
 public:
  using Serve = std::function<void(Descriptor connection, int listener)>;

  struct Stats {
    int64_t open = 0;
    // Newcomers and unused connections that were closed for lack of room.
    int64_t turned_away = 0;
  };

  // A connection is safe for `grace` after it opens and after each call starts.
  Door(int64_t limit, std::chrono::milliseconds grace) : limit_(limit), grace_(grace) {}
  ~Door() { Close(); }
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;

  // `serve` is called on the door's thread.
  void Add(Descriptor listener, Serve serve);
  absl::Status Start();
  // Stops listening. Open connections stay.
  void Close();
  void HangUpAll();

  // The connection of a call, by gRPC's name for its peer; or null. It stays while this is held.
  std::shared_ptr<const Link> Use(absl::string_view peer);

  int64_t limit() const { return limit_; }
  Stats stats();
  // Whether a newcomer would be let in.
  bool admits();

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::shared_ptr<const Link> link;
    Clock::time_point used = Clock::now();
    bool leaving = false;
  };

  void Run();
  void AwaitLeavers();
  void Accept(int listener, const Serve& serve);
  void ForgetClosed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Those that are leaving still have their descriptors, and may be only so many.
  bool Crowded() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ssize(entries_) > limit_ + limit_ / 8;
  }
  // Whether there is room, perhaps at the cost of `victim`.
  bool FindRoom(Entry*& victim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  const std::chrono::milliseconds grace_;
  std::vector<std::pair<Descriptor, Serve>> listeners_;
  Descriptor stop_;
  std::thread thread_;
  // Whether accept itself fails, as it does when the process has no descriptor left.
  std::atomic<bool> failing_ = false;

  Mutex mutex_;
  // By the peer's port. Some may have been closed.
  std::multimap<int, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  int64_t sweep_at_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t turned_away_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::server
