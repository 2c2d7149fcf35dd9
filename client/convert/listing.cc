#include "client/convert/listing.h"

#include <absl/strings/escaping.h>

#include "client/convert/restore.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

std::string ListedName(const Model& model, const SafetensorsFile& shard) {
  return std::filesystem::path(shard.path).lexically_relative(model.path).string();
}

Json ListPart(const Model& model, const Part& part, ByteView bytes) {
  Json listed = {{"dtype", Name(part.tensor.dtype)}, {"shape", part.tensor.shape}};
  for (const SafetensorsFile& shard : model.shards) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(bytes.data()) -
                             reinterpret_cast<uintptr_t>(shard.content().data());
    if (offset >= shard.content().size()) continue;
    listed.update({{"file", ListedName(model, shard)}, {"offset", offset}});
    return listed;
  }
  listed["base64"] =
      absl::Base64Escape({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  return listed;
}

absl::StatusOr<Json> ListQuantized(const Model& model, const QuantizedView& view, bool transposed) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(DequantizeOp{view.info}));
  Json parts;
  for (const Part& part : signature.inputs)
    parts[part.name] = ListPart(model, part, view.parts.at(part.name));
  return Json{{"scheme", ToString(view.info.scheme)},
              {"dtype", Name(view.info.tensor.dtype)},
              {"shape", view.info.tensor.shape},
              {"transposed", transposed},
              {"parts", parts}};
}

}  // namespace

absl::StatusOr<Json> ListLayers(const Server& server, const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(path));
  if (!model.config) return Invalid(path, " is not a model's directory");
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors tensors, FindQuantized(model.file, {}));
  QUANTD_ASSIGN_OR_RETURN(const PlainModel plain, Restore(server, model, tensors, std::nullopt));
  if (tensors.empty()) return Invalid(path, " holds no quantized tensor that quantd can read");
  Json listed;
  auto layer = plain.layers.begin();
  for (const auto& [key, stored] : tensors) {
    const RestoredLayer& restored = **layer++;
    const auto value = plain.values.find(restored.name);
    const std::vector<std::string>& keys = stored->keys;
    const auto is_own = [&](const std::string& one) { return std::ranges::count(keys, one) > 0; };
    if (value == plain.values.end() || !std::ranges::all_of(value->second.sources, is_own))
      continue;
    QUANTD_ASSIGN_OR_RETURN(listed[restored.name],
                            ListQuantized(model, stored->view, restored.transposed));
  }
  for (const auto& [name, value] : plain.values) {
    if (listed.contains(name)) continue;
    if (value.make || value.stream || value.sources.size() != 1) {
      return Invalid("'", name, "' has to be computed from the tensors of ", path,
                     "; export the model again with quantctl quantize, in another scheme");
    }
    listed[name] = {{"file", ListedName(model, model.shards[value.shard])},
                    {"key", value.sources[0]}};
  }
  return Json{{"folder", model.path}, {"config", plain.config}, {"tensors", listed}};
}

}  // namespace quantd::convert
