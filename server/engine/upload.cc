#include "server/engine/upload.h"

#include <algorithm>
#include <array>

#include "common/status.h"
#include "server/runtime/handle.h"

namespace quantd::server {

Upload::Hasher::Hasher(const ResidentInfo& info)
    : ok_(hash_ != nullptr && EVP_DigestInit_ex(hash_.get(), EVP_sha256(), nullptr) == 1) {
  const std::string preamble = PreambleOf(info);
  Add(preamble.data(), preamble.size());
}

void Upload::Hasher::Add(const void* bytes, size_t size) {
  ok_ = ok_ && EVP_DigestUpdate(hash_.get(), bytes, size) == 1;
}

absl::StatusOr<std::string> Upload::Hasher::Handle() {
  std::array<char, 32> digest{};
  if (!ok_ ||
      EVP_DigestFinal_ex(hash_.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr) != 1) {
    return absl::InternalError("OpenSSL cannot compute SHA-256");
  }
  return absl::BytesToHexString({digest.data(), digest.size()});
}

Upload::Upload(Plan plan, Report report, Caller caller, std::shared_ptr<Weights> weights,
               Resources resources, WeightStore& store, std::shared_ptr<const Weights>& published)
    : Pipeline(std::move(plan), std::move(report), std::move(caller), std::move(resources)),
      weights_(std::move(weights)),
      store_(store),
      published_(published),
      hasher_(weights_->layout.info) {}

absl::StatusOr<bool> Upload::Recognize() {
  Hasher hasher(weights_->layout.info);
  for (const WeightsLayout::Item& item : weights_->layout.items) {
    const absl::Cord* part = inbox().Peek(item.name);
    if (part == nullptr) return false;
    for (const absl::string_view piece : part->Chunks()) hasher.Add(piece.data(), piece.size());
  }
  QUANTD_ASSIGN_OR_RETURN(report().handle, hasher.Handle());
  published_ = store_.Peek(report().handle);
  return published_ != nullptr;
}

absl::StatusOr<Execution::State> Upload::Advance(std::vector<Output>& outputs) {
  const std::vector<Part>& wanted = report().outputs;
  // Worth a second hash only where a copy would cost an eviction.
  if (!room().taken() && !room().vacant() && inbox().complete() && wanted.empty()) {
    QUANTD_ASSIGN_OR_RETURN(const bool resident, Recognize());
    if (resident) return State::kDone;
  }
  std::vector<Output> stored;
  QUANTD_ASSIGN_OR_RETURN(const State state, Pipeline::Advance(stored));
  for (Output& output : stored) {
    hasher_.Add(output.bytes.data(), output.bytes.size());
    if (std::ranges::find(wanted, output.part, &Part::name) != wanted.end()) {
      outputs.push_back(std::move(output));
    }
  }
  if (state != State::kDone) return state;
  QUANTD_ASSIGN_OR_RETURN(report().handle, hasher_.Handle());
  QUANTD_ASSIGN_OR_RETURN(published_, store_.Publish(report().handle, weights_));
  return state;
}

}  // namespace quantd::server
