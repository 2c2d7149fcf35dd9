#include "client/convert/selection.h"

#include <re2/re2.h>

#include <list>
#include <set>

#include "client/convert/rearrange.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

class Patterns {
 public:
  absl::Status Compile(const std::string& flag, const std::vector<std::string>& sources) {
    for (const std::string& source : sources) {
      const RE2& pattern = patterns_.emplace_back(source, RE2::Quiet);
      if (!pattern.ok()) return Invalid(flag, " is not a regular expression: ", pattern.error());
    }
    return absl::OkStatus();
  }

  bool Match(const std::string& name) const {
    return std::any_of(patterns_.begin(), patterns_.end(),
                       [&](const RE2& pattern) { return RE2::PartialMatch(name, pattern); });
  }

  // A pattern that matches nothing is most likely mistyped.
  absl::Status CheckUsed(const std::string& flag, const SafetensorsFile& file) const {
    for (const RE2& pattern : patterns_) {
      if (std::none_of(file.tensors.begin(), file.tensors.end(), [&](const auto& tensor) {
            return RE2::PartialMatch(tensor.first, pattern);
          })) {
        return Invalid(flag, " '", pattern.pattern(), "' matches no tensor of ", file.path);
      }
    }
    return absl::OkStatus();
  }

 private:
  std::list<RE2> patterns_;
};

// Why a model's tensor is not a linear layer's weight that the loader can take quantized, or null.
const char* ReasonToLeave(TensorRole role, const Convention& convention) {
  switch (role) {
    case TensorRole::kFusedExperts:
      return "fused expert weights, which this loader takes only as floats";
    case TensorRole::kOtherMatrix:
      return "not a linear layer's weight";
    case TensorRole::kHead:
      return "an output head";
    case TensorRole::kEmbedding:
      return "an embedding";
    case TensorRole::kVocabulary:
      return "as long as the vocabulary: an embedding or a head";
    case TensorRole::kRouter:
      return "a router of experts";
    default:
      return convention.ReasonToLeave(role);
  }
}

absl::StatusOr<Job> MakeJob(const Model& model, const std::string& name, const Scheme& scheme,
                            bool named) {
  const StoredTensor& tensor = *model.file.Find(name);
  const std::optional<TensorInfo> info = tensor.info();
  if (!info) return Invalid("dtype is ", tensor.dtype);
  const Convention& convention = ConventionFor(scheme);
  if (model.config) {
    const TensorRole role = model.config->architecture.RoleOf(name, info->shape);
    if (const char* why = ReasonToLeave(role, convention)) return Invalid(why);
  }
  if (!named && info->shape.size() != 2) {
    return Invalid("shape ", ToString(info->shape), " is not a matrix");
  }
  Job job{name, name, {*info, tensor.bytes}, false, {{scheme, *info}}, {}};
  if (model.config && IsFloat(info->dtype)) {
    const Architecture& architecture = model.config->architecture;
    job.name = convention.LoadersName(architecture, name);
    job.transpose = convention.TransposesConv1d() && architecture.IsConv1d(name);
    if (job.transpose) std::ranges::reverse(job.op.info.tensor.shape);
    job.op.info = convention.ForModel(job.op.info);
  }
  QUANTD_ASSIGN_OR_RETURN(job.signature, Describe(job.op));
  return job;
}

// The scales of a tensor that is already quantized are float matrices too.
absl::StatusOr<std::set<std::string>> QuantizedKeys(const Model& model, const Filters& filters) {
  if (model.config && model.config->quantized) {
    return Invalid(model.path, " is quantized already, as its config says; dequantize it first");
  }
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors quantized, FindQuantized(model.file, {}));
  std::set<std::string> keys;
  for (const auto& [name, stored] : quantized) {
    if (model.config) return Invalid(name, " is quantized already; dequantize the model first");
    if (stored.ok()) {
      keys.insert(stored->keys.begin(), stored->keys.end());
    } else if (filters.include.empty()) {
      return Annotate(stored.status(), "the input seems to be quantized already");
    }
  }
  return keys;
}

}  // namespace

TensorView Job::Values(std::vector<uint8_t>& room) const {
  if (!transpose && op.info.tensor.dtype == stored.info.dtype) return stored;
  room = Rearranged(stored, transpose, op.info.tensor.dtype);
  return {op.info.tensor, room};
}

int64_t Job::QuantizedBytes() const {
  int64_t bytes = 0;
  for (const Part& part : signature.outputs) bytes += part.bytes();
  return bytes;
}

absl::StatusOr<Selection> Select(const Model& model, const Scheme& scheme, const Filters& filters) {
  Patterns include;
  Patterns exclude;
  QUANTD_RETURN_IF_ERROR(include.Compile("--include", filters.include));
  QUANTD_RETURN_IF_ERROR(exclude.Compile("--exclude", filters.exclude));
  QUANTD_RETURN_IF_ERROR(include.CheckUsed("--include", model.file));
  QUANTD_ASSIGN_OR_RETURN(const std::set<std::string> taken, QuantizedKeys(model, filters));

  Selection selection;
  for (const auto& [name, tensor] : model.file.tensors) {
    const bool included = include.Match(name);
    // In a model, --include only narrows the choice, since the loader has the last word.
    const bool named = included && !model.config;
    if (exclude.Match(name)) {
      selection.left.push_back({name, "matches --exclude"});
    } else if (!included && !filters.include.empty()) {
      selection.left.push_back({name, "does not match --include"});
    } else if (auto job = taken.contains(name) ? Invalid("is part of a quantized tensor")
                                               : MakeJob(model, name, scheme, named);
               job.ok()) {
      selection.jobs.push_back(*std::move(job));
    } else if (named) {
      return Annotate(job.status(), name);
    } else {
      selection.left.push_back({name, std::string(job.status().message())});
    }
  }
  return selection;
}

}  // namespace quantd::convert
