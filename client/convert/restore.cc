#include "client/convert/restore.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <set>

#include "client/convert/regroup.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// `view` for values of another type. Parts that have the values' type are widened to f32, into
// `room`, and the values are then f32 too.
absl::StatusOr<QuantizedView> Retyped(const QuantizedView& view, DType dtype,
                                      std::vector<std::vector<float>>* room) {
  QuantizedView retyped = view;
  retyped.info.tensor.dtype = dtype;
  QUANTD_ASSIGN_OR_RETURN(const Signature before, Describe(DequantizeOp{view.info}));
  QUANTD_ASSIGN_OR_RETURN(const Signature after, Describe(DequantizeOp{retyped.info}));
  for (size_t i = 0; i < before.inputs.size(); ++i) {
    const Part& part = before.inputs[i];
    if (part.tensor == after.inputs[i].tensor) continue;
    retyped.info.tensor.dtype = DType::kF32;
    if (room != nullptr)
      retyped.parts[part.name] =
          AsBytes(room->emplace_back(FloatsOf({part.tensor, view.parts.at(part.name)})));
  }
  return retyped;
}

absl::StatusOr<Value> Dequantized(const Server& server, const Model& model,
                                  const StoredQuantized& stored, DType dtype,
                                  const std::shared_ptr<RestoredLayer>& layer) {
  QUANTD_ASSIGN_OR_RETURN(const QuantizedView retyped, Retyped(stored.view, dtype, nullptr));
  const auto stream = [&server, &stored, dtype, layer](const Calls& calls,
                                                       Sink& sink) -> absl::Status {
    const absl::Time start = absl::Now();
    std::vector<std::vector<float>> room;
    QUANTD_ASSIGN_OR_RETURN(const QuantizedView view, Retyped(stored.view, dtype, &room));
    MemorySource source(view.parts);
    QUANTD_RETURN_IF_ERROR(
        server.client.Run(DequantizeOp{view.info}, source, sink, calls(Bytes(layer->tensor)))
            .status());
    layer->time = absl::Now() - start;
    return absl::OkStatus();
  };
  Value value = Streamed(retyped.info.tensor, stream);
  std::ranges::copy_if(stored.keys, std::back_inserter(value.sources),
                       [&](const std::string& key) { return model.shard_of.contains(key); });
  value.shard = model.shard_of.at(value.sources.at(0));
  return value;
}

// Whether the config may turn on a bias that the model type does not usually have.
bool AsksForBiases(const Json& config) {
  for (auto setting = config.begin(); setting != config.end(); ++setting) {
    if (setting->is_object() ? AsksForBiases(*setting)
                             : *setting == true && absl::StrContains(setting.key(), "bias"))
      return true;
  }
  return false;
}

void EraseSections(OrderedJson& config) {
  for (const char* key : kSectionKeys) config.erase(key);
  for (auto tower = config.begin(); tower != config.end(); ++tower) {
    if (tower->is_object() && absl::EndsWith(tower.key(), "_config")) EraseSections(*tower);
  }
}

// Decides what becomes of a directory's tensors that are not quantized.
class Leftovers {
 public:
  Leftovers(const Model& model, const ModelConfig& config, const QuantizedTensors& quantized,
            PlainModel& plain)
      : model_(model),
        architecture_(config.architecture),
        quantized_(quantized),
        plain_(plain),
        asks_for_biases_(AsksForBiases(ParseJson(config.text))) {}

  // Whether it goes into the plain model. A scale of weights that is left over means a format that
  // was not recognized.
  absl::StatusOr<bool> Keeps(const std::string& key, const Value& value) {
    const std::string leaf = key.substr(key.rfind('.') + 1);
    const std::string weight = key.substr(0, key.size() - leaf.size()) + "weight";
    const auto is = [&](std::initializer_list<const char*> leaves) {
      return std::ranges::count(leaves, leaf) > 0;
    };
    const auto drop = [&](const char* why) {
      plain_.dropped.push_back({key, why});
      return false;
    };
    if (is({"input_scale", "input_scale_ub", "input_global_scale", "input_zero_point",
            "output_scale", "q_scale", "k_scale", "v_scale"})) {
      return drop("a scale of activations");
    }
    if (leaf == "scales" && FoldScales(key, value))
      return drop("AWQ's scales of an activation, now part of the next layer");
    const auto owner = quantized_.find(weight);
    const bool foreign =
        is({"weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv",
            "weight_packed", "qweight", "scales", "SCB", "absmax"}) ||
        absl::EndsWith(leaf, "_proj_scale_inv") || absl::EndsWith(leaf, "_proj_scale") ||
        absl::EndsWith(leaf, "_proj_blocks");
    if (foreign || (owner != quantized_.end() && leaf != "bias")) {
      return Invalid("'", key, "' belongs to a format that quantd cannot read");
    }
    if (owner != quantized_.end() && IsSpareBias(value, weight, owner->second->view.info)) {
      return drop("zeros, for a layer that has no bias");
    }
    return true;
  }

 private:
  // AutoGPTQ gives every layer a bias.
  bool IsSpareBias(const Value& bias, const std::string& weight, const QuantizedInfo& info) const {
    const Layer layer = architecture_.LayerOf(weight, info.tensor.shape);
    return IsAnyOf<Gptq, Gptq8>(info.scheme) && layer.known && !layer.has_bias &&
           !asks_for_biases_ &&
           std::ranges::count(bias.tensor.bytes, 0) == std::ssize(bias.tensor.bytes);
  }

  // AWQ divides an activation function's output by these. The layer that follows it can do that.
  bool FoldScales(const std::string& key, const Value& scales) {
    const absl::StatusOr<TensorView> view = model_.file.View(key);
    if (!view.ok() || !IsFloat(view->info.dtype) || view->info.shape.size() != 1) return false;
    const std::string activation(absl::StripSuffix(key, ".scales"));
    const std::string parent = activation.substr(0, activation.rfind('.') + 1);
    std::vector<std::string> takers;
    for (auto layer = quantized_.lower_bound(parent);
         layer != quantized_.end() && absl::StartsWith(layer->first, parent); ++layer) {
      const QuantizedInfo& info = layer->second->view.info;
      if (IsAnyOf<Awq>(info.scheme) && Cols(info.tensor.shape) == scales.tensor.shape[0])
        takers.push_back(layer->first);
    }
    if (takers.size() != 1 || architecture_.UsesConv1d()) return false;
    Value& next = plain_.values.at(takers[0]);
    next = DividedByColumn(next, FloatsOf(*view));
    next.sources.push_back(key);
    return true;
  }

  const Model& model_;
  const Architecture& architecture_;
  const QuantizedTensors& quantized_;
  PlainModel& plain_;
  bool asks_for_biases_;
};

absl::Status FinishModel(const Model& model, const ModelConfig& config,
                         const QuantizedTensors& tensors, const Values& rest, PlainModel& plain) {
  const Convention& convention =
      tensors.empty() ? OwnConvention() : ConventionFor(tensors.rbegin()->second->view.info.scheme);
  Leftovers leftovers(model, config, tensors, plain);
  for (const auto& [key, value] : rest) {
    QUANTD_ASSIGN_OR_RETURN(const bool keeps, leftovers.Keeps(key, value));
    const std::string name = convention.PlainName(config.architecture, key);
    if (keeps && !plain.values.emplace(name, value).second)
      return Invalid("the output would have two tensors named '", name, "'");
  }
  QUANTD_RETURN_IF_ERROR(Regroup(config.architecture, convention.Regroupings(config.architecture),
                                 Toward::kPlain, plain.values));
  for (auto& value : plain.values) value.second.origins.clear();
  // What quantctl has written has the plain model's names.
  const char* doubt = convention.DoubtOfPlain(config.architecture);
  if (doubt != nullptr && ReadRecord(model.file).value_or(Record()).empty())
    plain.warnings.emplace_back(doubt);
  OrderedJson object = ParseConfig(config.text);
  EraseSections(object);
  plain.config = ConfigText(object);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PlainModel> Restore(const Server& server, const Model& model,
                                   const QuantizedTensors& tensors, std::optional<DType> dtype) {
  QUANTD_RETURN_IF_ERROR(CheckSettings(model.file));
  PlainModel plain;
  Values rest = model.Tensors();
  for (const auto& [name, stored] : tensors) {
    QUANTD_RETURN_IF_ERROR(stored.status());
    const QuantizedInfo& info = stored->view.info;
    const auto layer = plain.layers.emplace_back(std::make_shared<RestoredLayer>(
        RestoredLayer{name, info.tensor, Name(info.scheme), 0, stored->caveat}));
    for (const auto& part : stored->view.parts) layer->quantized_bytes += std::ssize(part.second);
    bool transpose = false;
    if (model.config) {
      const Architecture& architecture = model.config->architecture;
      const Convention& convention = ConventionFor(info.scheme);
      layer->name = convention.PlainName(architecture, name);
      transpose = IsFloat(info.tensor.dtype) && convention.TransposesConv1d() &&
                  architecture.LayerOf(layer->name, info.tensor.shape).role == TensorRole::kConv1d;
      if (!stored->typed) layer->tensor.dtype = model.config->dtype.value_or(info.tensor.dtype);
    }
    layer->tensor.dtype = dtype.value_or(layer->tensor.dtype);
    transpose |= stored->transposed;
    layer->transposed = transpose;
    if (transpose) std::swap(layer->tensor.shape.back(), layer->tensor.shape.end()[-2]);
    const absl::StatusOr<Value> value =
        Dequantized(server, model, *stored, layer->tensor.dtype, layer);
    QUANTD_RETURN_IF_ERROR(Annotate(value.status(), name));
    plain.values[layer->name] = Rearranged(*value, transpose, layer->tensor.dtype);
    for (const std::string& key : stored->keys) rest.erase(key);
  }
  if (model.config) {
    QUANTD_RETURN_IF_ERROR(FinishModel(model, *model.config, tensors, rest, plain));
    return plain;
  }
  plain.values.merge(rest);
  if (!rest.empty())
    return Invalid("the output would have two tensors named '", rest.begin()->first, "'");
  return plain;
}

absl::StatusOr<PlainModel> ValuesToQuantize(const Server& server, const Model& model,
                                            QuantizedTensors& tensors) {
  QUANTD_ASSIGN_OR_RETURN(tensors, FindQuantized(model.file, {}));
  if (!model.config) return PlainModel{model.Tensors()};
  if (tensors.empty() && SectionOf(ParseJson(model.config->text)).is_null()) {
    QUANTD_RETURN_IF_ERROR(CheckSettings(model.file));
    return PlainModel{.values = model.Tensors(), .config = model.config->text};
  }
  QUANTD_ASSIGN_OR_RETURN(PlainModel plain, Restore(server, model, tensors, std::nullopt));
  if (!tensors.empty())
    plain.warnings.emplace_back(
        "the input was quantized already. Its own error is not in these figures, and adds to them");
  return plain;
}

}  // namespace quantd::convert
