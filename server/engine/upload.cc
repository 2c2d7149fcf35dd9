#include "server/engine/upload.h"

#include <algorithm>
#include <array>

#include "common/status.h"
#include "server/runtime/handle.h"

namespace quantd::server {

Upload::Upload(Plan plan, Report report, Caller caller,
               const std::shared_ptr<const Weights>& weights, Resources resources,
               WeightStore& store, std::shared_ptr<const Weights>& published)
    : Pipeline(std::move(plan), std::move(report), std::move(caller), std::move(resources)),
      weights_(weights),
      store_(store),
      published_(published),
      hash_ok_(hash_ != nullptr && EVP_DigestInit_ex(hash_.get(), EVP_sha256(), nullptr) == 1) {
  const std::string preamble = HandlePreamble(weights_->layout.info);
  Hash({reinterpret_cast<const uint8_t*>(preamble.data()), preamble.size()});
}

void Upload::Hash(std::span<const uint8_t> bytes) {
  hash_ok_ = hash_ok_ && EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size()) == 1;
}

absl::StatusOr<Execution::State> Upload::Advance(std::vector<Output>& outputs) {
  std::vector<Output> stored;
  QUANTD_ASSIGN_OR_RETURN(const State state, Pipeline::Advance(stored));
  const std::vector<Part>& wanted = report().outputs;
  for (Output& output : stored) {
    Hash(output.bytes);
    if (std::ranges::find(wanted, output.part, &Part::name) != wanted.end()) {
      outputs.push_back(std::move(output));
    }
  }
  if (state != State::kDone) return state;
  std::array<char, 32> digest{};
  if (!hash_ok_ ||
      EVP_DigestFinal_ex(hash_.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr) != 1) {
    return absl::InternalError("OpenSSL cannot compute SHA-256");
  }
  report().handle = absl::BytesToHexString({digest.data(), digest.size()});
  published_ = store_.Publish(report().handle, weights_);
  return state;
}

}  // namespace quantd::server
