#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <optional>

#include "server/engine/execution.h"
#include "server/net/door.h"

namespace quantd::server {

// How long a call has waited for its client to do anything much.
//
// A message counts only when all of it has crossed, and on a slow link it shares the way with those
// of other streams. So the bytes of the whole connection count too, up to a total that no wait for
// one message could explain.
class Patience {
 public:
  // `link` may be null.
  explicit Patience(const Link* link) : link_(link) {}

  // `progress` is the bytes of the stream's whole messages, so far.
  void Restart(int64_t progress) {
    progress_ = progress;
    since_ = Clock::now();
    link_at_start_.reset();
  }
  void Note(int64_t progress) {
    if (progress - progress_ >= kLeastProgress) {
      Restart(progress);
    } else if (link_ != nullptr && waited() >= kFirstLook) {
      LookAtLink();
    }
  }

  Clock::time_point since() const { return since_; }
  absl::Duration waited() const { return absl::FromChrono(Clock::now() - since_); }
  // When to Note again: ever more rarely, but within `most`.
  Clock::time_point NextLook(absl::Duration most) const {
    return After(Clock::now(), std::min(std::max(waited(), kFirstLook), most));
  }

 private:
  static constexpr int64_t kLeastProgress = 64 << 10;
  static constexpr int64_t kMostOfOthers = 128 << 20;
  // A call that is served sooner makes no system call for this.
  static constexpr absl::Duration kFirstLook = absl::Milliseconds(50);

  void LookAtLink() {
    const int64_t bytes = link_->bytes();
    if (!link_at_start_) link_at_start_ = link_bytes_ = bytes;
    if (bytes - link_bytes_ < kLeastProgress || bytes - *link_at_start_ > kMostOfOthers) return;
    link_bytes_ = bytes;
    since_ = Clock::now();
  }

  const Link* link_;
  Clock::time_point since_ = Clock::now();
  // Both as they were then.
  int64_t progress_ = 0;
  int64_t link_bytes_ = 0;
  // At the first look since the stream's own progress.
  std::optional<int64_t> link_at_start_;
};

}  // namespace quantd::server
