#pragma once

#include <openssl/evp.h>

#include <memory>

#include "server/engine/pipeline.h"
#include "server/engine/weights.h"

namespace quantd::server {

// A put. The handle is the hash of what the device holds in the end, read back, so it is the
// same for weights quantized on arrival, and a client that rewrites shared memory cannot fool it.
class Upload : public Pipeline {
 public:
  // `plan` must fill `weights`, which `resources` has too. When that is done, `published` gets the
  // resident copy.
  Upload(Plan plan, Report report, Caller caller, std::shared_ptr<Weights> weights,
         Resources resources, WeightStore& store, std::shared_ptr<const Weights>& published);

  absl::StatusOr<State> Advance(std::vector<Output>& outputs) override;

 private:
  // Takes the stored parts' bytes, in order.
  class Hasher {
   public:
    explicit Hasher(const ResidentInfo& info);
    void Add(const void* bytes, size_t size);
    absl::StatusOr<std::string> Handle();

   private:
    std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash_{EVP_MD_CTX_new(),
                                                                  EVP_MD_CTX_free};
    bool ok_ = false;
  };

  // Whether the input, all here and still on the host, is that of weights that are resident.
  absl::StatusOr<bool> Recognize();

  std::shared_ptr<Weights> weights_;
  WeightStore& store_;
  std::shared_ptr<const Weights>& published_;
  Hasher hasher_;
};

}  // namespace quantd::server
