#include "client/convert/selection.h"

#include <absl/strings/match.h>

#include <set>

#include "client/convert/patterns.h"
#include "client/convert/regroup.h"
#include "common/status.h"
#include "kernels/method/inputs.h"

namespace quantd::convert {
namespace {

// Why a model's tensor is not a linear layer's weight that any loader takes quantized, or null.
const char* ReasonToLeave(TensorRole role) {
  static const std::map<TensorRole, const char*> kReasons = {
      {TensorRole::kFusedExperts, "fused expert weights, which this loader takes only as floats"},
      {TensorRole::kOtherMatrix, "not a linear layer's weight"},
      {TensorRole::kHead, "an output head"},
      {TensorRole::kEmbedding, "an embedding"},
      {TensorRole::kVocabulary, "as long as the vocabulary: an embedding or a head"},
      {TensorRole::kRouter, "a router of experts"},
      {TensorRole::kTied, "tied to another layer's weights"},
      {TensorRole::kReshaped, "a layer that transformers rearranges as it loads"}};
  const auto found = kReasons.find(role);
  return found == kReasons.end() ? nullptr : found->second;
}

// Checks the schemes against each other, and puts w8 in the place of int8 where that is meant.
absl::Status Settle(Recipe& recipe, bool directory) {
  std::vector<Scheme*> schemes = {&recipe.scheme};
  for (Rule& rule : recipe.rules) schemes.push_back(&rule.scheme);
  if (recipe.dynamic_activations) {
    if (!directory)
      return Invalid("--activations goes into a config, so it needs a model's directory");
    for (Scheme* scheme : schemes) {
      if (*scheme == Scheme(Int8{})) *scheme = W8{};
    }
    if (std::ranges::none_of(schemes,
                             [](const Scheme* scheme) { return IsAnyOf<Fp8, W8>(*scheme); })) {
      return Invalid("--activations dynamic needs fp8, or int8 with no threshold, not ",
                     ToString(recipe.scheme));
    }
  }
  for (const Scheme* scheme : schemes)
    QUANTD_RETURN_IF_ERROR(Checked([&] { method::CheckScheme(recipe.method, *scheme); }));
  const Convention& convention = ConventionFor(recipe.scheme);
  for (const Scheme* scheme : directory ? schemes : std::vector<Scheme*>()) {
    if (&ConventionFor(*scheme) != &convention) {
      return Invalid("no library loads a model that has both ", std::string(Name(recipe.scheme)),
                     " and ", std::string(Name(*scheme)));
    }
    QUANTD_RETURN_IF_ERROR(convention.CheckMixable(recipe.scheme, *scheme));
  }
  return absl::OkStatus();
}

// Goes through one set of values.
class Chooser {
 public:
  Chooser(const Input& input, const Recipe& recipe, const Architecture* architecture)
      : input_(input),
        recipe_(recipe),
        convention_(ConventionFor(recipe.scheme)),
        architecture_(architecture) {}

  absl::StatusOr<Selection> Run(const Values& values) {
    for (const std::string& source : recipe_.filters.include)
      QUANTD_RETURN_IF_ERROR(include_.Add(source));
    for (const std::string& source : recipe_.filters.exclude)
      QUANTD_RETURN_IF_ERROR(exclude_.Add(source));
    for (const Rule& rule : recipe_.rules) QUANTD_RETURN_IF_ERROR(rules_.Add(rule.pattern));
    std::vector<Choice> choices;
    choices.reserve(values.size());
    for (const auto& [key, value] : values) choices.push_back(Look(key, value));
    for (const Patterns* strict : {&include_, &rules_}) {
      if (const auto complaints = strict->Complaints(input_.model.file.path); !complaints.empty())
        return Invalid(complaints[0]);
    }
    QUANTD_RETURN_IF_ERROR(FindTaken());
    for (Choice& choice : choices) QUANTD_RETURN_IF_ERROR(Decide(choice));
    return Gather(choices);
  }

 private:
  struct Choice {
    const std::string& key;
    const Value& value;
    Layer layer;
    bool included;
    bool excluded;
    size_t rule;
    // Of the layers that vLLM fuses with it, or empty.
    std::string group = {};
    // The scheme that was asked for, and the job or the reason why there is none.
    Scheme scheme = {};
    std::optional<Job> job = {};
    std::string reason = {};
  };

  // Layers that an engine fuses share the first rule that any of them matches, and are left if one
  // is.
  struct Group {
    size_t rule = Patterns::kNone;
    const std::string* left = nullptr;
  };

  Choice Look(const std::string& key, const Value& value) {
    Choice choice{key,
                  value,
                  {},
                  include_.Match(key, value.origins) != Patterns::kNone,
                  exclude_.Match(key, value.origins) != Patterns::kNone,
                  rules_.Match(key, value.origins)};
    if (architecture_ == nullptr) return choice;
    choice.layer = architecture_->LayerOf(key, value.tensor.shape);
    // Experts that were stacked for the loader are in no table of transformers'.
    if (!value.origins.empty() && !choice.layer.multiplies()) {
      choice.layer = {absl::EndsWith(key, ".weight") ? TensorRole::kLinear : TensorRole::kNotMatrix,
                      true};
    }
    if (convention_.ServesVllm()) choice.group = architecture_->FusedGroupOf(key, choice.layer);
    if (!choice.group.empty())
      groups_[choice.group].rule = std::min(groups_[choice.group].rule, choice.rule);
    return choice;
  }

  // In a file, the scales of a tensor that is already quantized are float matrices too.
  absl::Status FindTaken() {
    if (architecture_ != nullptr) return absl::OkStatus();
    for (const auto& [name, stored] : input_.quantized) {
      if (stored.ok()) {
        taken_.insert(stored->keys.begin(), stored->keys.end());
      } else if (recipe_.filters.include.empty()) {
        return Annotate(stored.status(), "the input seems to be quantized already");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Decide(Choice& choice) {
    Group alone{choice.rule};
    Group& group = choice.group.empty() ? alone : groups_.at(choice.group);
    choice.scheme =
        group.rule == Patterns::kNone ? recipe_.scheme : recipe_.rules[group.rule].scheme;
    if (!choice.excluded && !choice.included && !recipe_.filters.include.empty()) {
      choice.reason = "does not match --include";
      return absl::OkStatus();
    }
    // In a model, --include only narrows the choice, since the loader has the last word.
    const bool named = choice.included && !choice.excluded && architecture_ == nullptr;
    absl::StatusOr<Job> job = MakeJob(choice, named);
    if (job.ok()) {
      choice.job = *std::move(job);
      return absl::OkStatus();
    }
    choice.reason = std::string(job.status().message());
    group.left = &choice.key;
    return named ? Annotate(job.status(), choice.key) : absl::OkStatus();
  }

  absl::StatusOr<Job> MakeJob(const Choice& choice, bool named) const {
    if (choice.excluded) return Invalid("matches --exclude");
    if (taken_.contains(choice.key)) return Invalid("is part of a quantized tensor");
    const std::optional<TensorInfo> info = choice.value.tensor.info();
    if (!info) return Invalid("dtype is ", choice.value.tensor.dtype);
    if (architecture_ != nullptr) {
      if (const char* why = ReasonToLeave(choice.layer.role)) return Invalid(why);
      if (const char* why = convention_.ReasonToLeave(*architecture_, choice.layer, choice.scheme))
        return Invalid(why);
    }
    if (!named && info->shape.size() != 2 && !choice.layer.multiplies()) {
      return Invalid("shape ", ToString(info->shape), " is not a matrix");
    }
    if (architecture_ != nullptr && !choice.layer.multiplies())
      return Invalid("not a linear layer's weight");
    Job job{choice.key, choice.key,   *info,
            false,      choice.value, {{choice.scheme, *info}, recipe_.method}};
    if (architecture_ != nullptr && IsFloat(info->dtype)) {
      job.name = convention_.LoadersName(*architecture_, choice.key, true);
      job.transposed = convention_.TransposesConv1d() && choice.layer.role == TensorRole::kConv1d;
      if (job.transposed) std::ranges::reverse(job.op.info.tensor.shape);
      job.op.info = convention_.ForModel(job.op.info);
      job.values = Rearranged(choice.value, job.transposed, job.op.info.tensor.dtype);
    }
    job.group = choice.group;
    QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(job.op));
    for (const Part& part : signature.outputs) job.quantized_bytes += part.bytes();
    return job;
  }

  Selection Gather(std::vector<Choice>& choices) const {
    Selection selection;
    selection.warnings = exclude_.Complaints(input_.model.file.path);
    Export exported{architecture_ != nullptr ? *architecture_ : Architecture(),
                    recipe_.scheme,
                    DType::kF32,
                    recipe_.dynamic_activations,
                    {},
                    input_.as_released};
    for (Choice& choice : choices) {
      if (const std::string* other = choice.group.empty() ? nullptr : groups_.at(choice.group).left;
          other != nullptr && choice.job) {
        choice.job.reset();
        choice.reason = absl::StrCat("vLLM fuses it with ", *other, ", which is left");
      }
      exported.tensors.push_back({choice.key, choice.value.tensor.shape, choice.layer,
                                  choice.job ? std::optional(choice.scheme) : std::nullopt});
      if (choice.job) {
        selection.jobs.push_back(*std::move(choice.job));
        continue;
      }
      selection.left.push_back({choice.key, choice.reason});
      const bool renames = architecture_ != nullptr && !input_.as_released;
      selection.copies.emplace(
          renames ? convention_.LoadersName(*architecture_, choice.key, false) : choice.key,
          choice.value);
    }
    if (const auto& config = input_.model.config) {
      exported.dtype = config->dtype.value_or(
          selection.jobs.empty() ? DType::kF32 : selection.jobs[0].original.dtype);
      selection.exported = std::move(exported);
    }
    return selection;
  }

  const Input& input_;
  const Recipe& recipe_;
  const Convention& convention_;
  // Null for a file.
  const Architecture* architecture_;
  Patterns include_{"--include"};
  Patterns exclude_{"--exclude"};
  Patterns rules_{"--rule"};
  std::map<std::string, Group> groups_;
  std::set<std::string> taken_;
};

// Whether every expert that was cut out is quantized, in a way that the export's engine takes.
bool CutPays(const Selection& selection, const Convention& convention) {
  const bool left = std::ranges::any_of(
      selection.copies, [](const auto& copy) { return !copy.second.origins.empty(); });
  return !left && selection.exported &&
         (selection.exported->dynamic_activations ||
          convention.Judge(*selection.exported)[0].outcome != Verdict::Outcome::kFails);
}

}  // namespace

// Both a regular expression and a SPEC can have an equals sign. A SPEC starts with a scheme's name.
Rule Rule::Parse(const std::string& text) {
  for (size_t at = text.find('='); at != std::string::npos; at = text.find('=', at + 1)) {
    const std::string spec = text.substr(at + 1);
    const bool named =
        Checked([&] { return format::ParseSpec(spec.substr(0, spec.find(':'))); }).ok();
    if (named || spec.find('=') == std::string::npos)
      return {text.substr(0, at), format::ParseSpec(spec)};
  }
  Reject("expected REGEX=SPEC, not '", text, "'");
}

absl::StatusOr<Selection> Select(const Input& input, Recipe recipe) {
  QUANTD_RETURN_IF_ERROR(Settle(recipe, input.model.config.has_value()));
  if (!input.model.config) return Chooser(input, recipe, nullptr).Run(input.values);
  Architecture architecture = input.model.config->architecture;
  if (input.as_released) architecture.facts = nullptr;
  const Convention& convention = ConventionFor(recipe.scheme);
  Values values = input.values;
  QUANTD_RETURN_IF_ERROR(
      Regroup(architecture, convention.NeededRegroupings(architecture), Toward::kStored, values));
  if (Values cut = values;
      Regroup(architecture, convention.UsefulRegroupings(architecture), Toward::kStored, cut)
          .ok() &&
      cut.size() != values.size()) {
    absl::StatusOr<Selection> selection = Chooser(input, recipe, &architecture).Run(cut);
    if (selection.ok() && CutPays(*selection, convention)) return selection;
  }
  return Chooser(input, recipe, &architecture).Run(values);
}

}  // namespace quantd::convert
