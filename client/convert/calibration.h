// What the converter and `python -m quantd calibrate` pass to each other, in a folder:
//
//   recipe           text that tells one calibration from another
//   plan.json        the matrices that the converter will quantize, each with a key
//   *.safetensors    their parts, each named KEY/PART
//
// A key has the SHA-256 of the matrix's values. So parts are only ever stored for the values that
// they were made from, however a loader names, joins or transposes its weights.
#pragma once

#include "client/convert/selection.h"

namespace quantd::convert {

class Calibration {
 public:
  // Null if `folder` is empty.
  static absl::StatusOr<std::unique_ptr<Calibration>> Open(const std::string& folder);

  const std::string& recipe() const { return recipe_; }

  // `jobs` are read `at_once` at a time. `finished` is whether the output is complete already.
  // See AtomicFile for `source`.
  absl::Status WritePlan(const Server& server, std::filesystem::perms source,
                         const std::vector<Job>& jobs, bool finished, int at_once) const;

  // Gives the sink a tensor's parts, and returns their bytes; or nothing, if they are not here.
  absl::StatusOr<std::optional<int64_t>> CopyParts(const QuantizedInfo& info, ByteView values,
                                                   Sink& sink) const;

 private:
  std::string folder_;
  std::string recipe_;
  std::vector<SafetensorsFile> files_;
  std::map<std::string, StoredTensor> parts_;
};

}  // namespace quantd::convert
