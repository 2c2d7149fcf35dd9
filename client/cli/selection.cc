#include "client/cli/selection.h"

#include <re2/re2.h>

#include <cstring>
#include <list>
#include <set>

#include "client/cli/loaders.h"
#include "common/status.h"

namespace quantd::cli {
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

absl::StatusOr<Job> MakeJob(const Model& model, const std::string& name, const Scheme& scheme,
                            bool named) {
  const StoredTensor& tensor = *model.file.Find(name);
  const std::optional<TensorInfo> info = tensor.info();
  if (!info) return Invalid("dtype is ", tensor.dtype);
  const Loader loader = LoaderFor(scheme);
  if (const char* why =
          model.config ? ReasonToLeave(*model.config, loader, name, info->shape) : nullptr) {
    return Invalid(why);
  }
  if (!named && info->shape.size() != 2) {
    return Invalid("shape ", ToString(info->shape), " is not a matrix");
  }
  Job job{name, name, {*info, tensor.bytes}, false, {{scheme, *info}}, {}};
  if (model.config && IsFloat(info->dtype)) {
    job.name = LoadersName(*model.config, loader, name);
    job.transpose = Transposes(*model.config, loader, name);
    if (job.transpose) std::ranges::reverse(job.op.info.tensor.shape);
    if (std::holds_alternative<Int8>(scheme)) {
      // A model's threshold is for its activations, and bitsandbytes narrows its weights first.
      job.op.info.scheme = Int8{};
      job.op.info.tensor.dtype = DType::kF16;
    }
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

template <class From, class To>
void Rearrange(const TensorView& matrix, bool transpose, uint8_t* out) {
  constexpr int64_t kBand = 32;
  const int64_t rows = matrix.info.shape[0];
  const int64_t cols = matrix.info.shape[1];
  // A band of rows at a time, so that both sides stay in the cache.
  for (int64_t band = 0; band < rows; band += kBand) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = band; row < std::min(band + kBand, rows); ++row) {
        From value;
        std::memcpy(&value, &matrix.data[(row * cols + col) * sizeof(From)], sizeof(From));
        uint8_t* place = out + (transpose ? col * rows + row : row * cols + col) * sizeof(To);
        format::StoreAligned(place, format::Narrow<To>(format::Widen(value)));
      }
    }
  }
}

}  // namespace

std::vector<uint8_t> Rearranged(const TensorView& matrix, bool transpose, DType dtype) {
  std::vector<uint8_t> out(Bytes({dtype, matrix.info.shape}));
  format::VisitFloat(matrix.info.dtype, [&]<class From>(From /*tag*/) {
    format::VisitFloat(
        dtype, [&]<class To>(To /*tag*/) { Rearrange<From, To>(matrix, transpose, out.data()); });
  });
  return out;
}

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

}  // namespace quantd::cli
