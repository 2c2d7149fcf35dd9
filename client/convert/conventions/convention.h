// How one library stores quantized tensors and models, to write and to read.
#pragma once

#include <absl/status/statusor.h>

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
};

// What a model's config has to say of an export.
struct Export {
  const Architecture& architecture;
  Scheme scheme;
  // The model's own.
  DType dtype;
  // The modules whose weights are matrices and are not quantized.
  std::set<std::string> left;
};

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

  // Says why no loader would take a model in this scheme, if none would.
  virtual absl::Status CheckExportable(const Scheme& scheme) const;
  // Why the loader cannot take a linear layer of this role quantized, or null.
  virtual const char* ReasonToLeave(TensorRole /*role*/) const { return nullptr; }
  // Whether the loader has a Conv1D's weights as [out, in].
  virtual bool TransposesConv1d() const { return true; }
  // What the library would quantize, for these weights of a model.
  virtual QuantizedInfo ForModel(QuantizedInfo info) const { return info; }
  // Between the plain model's name for a tensor that is quantized, and the loader's.
  virtual std::string LoadersName(const Architecture& /*architecture*/,
                                  const std::string& name) const {
    return name;
  }
  virtual std::string PlainName(const Architecture& /*architecture*/,
                                const std::string& name) const {
    return name;
  }
  // For the metadata entry "format".
  virtual const char* Framework() const { return "pt"; }
  virtual void WriteConfig(const Export& /*model*/, Json& /*config*/) const {}
};

const Convention& AwqConvention();
const Convention& BitsandbytesConvention();
const Convention& CompressedTensorsConvention();
const Convention& GptqConvention();
const Convention& MlxConvention();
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
