// Finds a server that has frozen, and gets calls away from it.
//
// gRPC's own pings cannot: they queue behind payload, so they take a slow link for a dead peer.
// This probes all the servers each second, over connections that carry nothing else. If one does
// not answer, a new generation of channels begins, which leaves that server out until it can shake
// hands again. If the new channels reach a server while the old probe still waits, the fault is not
// the link's. Older calls that have fallen silent are then cancelled, and so tried again.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "client/dialer.h"
#include "client/probes.h"
#include "common/mutex.h"

namespace quantd::client {

// Its thread runs from a call's start until there has been none for a while. Thread-safe.
class Watch {
 public:
  // One call on a channel, for as long as this lives.
  class Attempt {
   public:
    // `cancel` is called on any thread.
    Attempt(Watch& watch, int64_t generation, std::function<void()> cancel);
    ~Attempt();
    Attempt(const Attempt&) = delete;
    Attempt& operator=(const Attempt&) = delete;

    // Call whenever a message has gone or come.
    void Hear() { heard_ = std::chrono::steady_clock::now(); }
    // The call's status, or why the watch has cancelled it.
    absl::Status Explain(const absl::Status& status) const;

   private:
    friend class Watch;
    Watch& watch_;
    const int64_t generation_;
    const std::function<void()> cancel_;
    std::atomic<std::chrono::steady_clock::time_point> heard_;
    std::atomic<bool> given_up_ = false;
    std::list<Attempt*>::iterator place_;
  };

  explicit Watch(Dialer& dialer) : dialer_(dialer) {}
  ~Watch() { Stop(); }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // Call before taking a channel, so that the probes connect to every server that it does.
  void Begin();
  // Until the next Begin, which must not come meanwhile.
  void Stop();

 private:
  using Clock = std::chrono::steady_clock;

  // A channel for probes, and those that are under way on it.
  struct Line {
    explicit Line(const Dialer& dialer) : channel(dialer.Open(false)) {}

    std::shared_ptr<grpc::Channel> channel;
    std::unique_ptr<Probes> probes = std::make_unique<Probes>(channel);
    Clock::time_point opened = Clock::now();
  };

  void Run(std::unique_ptr<Line> line);
  // For a line whose probes are overdue. Returns the next.
  std::unique_ptr<Line> Investigate(Line& suspect);
  // Waits for a first answer. Until then there is no server to suspect.
  void Connect(Line& line);
  // Returns whether the line's probes have ended within that time.
  bool Await(Line& line, Clock::duration time);
  // Returns whether to go on.
  bool Rest();
  void GiveUpSilent();

  Dialer& dialer_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;

  Mutex mutex_;
  std::condition_variable stop_;
  std::list<Attempt*> attempts_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point used_ ABSL_GUARDED_BY(mutex_);
  // The last generation that has a connection to a frozen server.
  std::atomic<int64_t> condemned_ = -1;
};

}  // namespace quantd::client
