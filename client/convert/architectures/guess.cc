// Roles by names and sizes alone, for what the table lacks.
#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <re2/re2.h>

#include <algorithm>
#include <array>

#include "client/convert/architectures/architecture.h"

namespace quantd::convert {
namespace {

constexpr std::array kHeads = {"lm_head",
                               "embed_out",
                               "proj_out",
                               "output_projection",
                               "cls.predictions.decoder",
                               "lm_head.decoder",
                               "vocab_projector",
                               "classifier",
                               "qa_outputs",
                               "score"};
constexpr std::array kConv1dTypes = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"};
const LazyRE2 kConv1dKey = {R"(\.(c_attn|q_attn|c_proj|c_fc)\.weight$)"};
const LazyRE2 kEmbeddingName = {R"((?i)emb|(^|\.)(wte|wpe|shared|w|relative_attention_bias)$)"};
const LazyRE2 kRouterName = {R"((^|\.)(gate|shared_expert_gate|router(\..*)?)$)"};
const LazyRE2 kInBlock = {R"(\.\d+\.)"};

}  // namespace

TensorRole GuessRole(const Architecture& architecture, const std::string& key, const Shape& shape) {
  using enum TensorRole;
  const bool expert =
      absl::StrContains(key, "experts.") && !absl::StrContains(key, "shared_experts.");
  if (shape.size() == 3 && expert) return kFusedExperts;
  if (shape.size() != 2) return kNotMatrix;
  if (!absl::EndsWith(key, ".weight")) return kOtherMatrix;
  const std::string module(absl::StripSuffix(key, ".weight"));
  if (std::ranges::any_of(kHeads, [&](const std::string& head) {
        return module == head || absl::EndsWith(module, "." + head);
      })) {
    return kHead;
  }
  if (RE2::PartialMatch(module, *kEmbeddingName)) return kEmbedding;
  if (shape[0] == architecture.vocab_size && !RE2::PartialMatch(key, *kInBlock)) return kVocabulary;
  if (RE2::PartialMatch(module, *kRouterName)) return kRouter;
  if (expert) return kExpert;
  return architecture.UsesConv1d() && RE2::PartialMatch(key, *kConv1dKey) ? kConv1d : kLinear;
}

bool Architecture::UsesConv1d() const { return std::ranges::count(kConv1dTypes, model_type) > 0; }

std::span<const char* const> HeadNames() { return kHeads; }

}  // namespace quantd::convert
