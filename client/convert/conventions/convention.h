// How one library stores quantized tensors and models, to write and to read.
#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/convert/architectures/architecture.h"
#include "client/convert/conventions/inspector.h"

namespace quantd::convert {

// The parts of a quantized tensor that have no key of their own, by name.
using LooseParts = std::map<std::string, std::vector<uint8_t>>;

// The file's keys for one quantized tensor.
struct Keys {
  // By part. The others are loose, and lie in the state.
  std::map<std::string, std::string> parts;
  // Small tensors that the library expects besides, with their content.
  std::map<std::string, Tensor> constants;
  // Of a u8 tensor that holds Convention::State, or empty.
  std::string state;
};

struct Recognized {
  QuantizedInfo info;
  // Parts whose keys are not the usual ones.
  std::map<std::string, std::string> renamed = {};
  // Keys that belong to the tensor but add nothing to it.
  std::vector<std::string> unused = {};
  std::string caveat = {};
  // Parts that had to be made from what the file has.
  LooseParts made = {};
  // Whether the file says which type the values had.
  bool typed = true;
  // Whether a plain model has its last two dimensions the other way round.
  bool transposed = false;
};

// One tensor of a model that is being exported.
struct ExportedTensor {
  std::string key;
  Shape shape;
  Layer layer;
  // As the user gave it. Empty if the tensor is left as it is.
  std::optional<Scheme> scheme;

  std::string module() const { return std::string(absl::StripSuffix(key, ".weight")); }
};

// What a model's config has to say of an export, and what decides whether it loads.
struct Export {
  Architecture architecture;
  // That of the layers that no rule names.
  Scheme scheme;
  // The model's own.
  DType dtype = DType::kF32;
  bool dynamic_activations = false;
  std::vector<ExportedTensor> tensors = {};
  // Whether to write the config that the first release wrote, right or not.
  bool as_released = false;

  template <class Test>
  const ExportedTensor* FindQuantized(const Test& test) const {
    const auto found = std::ranges::find_if(
        tensors, [&](const ExportedTensor& one) { return one.scheme && test(one); });
    return found == tensors.end() ? nullptr : &*found;
  }
};

// Whether an engine will load an export.
struct Verdict {
  enum class Outcome : uint8_t { kLoads, kUntried, kFails };

  std::string engine;
  Outcome outcome = Outcome::kLoads;
  // Unless it loads.
  std::string reason = {};
};

// Empty for a scheme that is not microscaled.
std::optional<MicroRecipe> MicroRecipeOf(const Scheme& scheme);

// Whether any of its tensors is.
bool IsMicroscaled(const Export& model);

// Says so if the export is microscaled, and no model of its type has been run like that.
Verdict UnlessMicroUntried(const Export& model, Verdict verdict);

// What transformers does with an export in which nothing else is wrong.
Verdict TransformersVerdict(const Export& model);

// The defaults are quantd's own: `name` for the codes and `name.part` for the rest, and no models.
// A method that reads a file throws for a tensor that looks like the library's but cannot be read.
class Convention {
 public:
  virtual ~Convention() = default;

  // ---- Tensors

  // Whether this library defined the scheme.
  virtual bool Defines(const Scheme& scheme) const = 0;
  // Changes the default keys into the library's.
  virtual void Rename(const std::string& /*name*/, const QuantizedInfo& /*info*/,
                      Keys& /*keys*/) const {}
  virtual std::string State(const QuantizedInfo& /*info*/, const LooseParts& /*parts*/) const {
    return "";
  }
  virtual LooseParts ReadState(ByteView /*state*/) const { return {}; }

  // If `key` marks one of the library's tensors, the name that this has when dequantized.
  virtual std::optional<std::string> Marks(const Inspector& file, const std::string& key) const = 0;
  virtual Recognized Read(const Inspector& file, const std::string& name,
                          const std::string& key) const = 0;

  // ---- Models

  // Whether a config's quantization section is this library's. Throws if it is, but holds something
  // that quantd would read wrongly.
  virtual bool Understands(const Json& /*section*/) const { return false; }

  // Says why no loader would take a model in this scheme, if none would.
  virtual absl::Status CheckExportable(const Scheme& scheme) const;
  // The same for a model that has both schemes.
  virtual absl::Status CheckMixable(const Scheme& /*a*/, const Scheme& /*b*/) const {
    return absl::OkStatus();
  }
  // Whether vLLM's fused layers have to agree.
  virtual bool ServesVllm() const { return false; }
  // Why the loader cannot take a layer quantized, or null.
  virtual const char* ReasonToLeave(const Architecture& /*architecture*/, const Layer& /*layer*/,
                                    const Scheme& /*scheme*/) const {
    return nullptr;
  }
  // How the library's models have their experts where a plain model must not. By default they are
  // as transformers insists on.
  virtual std::span<const Regrouping> Regroupings(const Architecture& architecture) const;
  // What an export must do to them, and what it may do so that they can be quantized.
  virtual std::span<const Regrouping> NeededRegroupings(const Architecture& architecture) const {
    return Regroupings(architecture);
  }
  virtual std::span<const Regrouping> UsefulRegroupings(
      const Architecture& /*architecture*/) const {
    return {};
  }
  // Why a plain copy of one of the library's own models may not load elsewhere, or null.
  virtual const char* DoubtOfPlain(const Architecture& /*architecture*/) const { return nullptr; }
  // Whether the loader has a Conv1D's weights as [out, in].
  virtual bool TransposesConv1d() const { return true; }
  // What the library would quantize, for these weights of a model.
  virtual QuantizedInfo ForModel(QuantizedInfo info) const { return info; }
  // Between the plain model's name for a tensor and the loader's.
  virtual std::string LoadersName(const Architecture& /*architecture*/, const std::string& name,
                                  bool /*quantized*/) const {
    return name;
  }
  virtual std::string PlainName(const Architecture& /*architecture*/,
                                const std::string& name) const {
    return name;
  }
  // For the metadata entry "format".
  virtual const char* Framework() const { return "pt"; }
  virtual void WriteConfig(const Export& /*model*/, OrderedJson& /*config*/) const {}
  // The loader that the convention is chiefly for comes first.
  virtual std::vector<Verdict> Judge(const Export& /*model*/) const { return {}; }
};

const Convention& AwqConvention();
const Convention& BitsandbytesConvention();
const Convention& CompressedTensorsConvention();
const Convention& GptqConvention();
const Convention& MlxConvention();
// gpt-oss's MXFP4, which is only read.
const Convention& GptOssConvention();
// For the schemes that no library keeps in files.
const Convention& OwnConvention();

// `name` with a final "weight" replaced by `leaf`, or else with a dot and `leaf` added.
std::string Sibling(const std::string& name, const std::string& leaf);

template <class Values>
Tensor Constant(DType dtype, Shape shape, const Values& values) {
  const ByteView bytes = AsBytes(values);
  return {{dtype, std::move(shape)}, {bytes.begin(), bytes.end()}};
}

template <class... Schemes>
bool IsAnyOf(const Scheme& scheme) {
  return (std::holds_alternative<Schemes>(scheme) || ...);
}

}  // namespace quantd::convert
