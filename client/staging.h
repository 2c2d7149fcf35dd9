#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <vector>

#include "client/payload.h"
#include "client/region.h"
#include "client/transfer.h"
#include "common/mutex.h"

namespace quantd::client {

// Regions of shared memory through which a segment's parts are copied. Two copies cost less than a
// socket does. Thread-safe.
class Staging {
 public:
  // Enough for the least stripe, in and out.
  static constexpr int64_t kRegionBytes = 18 << 20;

  using Share = std::function<absl::StatusOr<std::shared_ptr<Region>>()>;
  using Send = std::function<absl::StatusOr<Outcome>(Segment&, Payload&)>;

  explicit Staging(int64_t bytes) : limit_(bytes / kRegionBytes) {}

  // Whether the server has not yet refused.
  bool possible() const;
  // Calls `send` once: with the parts in a region if it can, and otherwise as they are.
  absl::StatusOr<Outcome> Run(Segment& segment, Payload& payload, const CallOptions& call,
                              const Share& share, const Send& send);
  // Drops the regions, none of which may be in use.
  void Forget();

 private:
  // Null if the server gives none.
  std::shared_ptr<Region> Take(const CallOptions& call, const Share& share);
  // With null, one region less exists.
  void GiveBack(std::shared_ptr<Region> region);

  mutable Mutex mutex_;
  std::condition_variable changed_;
  // It shrinks to what the server turns out to offer.
  int64_t limit_ ABSL_GUARDED_BY(mutex_);
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::shared_ptr<Region>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::client
