#include "client/convert/gguf/plan.h"

#include "client/convert/patterns.h"

namespace quantd::convert {
namespace {

class GgufPlanner {
 public:
  GgufPlanner(const Server& server, const Gguf& model, const GgufRecipe& recipe)
      : server_(server),
        path_(model.files[0].path),
        recipe_(recipe),
        mixer_(recipe.mix, model, !recipe.imatrix.empty()),
        plan_{model.tensors, {}} {}

  absl::StatusOr<GgufPlan> Run() && {
    for (const std::string& source : recipe_.filters.include)
      QUANTD_RETURN_IF_ERROR(include_.Add(source));
    for (const std::string& source : recipe_.filters.exclude)
      QUANTD_RETURN_IF_ERROR(exclude_.Add(source));
    for (const GgufRule& rule : recipe_.rules) QUANTD_RETURN_IF_ERROR(rules_.Add(rule.pattern));
    if (!recipe_.imatrix.empty()) {
      QUANTD_ASSIGN_OR_RETURN(Imatrix imatrix, Imatrix::Open(recipe_.imatrix));
      plan_.imatrix = std::make_shared<const Imatrix>(std::move(imatrix));
    }
    SortByLayer(plan_.from);
    plan_.to = plan_.from;
    for (size_t i = 0; i < plan_.from.size(); ++i) {
      const GgufTensor& tensor = plan_.from[i];
      plan_.to[i].type = TypeFor(tensor);
      if (plan_.to[i].type == tensor.type || !plan_.to[i].type.quantized) continue;
      QUANTD_RETURN_IF_ERROR(Annotate(AddJobs(i), tensor.name));
    }
    QUANTD_RETURN_IF_ERROR(Conclude());
    return std::move(plan_);
  }

 private:
  GgufType TypeFor(const GgufTensor& tensor) {
    const bool included =
        include_.Match(tensor.name) != Patterns::kNone || recipe_.filters.include.empty();
    const bool excluded = exclude_.Match(tensor.name) != Patterns::kNone;
    const size_t rule = rules_.Match(tensor.name);
    const auto leave = [&](const std::string& reason) {
      if (Rows(tensor.shape) > 1) plan_.left.push_back({tensor.name, reason});
      return tensor.type;
    };
    if (const char* reason = ReasonToLeave(tensor)) return leave(reason);
    // As in llama-quantize, the mix does not count a layer that a rule takes.
    const GgufType wanted = rule != Patterns::kNone ? recipe_.rules[rule].type
                            : recipe_.pure          ? recipe_.mix.type
                                                    : mixer_.Next(tensor);
    if (excluded || !included)
      return leave(excluded ? "matches --exclude" : "does not match --include");
    GgufType type = Fitted(wanted, Cols(tensor.shape));
    if (type != wanted) unfitting_.push_back(tensor.name);
    if (type == tensor.type)
      return leave(type != wanted ? "its rows fill no type's blocks"
                                  : "is " + type.name + " already");
    requantizes_ |= tensor.type.quantized.has_value();
    changes_ = true;
    return type;
  }

  // Empty if there is none.
  absl::StatusOr<std::span<const float>> ImportanceOf(const GgufTensor& tensor,
                                                      const GgufType& type) {
    const int64_t wanted = Elements(tensor.shape) / tensor.shape.end()[-2];
    if (plan_.imatrix != nullptr && plan_.imatrix->importance.contains(tensor.name)) {
      const std::vector<float>& importance = plan_.imatrix->importance.at(tensor.name);
      weighs_ |= std::ssize(importance) == wanted;
      if (std::ssize(importance) == wanted) return importance;
      // Old files have an entry for the embedding that is not by column.
      if (tensor.name != "token_embd.weight") {
        return Invalid(recipe_.imatrix, " has ", importance.size(), " values for it, not ", wanted,
                       "; is that of another model?");
      }
    }
    if (SpansVocabulary(tensor)) return std::span<const float>();
    if (recipe_.mix.name == "Q2_K_S" && type.name == "Q2_K" && recipe_.method == Method()) {
      return Invalid("Q2_K_S is too coarse without its importance; give that with --imatrix");
    }
    unweighed_.push_back(tensor.name);
    return std::span<const float>();
  }

  // Each expert has its own importance.
  absl::Status AddJobs(size_t index) {
    const GgufTensor& tensor = plan_.from[index];
    const GgufType& type = plan_.to[index].type;
    QUANTD_ASSIGN_OR_RETURN(const std::span<const float> importance, ImportanceOf(tensor, type));
    GgufTensor matrix{tensor.name, tensor.type, {tensor.shape.end() - 2, tensor.shape.end()}};
    const int64_t cols = Cols(matrix.shape);
    const TensorInfo info{tensor.type.floats().value_or(DType::kF32), matrix.shape};
    QuantizeOp op{{SchemeOf(type.quantized.value_or(GgmlType::kQ8_0)), info}, recipe_.method};
    std::visit(
        [&](auto& method) {
          if constexpr (requires { method.importance; }) {
            if (!importance.empty()) method.importance = TensorInfo{DType::kF32, {cols}};
          }
        },
        op.method);
    for (int64_t i = 0; i * matrix.size() < tensor.size(); ++i) {
      matrix.bytes = tensor.bytes.subspan(i * matrix.size(), matrix.size());
      plan_.jobs.push_back(
          {tensor.name, tensor.name, info, false, ValuesOf(server_, matrix, info.dtype), op,
           GgufTensor{"", type, matrix.shape}.size(),
           importance.empty() ? ByteView() : AsBytes(importance.subspan(i * cols, cols))});
      plan_.tensor_of.push_back(index);
    }
    return absl::OkStatus();
  }

  absl::Status Conclude() {
    for (const Patterns* strict : {&include_, &rules_}) {
      if (const auto complaints = strict->Complaints(path_); !complaints.empty())
        return Invalid(complaints[0]);
    }
    if (!changes_) return Invalid("no tensor of ", path_, " would change in ", recipe_.mix.name);
    if (plan_.imatrix != nullptr && !weighs_ && !unweighed_.empty()) {
      return Invalid(recipe_.imatrix,
                     " has the importance of no tensor that is to be quantized, such as '",
                     unweighed_[0], "'");
    }
    plan_.warnings = exclude_.Complaints(path_);
    const auto warn = [&](const std::vector<std::string>& names, const std::string& text) {
      if (!names.empty())
        plan_.warnings.push_back(
            absl::StrCat(names.size(), " tensors, such as '", names[0], "', ", text));
    };
    warn(unfitting_, "have rows that do not fill the blocks of their type, and take a larger one");
    if (plan_.imatrix != nullptr) warn(unweighed_, "have no importance in " + recipe_.imatrix);
    if (requantizes_) {
      plan_.warnings.emplace_back(
          "the input was quantized already. Its own error is not in these figures, and adds to "
          "them");
    }
    return absl::OkStatus();
  }

  const Server& server_;
  const std::string& path_;
  const GgufRecipe& recipe_;
  Mixer mixer_;
  GgufPlan plan_;
  Patterns include_{"--include"};
  Patterns exclude_{"--exclude"};
  Patterns rules_{"--rule"};
  std::vector<std::string> unfitting_;
  std::vector<std::string> unweighed_;
  // Whether any tensor does.
  bool changes_ = false;
  bool weighs_ = false;
  bool requantizes_ = false;
};

}  // namespace

GgufRule GgufRule::Parse(const std::string& text) {
  const size_t at = text.rfind('=');
  Require(at != std::string::npos, "expected REGEX=TYPE, not '", text, "'");
  return {text.substr(0, at), GgufType::Named(text.substr(at + 1))};
}

absl::StatusOr<GgufPlan> PlanGguf(const Server& server, const Gguf& model,
                                  const GgufRecipe& recipe) {
  const std::string& path = model.files[0].path;
  if (model.metadata.Integer("imatrix.chunk_count"))
    return Invalid(path, " holds importance, not a model; give it with --imatrix");
  if (!model.metadata.Text("general.architecture"))
    return Invalid(path, " has no general.architecture, so it is no model");
  return GgufPlanner(server, model, recipe).Run();
}

Value ValuesOf(const Server& server, const GgufTensor& tensor, DType dtype) {
  const std::optional<GgmlType> type = tensor.type.quantized;
  if (!type) return {{tensor.type.name, tensor.shape, tensor.bytes}};
  const DequantizeOp op{{SchemeOf(*type), {dtype, tensor.shape}}};
  return Streamed(op.info.tensor,
                  [&server, op, bytes = tensor.bytes](const Calls& calls, Sink& sink) {
                    MemorySource source({{"codes", bytes}});
                    absl::Status status =
                        server.client.Run(op, source, sink, calls(Bytes(op.info.tensor))).status();
                    Forget(bytes);
                    return status;
                  });
}

}  // namespace quantd::convert
