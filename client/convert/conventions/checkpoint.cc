#include "client/convert/conventions/checkpoint.h"

#include <array>

#include "common/status.h"

namespace quantd::convert {
namespace {

// The first that defines a scheme, or that marks a key, has it.
auto Conventions() {
  return std::array{&BitsandbytesConvention(), &CompressedTensorsConvention(),
                    &GptqConvention(),         &AwqConvention(),
                    &MlxConvention(),          &GptOssConvention(),
                    &OwnConvention()};
}

// Other libraries keep codes as other types, and bitsandbytes' Triton backend pads its arrays.
absl::StatusOr<ByteView> ReadPart(const SafetensorsFile& file, const std::string& key,
                                  const Part& part, bool may_be_padded) {
  QUANTD_ASSIGN_OR_RETURN(const TensorView stored, file.View(key));
  const auto size = static_cast<int64_t>(stored.data.size());
  if ((stored.info.dtype == part.tensor.dtype || (part.name == "codes" && may_be_padded)) &&
      (size == part.bytes() || (may_be_padded && size > part.bytes()))) {
    return stored.data.first(part.bytes());
  }
  const auto text = [](const TensorInfo& info) {
    return absl::StrCat(std::string(Name(info.dtype)), " ", ToString(info.shape));
  };
  return Invalid("'", key, "' is ", text(stored.info), ", but should be ", text(part.tensor));
}

absl::StatusOr<StoredQuantized> Load(const SafetensorsFile& file, const std::string& name,
                                     Recognized found) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(DequantizeOp{found.info}));
  Keys keys = KeysFor(name, found.info);
  for (const auto& [part, key] : found.renamed) keys.parts[part] = key;

  const auto loose = std::make_shared<LooseParts>(std::move(found.made));
  StoredQuantized stored{{found.info, {}}, found.unused,    found.caveat, loose,
                         found.typed,      found.transposed};
  for (const Part& part : signature.inputs) {
    if (loose->contains(part.name)) {
      stored.view.parts[part.name] = loose->at(part.name);
    } else if (keys.parts.contains(part.name)) {
      QUANTD_ASSIGN_OR_RETURN(stored.view.parts[part.name],
                              ReadPart(file, keys.parts[part.name], part, !keys.state.empty()));
    } else {
      QUANTD_ASSIGN_OR_RETURN(const TensorView state, file.View(keys.state));
      loose->merge(ConventionFor(found.info.scheme).ReadState(state.data));
      stored.view.parts[part.name] = loose->at(part.name);
    }
  }
  for (const auto& [part, key] : keys.parts) {
    stored.keys.push_back(key);
    const StoredTensor* tensor = file.Find(key);
    if (part == "outlier_cols" && tensor != nullptr && !tensor->bytes.empty()) {
      stored.caveat = absl::StrCat(tensor->bytes.size() / 8, " outlier columns are zero");
    }
  }
  for (const auto& constant : keys.constants) stored.keys.push_back(constant.first);
  if (!keys.state.empty()) stored.keys.push_back(keys.state);
  return stored;
}

}  // namespace

const Convention& ConventionFor(const Scheme& scheme) {
  const auto all = Conventions();
  return **std::ranges::find_if(all, [&](const Convention* one) { return one->Defines(scheme); });
}

Keys KeysFor(const std::string& name, const QuantizedInfo& info) {
  Keys keys;
  for (const Part& part : format::Describe(info).parts) {
    keys.parts[part.name] = part.name == "codes" ? name : name + "." + part.name;
  }
  ConventionFor(info.scheme).Rename(name, info, keys);
  return keys;
}

absl::Status CheckSettings(const SafetensorsFile& file) {
  // A single file with a record needs no config, and may lie beside any.
  if (file.mapping != nullptr && !ReadRecord(file).value_or(Record()).empty())
    return absl::OkStatus();
  try {
    const Json section = SettingsBeside(file.path);
    const auto understands = [&](const Convention* one) { return one->Understands(section); };
    if (section.empty() || std::ranges::any_of(Conventions(), understands)) return absl::OkStatus();
    const Json& method = Member(section, "quant_method");
    return Invalid("the config's quant_method is ", method.dump().substr(0, 80),
                   ", which quantd cannot read");
  } catch (const std::exception& error) {
    return Invalid(error.what());
  }
}

absl::StatusOr<QuantizedTensors> FindQuantized(const SafetensorsFile& file,
                                               const ReadHints& hints) {
  QUANTD_ASSIGN_OR_RETURN(const Record record, ReadRecord(file));
  QuantizedTensors tensors;
  const auto add = [&](const std::string& name, const auto& recognize) {
    auto& tensor = tensors[name];
    try {
      tensor = Load(file, name, recognize());
    } catch (const std::exception& error) {
      tensor = Invalid(error.what());
    }
    if (!tensor.ok()) tensor = Annotate(tensor.status(), name);
  };
  for (const auto& entry : record) add(entry.first, [&] { return Recognized{entry.second}; });
  const Inspector inspector(file, hints.scheme);
  for (const auto& tensor : file.tensors) {
    for (const Convention* convention : Conventions()) {
      const std::optional<std::string> name = convention->Marks(inspector, tensor.first);
      if (!name) continue;
      if (!tensors.contains(*name))
        add(*name, [&] { return convention->Read(inspector, *name, tensor.first); });
      break;
    }
  }
  return tensors;
}

}  // namespace quantd::convert
