#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "common/credentials.h"
#include "common/mutex.h"

namespace quantd::server {

// The bearer tokens of a file. Only their hashes are kept. Thread-safe.
class Tokens {
 public:
  // A token that has been accepted, for one thread to ask about again.
  class Pass {
   public:
    // Cheap, unless the file has changed.
    bool valid();

   private:
    friend class Tokens;
    const Tokens* tokens_ = nullptr;
    std::array<uint8_t, 32> digest_{};
    int64_t edition_ = 0;
  };

  // With no path, every call is accepted. Otherwise the file must be sound.
  static absl::StatusOr<std::unique_ptr<Tokens>> Load(std::string path);

  // Puts in force just the tokens that the file holds, which may be none, and returns its fault.
  // The earlier tokens stay only if it cannot be read.
  absl::Status Reload();

  // UNAUTHENTICATED for a token that is not in force.
  absl::StatusOr<Pass> Check(absl::string_view token) const;

 private:
  using Digest = std::array<uint8_t, 32>;

  explicit Tokens(std::string path) : path_(std::move(path)) {}
  void Set(const std::vector<std::string>& tokens);
  bool Has(const Digest& digest) const;

  const std::string path_;
  mutable Mutex mutex_;
  std::vector<Digest> digests_ ABSL_GUARDED_BY(mutex_);
  // Counts their changes.
  std::atomic<int64_t> edition_ = 0;
};

}  // namespace quantd::server
