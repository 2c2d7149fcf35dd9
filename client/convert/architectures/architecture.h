// What each of a model's tensors is for, and what the loaders make of it.
//
// types.json has that for each model type. scripts/architectures writes it, from the loaders. Its
// names are templates: they have # for each number, and lack the base model's prefix.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "quantd/format/tensor.h"

namespace quantd::convert {

enum class TensorRole : uint8_t {
  kLinear,
  // A linear layer whose weights are stored as [in, out], as GPT-2's are.
  kConv1d,
  // One expert's linear layer, which transformers joins with the others' as it loads.
  kExpert,
  // Those of all the experts of a layer, in one tensor.
  kFusedExperts,
  kEmbedding,
  kHead,
  // Outside the numbered blocks, and with a row for each token.
  kVocabulary,
  kRouter,
  // A linear layer that shares its weights with another.
  kTied,
  // A linear layer that transformers splits, joins or reorders as it loads.
  kReshaped,
  // A matrix that is no linear layer's weight.
  kOtherMatrix,
  kNotMatrix,
};

struct Layer {
  TensorRole role = TensorRole::kNotMatrix;
  // Whether the table has it. If not, the role is a guess from its name, and the rest is unset.
  bool known = false;
  // transformers' name for its module, without the base model's prefix.
  std::string module = {};
  bool has_bias = false;
  // Its class is derived from nn.Linear.
  bool subclass = false;
  // transformers keeps it in f32.
  bool keeps_f32 = false;
  // The model's code reads its weights, besides calling it.
  bool read_directly = false;
  // Its input has more than three dimensions.
  bool deep_input = false;
  // mlx-lm drops or rearranges it.
  bool mlx_floats = false;

  bool multiplies() const {
    return role == TensorRole::kLinear || role == TensorRole::kConv1d ||
           role == TensorRole::kExpert;
  }
};

// How a loader has some experts' weights or biases, where the plain model has them otherwise. Of
// two templates, one with a number less holds all the experts, as do both if they have the same
// count.
struct Regrouping {
  // Which of the plain tensor's outputs.
  enum class Share : uint8_t { kAll, kFirst, kSecond, kEven, kOdd };

  std::string plain;
  std::string stored;
  Share share = Share::kAll;
  // Whether the plain tensor has each expert as [in, out].
  bool transposed = false;
};

struct MlxFacts {
  enum class Experts : uint8_t { kFloats, kSeparate, kStacked };

  // Whether a tiny model was loaded, quantized.
  bool tried = false;
  // Why that failed, or empty.
  std::string failure;
  // How it takes quantized experts, if it does.
  Experts experts = Experts::kFloats;
  std::vector<Regrouping> stacks;
  // Whether its own models have every other tensor as transformers does.
  bool keeps_the_rest = false;
};

struct TypeFacts {
  std::string prefix;
  // Whether a tiny model of the type has been through every scheme.
  bool tried = false;
  // Whether transformers' initialization reads weights, which a packed layer lacks.
  bool init_reads_weights = false;
  // How transformers takes fused experts quantized, and whether it insists on that.
  std::vector<Regrouping> cuts;
  bool must_cut = false;
  // By a scheme's SPEC or name: how a tiny export failed in transformers, or may have.
  std::map<std::string, std::string> failures;
  std::map<std::string, std::string> doubts;
  std::map<std::string, Layer> tensors;
  // Each is empty if that engine has no such model.
  std::optional<MlxFacts> mlx;
  // The sets of sibling layers that vLLM fuses.
  std::optional<std::vector<std::set<std::string>>> vllm_fuses;
  bool vllm_tried = false;
  // Whether MXFP4, MXFP8 and NVFP4 have been run too, in transformers and mlx-lm.
  bool tried_microscaled = false;
};

// A key, taken apart.
struct Templated {
  // The base model's prefix and a dot, if the key starts so.
  std::string lead;
  std::string pattern;
  std::vector<std::string> numbers;

  // Another template, with these numbers.
  std::string Fill(const std::string& other) const;
};

struct Architecture {
  std::string model_type;
  int64_t vocab_size = 0;
  // Null for a type that the table lacks.
  std::shared_ptr<const TypeFacts> facts = nullptr;

  static Architecture Of(const std::string& model_type, int64_t vocab_size);

  Templated Parse(const std::string& key) const;
  Layer LayerOf(const std::string& key, const Shape& shape) const;
  // For a layer that vLLM fuses with others, a name that those share; otherwise empty.
  std::string FusedGroupOf(const std::string& key, const Layer& layer) const;
  bool UsesConv1d() const;
};

// By its name and size alone, for a tensor that the table lacks.
TensorRole GuessRole(const Architecture& architecture, const std::string& key, const Shape& shape);

// The path up to and with "experts", for a key below that; otherwise empty.
std::string ExpertsOf(const std::string& key);

// The usual names of output heads. One that is tied to the embedding is in no file.
std::span<const char* const> HeadNames();

}  // namespace quantd::convert
