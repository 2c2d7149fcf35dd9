#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "quantd/client.h"

namespace quantd::client {

// Joins the small matmuls that many threads make on the same weights into fewer messages, since a
// message costs both ends more than a row does. A matmul waits only if several are under way
// already. Thread-safe.
class Merger {
 public:
  struct Matmul {
    // Only matmuls with the same connection and types are joined.
    const void* connection;
    TensorView x;
    DType output;
    MutableByteView y;
    absl::Time deadline;
    std::optional<DType> activations = {};
  };
  using Send = std::function<absl::StatusOr<Summary>(const Matmul&)>;

  // Calls `send` for this matmul, alone or with others, unless another thread's has done it.
  absl::StatusOr<Summary> Run(const Matmul& matmul, const Send& send);

 private:
  struct Waiter {
    enum class State : uint8_t { kQueued, kLeading, kTaken, kDone };

    explicit Waiter(const Matmul& its_matmul) : matmul(its_matmul) {}

    const Matmul& matmul;
    std::condition_variable changed;
    State state = State::kQueued;
    // Empty if the joint matmul failed.
    std::optional<Summary> summary;
  };
  using Group = std::vector<std::shared_ptr<Waiter>>;

  Group TakeAlike(const Matmul& first) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static absl::StatusOr<Summary> SendJoined(const Matmul& first, const Group& others,
                                            const Send& send);
  void Land(const Group& others, const std::optional<Summary>& summary);

  Mutex mutex_;
  std::list<std::shared_ptr<Waiter>> queue_ ABSL_GUARDED_BY(mutex_);
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace quantd::client
