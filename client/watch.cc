#include "client/watch.h"

#include <absl/strings/match.h>

namespace quantd::client {
namespace {

using std::chrono::seconds;

constexpr seconds kPeriod(1);
// For a probe, before no new call goes to its server.
constexpr seconds kOverdue(3);
// The same, before calls are given up though there is no other server.
constexpr seconds kHopeless(30);
// With no call, before the watch ends.
constexpr seconds kUnused(30);
// Before a name is looked up again for the probes, which must know the servers that have joined.
constexpr seconds kLineLife(30);

}  // namespace

Watch::Attempt::Attempt(Watch& watch, int64_t generation, std::function<void()> cancel)
    : watch_(watch), generation_(generation), cancel_(std::move(cancel)), heard_(Clock::now()) {
  const Lock lock(watch_.mutex_);
  place_ = watch_.attempts_.insert(watch_.attempts_.end(), this);
}

Watch::Attempt::~Attempt() {
  const Lock lock(watch_.mutex_);
  watch_.attempts_.erase(place_);
}

absl::Status Watch::Attempt::Explain(const absl::Status& status) const {
  if (!given_up_ || !absl::IsCancelled(status)) return status;
  return absl::UnavailableError("a server has stopped answering");
}

void Watch::Stop() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.Release();
  stop_.notify_one();
  if (thread_.joinable()) thread_.join();
  stopping_ = false;
}

void Watch::Begin() {
  const Lock lock(mutex_);
  used_ = Clock::now();
  if (running_) return;
  if (thread_.joinable()) thread_.join();
  // Nobody has been watching the old channels' servers.
  dialer_.Reload();
  dialer_.Renew();
  thread_ = std::thread(&Watch::Run, this, std::make_unique<Line>(dialer_));
  running_ = true;
}

void Watch::Run(std::unique_ptr<Line> line) {
  const bool named = !absl::StartsWith(dialer_.target().uri, "ipv") && !dialer_.target().direct;
  Connect(*line);
  while (Rest()) {
    const bool connected = line->probes->answered();
    const bool reloaded = dialer_.Reload();
    std::unique_ptr<Line> next;
    if (reloaded || !connected || (named && Clock::now() - line->opened >= kLineLife)) {
      next = std::make_unique<Line>(dialer_);
      if (reloaded) dialer_.Renew();
      if (connected) {
        Await(*next, kPeriod);
      } else {
        Connect(*next);
      }
    }
    // After the next line has connected, which cannot reach a server that has frozen by then.
    if (connected) {
      line->probes = nullptr;
      line->probes = std::make_unique<Probes>(line->channel);
      if (!Await(*line, kOverdue) && !stopping_) next = Investigate(*line);
    }
    if (next != nullptr) line = std::move(next);
  }
}

std::unique_ptr<Watch::Line> Watch::Investigate(Line& suspect) {
  auto fresh = std::make_unique<Line>(dialer_);
  const int64_t generation = dialer_.Renew();
  const Clock::time_point hopeless = Clock::now() + kHopeless - kOverdue;
  bool elsewhere = false;
  while (!elsewhere && Clock::now() < hopeless && !stopping_) {
    const bool ended = Await(*fresh, kPeriod);
    elsewhere = fresh->probes->answered();
    if (Await(suspect, kPeriod)) return fresh;
    if (ended && !elsewhere) fresh = std::make_unique<Line>(dialer_);
  }
  condemned_ = generation;
  GiveUpSilent();
  return fresh;
}

void Watch::Connect(Line& line) {
  while (!stopping_ && !line.probes->answered() && Clock::now() - line.opened < kHopeless) {
    if (Await(line, std::chrono::milliseconds(100))) return;
  }
}

bool Watch::Await(Line& line, Clock::duration time) {
  for (const Clock::time_point end = Clock::now() + time; !stopping_ && Clock::now() < end;) {
    if (line.probes->Wait(absl::Milliseconds(20))) return true;
    GiveUpSilent();
  }
  return false;
}

bool Watch::Rest() {
  GiveUpSilent();
  Lock lock(mutex_);
  if (!stopping_) stop_.wait_for(lock, kPeriod);
  if (!attempts_.empty()) used_ = Clock::now();
  running_ = !stopping_ && Clock::now() - used_ < kUnused;
  return running_;
}

void Watch::GiveUpSilent() {
  const Lock lock(mutex_);
  for (Attempt* attempt : attempts_) {
    if (attempt->generation_ > condemned_ || Clock::now() - attempt->heard_.load() < kPeriod) {
      continue;
    }
    if (!attempt->given_up_.exchange(true)) attempt->cancel_();
  }
}

}  // namespace quantd::client
