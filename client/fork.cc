#include "client/fork.h"

#include <grpc/grpc.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>

namespace quantd::client {
namespace {

// For other threads' calls.
constexpr std::chrono::seconds kCallsPatience(10);
// For gRPC's threads. They stay if the program uses gRPC for something else.
constexpr int kShutdownMilliseconds = 1000;

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  std::set<Forkable*> forkables;
  int inside = 0;
  int forks = 0;
  // Set only before a child has other threads.
  bool spoilt = false;
};

// Never destroyed, since a Client may be a static too. A child gets a new one.
Gate*& TheGate();

bool MayDisconnect() {
  const char* strategy = std::getenv("GRPC_POLL_STRATEGY");  // NOLINT(concurrency-mt-unsafe)
  return strategy != nullptr && std::string_view(strategy) == "poll";
}

bool InUse(const Gate& gate) {
  return gate.inside > 0 || std::ranges::any_of(gate.forkables, &Forkable::connected);
}

// Its event engine's threads outlast its shutdown, and hold locks that a child would inherit.
bool GrpcIsRunning() {
  if (grpc_is_initialized() != 0) return true;
  std::error_code unreadable;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    if (name.starts_with("grpc_") || name == "event_engine" || name == "lifeguard") return true;
  }
  return false;
}

void BeforeFork() {
  Gate& gate = *TheGate();
  std::unique_lock lock(gate.mutex);
  ++gate.forks;
  if (!gate.spoilt && InUse(gate) && MayDisconnect() &&
      gate.changed.wait_for(lock, kCallsPatience, [&] { return gate.inside == 0; })) {
    for (Forkable* forkable : gate.forkables) forkable->Disconnect();
    for (int i = 0; i < kShutdownMilliseconds && GrpcIsRunning(); ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  // It stays locked across the fork.
  lock.release();  // NOLINT(bugprone-unused-return-value)
}

void InParent() {
  Gate& gate = *TheGate();
  --gate.forks;
  gate.mutex.unlock();
  gate.changed.notify_all();
}

void InChild() {
  Gate& parents = *std::exchange(TheGate(), new Gate);
  Gate& gate = *TheGate();
  gate.spoilt = parents.spoilt || InUse(parents);
  if (!gate.spoilt) gate.forkables = std::move(parents.forkables);
  for (Forkable* forkable : gate.forkables) forkable->LeaveToParent();
}

Gate*& TheGate() {
  static Gate* gate = [] {
    pthread_atfork(BeforeFork, InParent, InChild);
    return new Gate;
  }();
  return gate;
}

}  // namespace

void CloseBeforeForks(Forkable& forkable) {
  const std::scoped_lock lock(TheGate()->mutex);
  TheGate()->forkables.insert(&forkable);
}

void Forget(Forkable& forkable) {
  const std::scoped_lock lock(TheGate()->mutex);
  TheGate()->forkables.erase(&forkable);
}

InCall::InCall() {
  Gate& gate = *TheGate();
  std::unique_lock lock(gate.mutex);
  gate.changed.wait(lock, [&] { return gate.forks == 0; });
  ++gate.inside;
}

InCall::~InCall() {
  Gate& gate = *TheGate();
  const std::scoped_lock lock(gate.mutex);
  if (--gate.inside == 0 && gate.forks > 0) gate.changed.notify_all();
}

absl::Status InCall::status() const {  // NOLINT(readability-convert-member-functions-to-static)
  if (!TheGate()->spoilt) return absl::OkStatus();
  return absl::FailedPreconditionError(
      MayDisconnect()
          ? "this process was forked during a call of over 10 s, so it cannot use gRPC"
          : "this process was forked from one with a connected client; for that to work, "
            "start the program with GRPC_POLL_STRATEGY=poll");
}

}  // namespace quantd::client
