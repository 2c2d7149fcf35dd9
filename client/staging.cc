#include "client/staging.h"

#include <absl/cleanup/cleanup.h>

#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

// A smaller part stays on the socket, where it costs the device no copy of its own.
constexpr int64_t kLeastStaged = 64 << 10;

bool IsStaged(const Stretch& stretch) {
  return stretch.bytes >= kLeastStaged && !stretch.part->ragged;
}

int64_t RoomFor(const Stretch& stretch) {
  return IsStaged(stretch) ? format::RoundUp(stretch.bytes, format::kAlignment) : 0;
}

// The caller's payload, with the large parts of one segment replaced by places in a region.
class Relay : public Source, public Sink {
 public:
  Relay(Segment& segment, Payload& payload, uint8_t* room) : segment_(segment), payload_(payload) {
    for (auto* stretches : {&segment.inputs, &segment.outputs}) {
      for (Stretch& stretch : *stretches) {
        places_[stretch.part] = {&stretch, IsStaged(stretch) ? room : nullptr};
        room += RoomFor(stretch);
      }
    }
  }

  absl::Status CopyIn() {
    for (Stretch& input : segment_.inputs) {
      if (!IsStaged(input)) continue;
      QUANTD_RETURN_IF_ERROR(Read(*input.part, input.offset,
                                  {places_[input.part].room, static_cast<size_t>(input.bytes)}));
    }
    return absl::OkStatus();
  }

  absl::Status CopyOut() {
    for (Stretch& input : segment_.inputs) payload_.Count(input.bytes - input.reached, 0);
    for (Stretch& output : segment_.outputs) {
      if (!IsStaged(output)) continue;
      QUANTD_RETURN_IF_ERROR(Write(*output.part, output.offset,
                                   {places_[output.part].room, static_cast<size_t>(output.bytes)}));
    }
    payload_.Report();
    return absl::OkStatus();
  }

  const uint8_t* Lend(const Part& part, int64_t offset, int64_t bytes) override {
    return Receive(part, offset, bytes);
  }
  uint8_t* Receive(const Part& part, int64_t offset, int64_t /*bytes*/) override {
    const Place& place = places_.at(&part);
    return format::At(place.room, offset - place.stretch->offset);
  }

  absl::Status Read(const Part& part, int64_t offset, MutableByteView out) override {
    const Stretch& stretch = *places_.at(&part).stretch;
    const uint8_t* lent = payload_.Lend(stretch, offset - stretch.offset, std::ssize(out));
    if (lent == nullptr) return payload_.Read(stretch, offset - stretch.offset, out);
    std::memcpy(out.data(), lent, out.size());
    return absl::OkStatus();
  }
  absl::Status Write(const Part& part, int64_t /*offset*/, ByteView bytes) override {
    const absl::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return payload_.Deliver(*places_.at(&part).stretch, absl::MakeCordFromExternal(text, [] {}));
  }

 private:
  struct Place {
    Stretch* stretch = nullptr;
    uint8_t* room = nullptr;
  };

  Segment& segment_;
  Payload& payload_;
  std::map<const Part*, Place> places_;
};

}  // namespace

bool Staging::possible() const {
  const Lock lock(mutex_);
  return limit_ > 0;
}

absl::StatusOr<Outcome> Staging::Run(Segment& segment, Payload& payload, const CallOptions& call,
                                     const Share& share, const Send& send) {
  int64_t bytes = 0;
  for (const auto* stretches : {&segment.inputs, &segment.outputs}) {
    for (const Stretch& stretch : *stretches) bytes += RoomFor(stretch);
  }
  const std::shared_ptr<Region> region =
      bytes > 0 && bytes <= kRegionBytes ? Take(call, share) : nullptr;
  if (region == nullptr) return send(segment, payload);
  // After a failed attempt the server may still be writing there.
  bool clean = false;
  const absl::Cleanup give_back = [&] { GiveBack(clean ? region : nullptr); };
  Relay relay(segment, payload, region->bytes().data());
  QUANTD_RETURN_IF_ERROR(relay.CopyIn());
  const CallOptions quiet;
  Payload relayed(payload.signature(), relay, relay, quiet);
  Segment copy = segment;
  QUANTD_ASSIGN_OR_RETURN(Outcome outcome, send(copy, relayed));
  clean = !outcome.retried;
  QUANTD_RETURN_IF_ERROR(relay.CopyOut());
  return outcome;
}

void Staging::Forget() {
  const Lock lock(mutex_);
  idle_.clear();
  count_ = 0;
}

std::shared_ptr<Region> Staging::Take(const CallOptions& call, const Share& share) {
  Lock lock(mutex_);
  while (limit_ > 0 && CheckWanted(call).ok()) {
    if (!idle_.empty()) {
      std::shared_ptr<Region> region = std::move(idle_.back());
      idle_.pop_back();
      return region;
    }
    if (count_ >= limit_) {
      changed_.wait_for(lock, std::chrono::milliseconds(10));
      continue;
    }
    ++count_;
    lock.Release();
    if (auto region = share(); region.ok()) return *std::move(region);
    lock.Reacquire();
    --count_;
    if (CheckWanted(call).ok()) limit_ = std::min(limit_, count_);
    changed_.notify_all();
  }
  return nullptr;
}

void Staging::GiveBack(std::shared_ptr<Region> region) {
  const Lock lock(mutex_);
  if (region == nullptr) {
    --count_;
  } else {
    idle_.push_back(std::move(region));
  }
  changed_.notify_one();
}

}  // namespace quantd::client
