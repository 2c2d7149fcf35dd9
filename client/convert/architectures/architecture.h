// What each of a model's tensors is for.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "quantd/format/tensor.h"

namespace quantd::convert {

enum class TensorRole : uint8_t {
  kLinear,
  // A linear layer whose weights are stored as [in, out], as GPT-2's are.
  kConv1d,
  // One expert's linear layer.
  kExpert,
  // Those of all the experts of a layer, in one tensor.
  kFusedExperts,
  kEmbedding,
  kHead,
  // Outside the numbered blocks, and with a row for each token.
  kVocabulary,
  kRouter,
  // A matrix that is no layer's weight.
  kOtherMatrix,
  kNotMatrix,
};

struct Architecture {
  std::string model_type;
  int64_t vocab_size = 0;

  TensorRole RoleOf(const std::string& key, const Shape& shape) const;
  bool UsesConv1d() const;
  bool IsConv1d(const std::string& key) const;
};

// The names of output heads. One that is tied to the embedding is in no file.
std::span<const char* const> HeadNames();

}  // namespace quantd::convert
