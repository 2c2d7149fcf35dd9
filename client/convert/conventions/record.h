// quantd's record, in a file's metadata, of what the keys alone cannot tell.
#pragma once

#include "client/convert/containers/safetensors.h"

namespace quantd::convert {

// Each quantized tensor's description, by its original name.
using Record = std::map<std::string, QuantizedInfo>;

absl::StatusOr<Record> ReadRecord(const SafetensorsFile& file);
// `metadata` with this record in the place of any other.
Metadata WithRecord(Metadata metadata, const Record& record);

}  // namespace quantd::convert
