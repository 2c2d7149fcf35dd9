#include "client/convert/advice.h"

#include <absl/strings/str_format.h>

#include "common/status.h"

namespace quantd::convert {
namespace {

using Outcome = Verdict::Outcome;

// Of the model's weights, by count.
double QuantizedShare(const Export& model) {
  double all = 0;
  double quantized = 0;
  for (const ExportedTensor& tensor : model.tensors) {
    const auto count = static_cast<double>(Elements(tensor.shape));
    all += count;
    quantized += tensor.scheme ? count : 0;
  }
  return quantized / std::max(all, 1.0);
}

std::vector<Verdict> VerdictsOn(const Export& model) {
  return ConventionFor(model.scheme).Judge(model);
}

// Where the convention's own loader fails, another counts only if it has been run, or if the export
// was asked for with it in mind.
bool Loadable(const Export& model) {
  const std::vector<Verdict> verdicts = VerdictsOn(model);
  const auto loads = [&](const Verdict& verdict) {
    const bool trusted = &verdict == verdicts.data() || model.dynamic_activations;
    return verdict.outcome == Outcome::kLoads || (verdict.outcome == Outcome::kUntried && trusted);
  };
  return std::ranges::any_of(verdicts, loads);
}

// The first scheme, from the nearest on, that loads and quantizes a good deal more than `share`.
std::string Suggestion(const Input& input, const Recipe& recipe, double share) {
  std::vector<Scheme> schemes;
  for (const int group : {64, 32}) {
    if (const auto* int4 = std::get_if<Int4>(&recipe.scheme))
      schemes.emplace_back(Int4{group, int4->symmetric});
    if (const auto* affine = std::get_if<Affine>(&recipe.scheme))
      schemes.emplace_back(Affine{affine->bits, group});
  }
  if (IsAnyOf<Fp8, W8, Int8>(recipe.scheme))
    schemes.insert(schemes.end(), {Fp8{Fp8::Scale::kChannel}, Int8{}, Affine{8}});
  schemes.insert(schemes.end(),
                 {Int4{}, Int4{64}, Int4{32}, Nf4{}, Fp8{Fp8::Scale::kChannel}, Affine{}});
  for (const Scheme& scheme : schemes) {
    const absl::StatusOr<Selection> trial =
        Select(input, {.scheme = scheme, .filters = recipe.filters});
    if (!trial.ok() || !trial->exported) continue;
    const double better = QuantizedShare(*trial->exported);
    if (better > share * 1.25 && Loadable(*trial->exported)) {
      return absl::StrFormat(". --scheme %s quantizes %.0f%% of the weights, for %s",
                             ToString(scheme), 100 * better,
                             VerdictsOn(*trial->exported)[0].engine);
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<Advice> Advise(const Input& input, const Recipe& recipe, const Selection& selection,
                              bool force) {
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", input.model.path, " can be quantized as ",
                   std::string(Name(recipe.scheme)),
                   selection.exported ? Suggestion(input, recipe, 0) : "");
  }
  if (!selection.exported) return Advice{{}, selection.warnings};
  const Export& model = *selection.exported;
  Advice advice{VerdictsOn(model), selection.warnings};
  if (!force && !Loadable(model)) {
    std::string reasons;
    for (const Verdict& verdict : advice.verdicts)
      absl::StrAppend(&reasons, verdict.engine, ": ", verdict.reason, ". ");
    return Invalid("no engine is known to load this output. ", reasons, "--force writes it anyway",
                   Suggestion(input, recipe, 0));
  }
  if (model.architecture.facts == nullptr) {
    advice.warnings.push_back(
        absl::StrCat("the model type ", Quoted(model.architecture.model_type),
                     " is unknown, so its layers were guessed from their names. Check the output "
                     "with `python -m quantd verify`"));
  }
  if (const double share = QuantizedShare(model); share < 0.5) {
    advice.warnings.push_back(absl::StrCat(
        absl::StrFormat("%.0f%% of the weights are left as they are", 100 * (1 - share)),
        Suggestion(input, recipe, share)));
  }
  return advice;
}

}  // namespace quantd::convert
