#pragma once

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/backend/budget.h"
#include "server/engine/regions.h"

namespace quantd::server {

// The input of one operation that has arrived and not yet gone to the device. It checks the order
// of chunks, and keeps them as the references that they came in.
class Inbox {
 public:
  // Bytes beyond `allowance` count against `reorder`, when Settle is called.
  // Parts in shared memory have arrived from the start.
  Inbox(const std::vector<Part>& inputs, const SharedParts& shared, int64_t allowance,
        Budget& reorder);

  absl::Status Add(const std::string& part, uint64_t offset, absl::Cord data);

  // Parts are numbered as they were given.
  int64_t taken(size_t part) const { return parts_[part].taken; }
  int64_t received(size_t part) const { return parts_[part].received; }
  int64_t available(size_t part) const { return received(part) - taken(part); }
  // What is available of the part of that name. Null unless it came in chunks.
  const absl::Cord* Peek(const std::string& name) const;
  // The payload's one copy on the host.
  void Take(size_t part, int64_t bytes, uint8_t* out);
  // For bytes in shared memory that the device reads by itself.
  void Skip(size_t part, int64_t bytes) { parts_[part].taken += bytes; }
  // Every part of a complete inbox, still uncopied.
  std::vector<absl::Cord> TakeAll();

  // Call when nothing more can be taken until more arrives. Fails if too much is waiting.
  absl::Status Settle();

  // INVALID_ARGUMENT, naming a part that is short, unless all the input has arrived.
  absl::Status CheckComplete() const;
  bool complete() const { return missing_ == 0; }

 private:
  struct Stream {
    std::string name;
    int64_t bytes = 0;
    const uint8_t* shared = nullptr;
    int64_t received = 0;
    int64_t taken = 0;
    absl::Cord waiting = {};
  };

  std::vector<Stream> parts_;
  int64_t missing_ = 0;
  int64_t allowance_;
  Budget* reorder_;
  // Made when it is first needed.
  std::unique_ptr<Budget::Claim> excess_;
};

}  // namespace quantd::server
