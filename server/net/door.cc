#include "server/net/door.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>

namespace quantd::server {
namespace {

ino_t InodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

}  // namespace

Link::Link(int socket) : socket_(socket), inode_(InodeOf(socket)), peer_(PeerOf(socket)) {}

bool Link::Is(int descriptor) const { return InodeOf(descriptor) == inode_; }

int64_t Link::bytes() const {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 || !open()) return 0;
  return static_cast<int64_t>(info.tcpi_bytes_received + info.tcpi_bytes_acked);
}

void Link::HangUp() const {
  // Through a copy, which cannot become another connection between the check and the act.
  const Descriptor copy(fcntl(socket_, F_DUPFD_CLOEXEC, 0));
  if (Is(copy.get())) shutdown(copy.get(), SHUT_RDWR);
}

void Door::Add(Descriptor listener, Serve serve) {
  listeners_.emplace_back(std::move(listener), std::move(serve));
}

absl::Status Door::Start() {
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_.valid()) return absl::ErrnoToStatus(errno, "cannot wait for connections");
  thread_ = std::thread(&Door::Run, this);
  return absl::OkStatus();
}

void Door::Close() {
  if (thread_.joinable()) {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }
  listeners_.clear();
}

void Door::HangUpAll() {
  const Lock lock(mutex_);
  for (const auto& [port, entry] : entries_) entry.link->HangUp();
}

void Door::Run() {
  std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0}};
  for (const auto& listener : listeners_) watched.push_back({listener.first.get(), POLLIN, 0});
  while (watched[0].revents == 0) {
    if (poll(watched.data(), watched.size(), failing_ ? 1000 : -1) == 0) failing_ = false;
    for (size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents != 0) Accept(watched[i].fd, listeners_[i - 1].second);
    }
  }
}

// Newcomers wait in the backlog meanwhile. In a flood they would otherwise be turned away only
// because the library had not yet closed those that made room.
void Door::AwaitLeavers() {
  const auto crowded = [this] {
    const Lock lock(mutex_);
    if (Crowded()) ForgetClosed();
    return Crowded();
  };
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  while (crowded() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void Door::Accept(int listener, const Serve& serve) {
  AwaitLeavers();
  Descriptor connection(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  failing_ = !connection.valid() && errno != EAGAIN && errno != ECONNABORTED;
  // The newcomer stays in the backlog, so poll would return at once.
  if (failing_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (!connection.valid()) return;
  const auto link = std::make_shared<const Link>(connection.get());
  {
    const Lock lock(mutex_);
    Entry* victim = nullptr;
    const bool room = FindRoom(victim);
    if (!room || victim != nullptr) ++turned_away_;
    if (!room) return;
    if (victim != nullptr) {
      victim->link->HangUp();
      victim->leaving = true;
    }
    entries_.emplace(link->peer().port, Entry{link});
  }
  serve(std::move(connection), listener);
}

void Door::ForgetClosed() {
  std::erase_if(entries_, [](const auto& entry) { return !entry.second.link->open(); });
  sweep_at_ = std::min(limit_, 2 * std::ssize(entries_) + 64);
}

bool Door::FindRoom(Entry*& victim) {
  if (std::ssize(entries_) >= sweep_at_) ForgetClosed();
  if (std::ssize(entries_) < limit_) return true;
  if (Crowded()) return false;
  int64_t staying = 0;
  Entry* oldest = nullptr;
  for (auto& [port, entry] : entries_) {
    if (entry.leaving) continue;
    ++staying;
    const bool unused = port != 0 && entry.link.use_count() == 1;
    if (unused && (oldest == nullptr || entry.used < oldest->used)) oldest = &entry;
  }
  if (staying < limit_) return true;
  if (oldest != nullptr && Clock::now() - oldest->used >= grace_) victim = oldest;
  return victim != nullptr;
}

std::shared_ptr<const Link> Door::Use(absl::string_view peer) {
  int port = 0;
  if (!absl::StartsWith(peer, "ip") || !absl::SimpleAtoi(peer.substr(peer.rfind(':') + 1), &port)) {
    return nullptr;
  }
  const Lock lock(mutex_);
  const auto [first, last] = entries_.equal_range(port);
  // The newest first, since a peer uses its ports again.
  for (auto entry = last; entry != first;) {
    Entry& candidate = (--entry)->second;
    if (!absl::StrContains(peer, candidate.link->peer().host)) continue;
    candidate.used = Clock::now();
    return candidate.link;
  }
  return nullptr;
}

Door::Stats Door::stats() {
  const Lock lock(mutex_);
  ForgetClosed();
  return {std::ssize(entries_), turned_away_};
}

bool Door::admits() {
  const Lock lock(mutex_);
  Entry* victim = nullptr;
  return !failing_ && FindRoom(victim);
}

}  // namespace quantd::server
