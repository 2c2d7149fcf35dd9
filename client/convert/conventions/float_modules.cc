#include "client/convert/conventions/float_modules.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <re2/re2.h>

namespace quantd::convert {
namespace {

bool HasOneStarting(const std::set<std::string>& names, const std::string& prefix) {
  const auto found = names.lower_bound(prefix);
  return found != names.end() && absl::StartsWith(*found, prefix);
}

// A layer that transformers splits becomes several modules, of which the table names the first. The
// others lie beside it.
std::vector<std::string> ModulesBeside(const Architecture& architecture,
                                       const std::string& module) {
  const Templated parsed = architecture.Parse(module);
  const auto parent = [](const std::string& name) { return name.substr(0, name.rfind('.') + 1); };
  std::vector<std::string> modules;
  for (const auto& [key, layer] : architecture.facts->tensors) {
    if (layer.multiplies() && parent(layer.module) == parent(parsed.pattern))
      modules.push_back(parsed.Fill(layer.module));
  }
  return modules;
}

}  // namespace

FloatModules::FloatModules(const Export& model) : model_(model) {
  const TypeFacts* facts = model.architecture.facts.get();
  const std::string lead = facts != nullptr ? facts->prefix + "." : "";
  std::set<std::string> present;
  for (const ExportedTensor& tensor : model.tensors) {
    const Layer& layer = tensor.layer;
    present.insert(layer.module);
    if (tensor.scheme) {
      if (!model.as_released)
        quantized_.insert({tensor.module(), layer.module, lead + layer.module});
    } else if (facts != nullptr &&
               (layer.role == TensorRole::kFusedExperts || layer.role == TensorRole::kExpert)) {
      experts_.insert({ExpertsOf(tensor.key), ExpertsOf(layer.module + ".")});
    } else if (tensor.shape.size() == 2 && absl::EndsWith(tensor.key, ".weight")) {
      names_.insert(tensor.module());
      if (layer.known && layer.role != TensorRole::kEmbedding) names_.insert(layer.module);
    }
  }
  for (const ExportedTensor& tensor : model.tensors) {
    if (tensor.layer.role != TensorRole::kReshaped) continue;
    for (const std::string& module : ModulesBeside(model.architecture, tensor.layer.module)) {
      if (!present.contains(module)) names_.insert(module);
    }
  }
  experts_.erase("");
  for (const std::string& name : quantized_) reversed_.emplace(name.rbegin(), name.rend());
  for (const auto& [key, layer] :
       facts != nullptr ? facts->tensors : std::map<std::string, Layer>()) {
    const bool linear =
        layer.role != TensorRole::kEmbedding && layer.role != TensorRole::kOtherMatrix;
    if (linear && !absl::StrContains(layer.module, '#') && !present.contains(layer.module))
      names_.insert(layer.module);
  }
  for (const char* head : HeadNames()) {
    if (names_.insert(head).second) guesses_.insert(head);
  }
}

bool FloatModules::EndsQuantized(const std::string& suffix) const {
  return HasOneStarting(reversed_, {suffix.rbegin(), suffix.rend()});
}

bool FloatModules::StartsQuantized(const std::string& prefix) const {
  return HasOneStarting(quantized_, prefix);
}

std::string FloatModules::Exactly(const std::string& name) const {
  const Architecture& architecture = model_.architecture;
  if (architecture.facts == nullptr) return RE2::QuoteMeta(name) + "$";
  return absl::StrCat("(", RE2::QuoteMeta(architecture.facts->prefix + "."), ")?",
                      RE2::QuoteMeta(name.substr(architecture.Parse(name).lead.size())), "$");
}

}  // namespace quantd::convert
