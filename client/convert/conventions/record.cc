#include "client/convert/conventions/record.h"

#include "client/convert/containers/json.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

using nlohmann::json;

constexpr const char* kRecordKey = "quantd";
constexpr int kRecordVersion = 1;

Record ParseRecord(const std::string& text) {
  const json parsed = ParseJson(text);
  Require(parsed.at("version") == kRecordVersion, "it has version ", parsed.at("version").dump(),
          ", which needs a later quantctl");
  Record record;
  const json& tensors = parsed.at("tensors");
  for (auto entry = tensors.begin(); entry != tensors.end(); ++entry) {
    const QuantizedInfo info{
        format::ParseSpec(entry->at("scheme").get<std::string>()),
        {DTypeNamed(entry->at("dtype").get<std::string>()), entry->at("shape").get<Shape>()}};
    format::Describe(info);
    record.emplace(entry.key(), info);
  }
  return record;
}

}  // namespace

absl::StatusOr<Record> ReadRecord(const SafetensorsFile& file) {
  const auto text = file.metadata.find(kRecordKey);
  try {
    return text == file.metadata.end() ? Record() : ParseRecord(text->second);
  } catch (const std::exception& error) {
    return Invalid(file.path, ": cannot read the metadata entry 'quantd': ", error.what());
  }
}

Metadata WithRecord(Metadata metadata, const Record& record) {
  json tensors;
  for (const auto& [name, info] : record) {
    tensors[name] = {{"scheme", ToString(info.scheme)},
                     {"dtype", Name(info.tensor.dtype)},
                     {"shape", info.tensor.shape}};
  }
  metadata.erase(kRecordKey);
  if (!record.empty()) {
    metadata[kRecordKey] = json{{"version", kRecordVersion}, {"tensors", tensors}}.dump();
  }
  return metadata;
}

}  // namespace quantd::convert
