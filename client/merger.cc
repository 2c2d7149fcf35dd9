#include "client/merger.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <algorithm>

#include "common/status.h"

namespace quantd::client {
namespace {

constexpr int kMostInFlight = 8;
// Of x and y together, so that the joint matmul is still a small one.
constexpr size_t kMostBytes = 512 << 10;

size_t BytesOf(const Merger::Matmul& matmul) { return matmul.x.data.size() + matmul.y.size(); }

}  // namespace

absl::StatusOr<Summary> Merger::Run(const Matmul& matmul, const Send& send) {
  using State = Waiter::State;
  Lock lock(mutex_);
  if (in_flight_ < kMostInFlight) {
    ++in_flight_;
  } else {
    const auto waiter = queue_.emplace_back(std::make_shared<Waiter>(matmul));
    while (waiter->state == State::kQueued || waiter->state == State::kTaken) {
      // Once taken, its memory is in use. The joint matmul has the earliest of the deadlines.
      const absl::Duration left = matmul.deadline - absl::Now();
      if (left <= absl::ZeroDuration() && waiter->state == State::kQueued) {
        queue_.remove(waiter);
        return absl::DeadlineExceededError("Deadline Exceeded");
      }
      waiter->changed.wait_for(
          lock, absl::ToChronoNanoseconds(std::clamp(left, absl::Milliseconds(1), absl::Hours(1))));
    }
    if (waiter->state == State::kDone) {
      lock.Release();
      // After a failure each goes by itself, and so meets only its own error.
      return waiter->summary ? *std::move(waiter->summary) : send(matmul);
    }
  }
  const Group others = TakeAlike(matmul);
  lock.Release();
  std::optional<Summary> joint;
  {
    const absl::Cleanup land = [&] { Land(others, joint); };
    if (others.empty()) return send(matmul);
    if (auto summary = SendJoined(matmul, others, send); summary.ok()) joint = *std::move(summary);
  }
  if (!joint) return send(matmul);
  joint->part_bytes["y"] = std::ssize(matmul.y);
  return *std::move(joint);
}

Merger::Group Merger::TakeAlike(const Matmul& first) {
  Group group;
  size_t bytes = BytesOf(first);
  std::erase_if(queue_, [&](const std::shared_ptr<Waiter>& waiter) {
    const Matmul& other = waiter->matmul;
    if (other.connection != first.connection || other.x.info.dtype != first.x.info.dtype ||
        other.output != first.output || other.activations != first.activations ||
        bytes + BytesOf(other) > kMostBytes) {
      return false;
    }
    bytes += BytesOf(other);
    waiter->state = Waiter::State::kTaken;
    group.push_back(waiter);
    return true;
  });
  return group;
}

absl::StatusOr<Summary> Merger::SendJoined(const Matmul& first, const Group& others,
                                           const Send& send) {
  std::vector<const Matmul*> all = {&first};
  for (const auto& waiter : others) all.push_back(&waiter->matmul);
  Matmul joined = first;
  joined.x.info.shape = {0, Cols(first.x.info.shape)};
  std::vector<uint8_t> x;
  x.reserve(all.size() * first.x.data.size());
  size_t y_bytes = 0;
  for (const Matmul* one : all) {
    x.insert(x.end(), one->x.data.begin(), one->x.data.end());
    y_bytes += one->y.size();
    joined.x.info.shape[0] += Rows(one->x.info.shape);
    joined.deadline = std::min(joined.deadline, one->deadline);
  }
  std::vector<uint8_t> y(y_bytes);
  joined.x.data = x;
  joined.y = AsMutableBytes(y);
  QUANTD_ASSIGN_OR_RETURN(Summary summary, send(joined));
  const uint8_t* next = y.data();
  for (const Matmul* one : all) {
    std::copy_n(std::exchange(next, next + one->y.size()), one->y.size(), one->y.begin());
  }
  summary.batch_size += static_cast<int>(others.size());
  return summary;
}

// The flight's place goes to the matmul that has waited longest.
void Merger::Land(const Group& others, const std::optional<Summary>& summary) {
  for (const auto& waiter : others) {
    waiter->summary = summary;
    if (waiter->summary) waiter->summary->part_bytes["y"] = std::ssize(waiter->matmul.y);
  }
  Lock lock(mutex_);
  for (const auto& waiter : others) waiter->state = Waiter::State::kDone;
  std::shared_ptr<Waiter> next;
  if (queue_.empty()) {
    --in_flight_;
  } else {
    next = std::move(queue_.front());
    queue_.pop_front();
    next->state = Waiter::State::kLeading;
  }
  lock.Release();
  if (next != nullptr) next->changed.notify_one();
  for (const auto& waiter : others) waiter->changed.notify_one();
}

}  // namespace quantd::client
