#include "client/convert/calibration.h"

#include <absl/strings/match.h>
#include <openssl/sha.h>

#include "common/files.h"
#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// A tensor of stacked experts has one matrix for each.
struct Matrices {
  Matrices(const QuantizedInfo& whole, ByteView values) : info(whole) {
    Shape& shape = info.tensor.shape;
    if (shape.size() < 2 || values.empty()) return;
    shape.erase(shape.begin(), shape.end() - 2);
    const auto bytes = static_cast<size_t>(Bytes(info.tensor));
    for (size_t at = 0; at < values.size(); at += bytes) {
      std::string digest(SHA256_DIGEST_LENGTH, '\0');
      SHA256(&values[at], bytes, AsMutableBytes(digest).data());
      digests.push_back(absl::BytesToHexString(digest));
    }
  }

  std::string KeyOf(const std::string& digest) const {
    return absl::StrCat(digest, " ", ToString(info.tensor.shape), " ", ToString(info.scheme));
  }

  QuantizedInfo info;
  std::vector<std::string> digests;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Calibration>> Calibration::Open(const std::string& folder) {
  if (folder.empty()) return nullptr;
  Calibration calibration;
  calibration.folder_ = folder;
  QUANTD_ASSIGN_OR_RETURN(calibration.recipe_, ReadText(std::filesystem::path(folder) / "recipe"));
  QUANTD_ASSIGN_OR_RETURN(const std::set<std::string> names, ListDirectory(folder));
  for (const std::string& name : names) {
    if (!absl::EndsWith(name, ".safetensors")) continue;
    QUANTD_ASSIGN_OR_RETURN(SafetensorsFile file,
                            SafetensorsFile::Open(std::filesystem::path(folder) / name));
    calibration.parts_.merge(file.tensors);
    calibration.files_.push_back(std::move(file));
  }
  return std::make_unique<Calibration>(std::move(calibration));
}

absl::Status Calibration::WritePlan(const Server& server, std::filesystem::perms source,
                                    const std::vector<Job>& jobs, bool finished,
                                    int at_once) const {
  std::vector<Json> tensors(jobs.size());
  const auto describe = [&](size_t i) -> absl::Status {
    const Job& job = jobs[i];
    QUANTD_ASSIGN_OR_RETURN(const Loaded values,
                            job.values.Load([&](int64_t /*bytes*/) { return server.Call(); }));
    const Matrices matrices(job.op.info, values.bytes);
    tensors[i] = {{"name", job.key},
                  {"scheme", ToString(matrices.info.scheme)},
                  {"dtype", TorchName(matrices.info.tensor.dtype)},
                  {"shape", matrices.info.tensor.shape},
                  {"matrices", Json::array()}};
    for (const std::string& digest : matrices.digests)
      tensors[i]["matrices"].push_back({{"sha256", digest}, {"key", matrices.KeyOf(digest)}});
    Forget(job.values.tensor.bytes);
    return absl::OkStatus();
  };
  QUANTD_RETURN_IF_ERROR(InParallel(jobs.size(), at_once, describe));
  const std::string text = Json{{"finished", finished}, {"tensors", tensors}}.dump();
  QUANTD_ASSIGN_OR_RETURN(const auto file,
                          AtomicFile::Create(std::filesystem::path(folder_) / "plan.json", source));
  QUANTD_RETURN_IF_ERROR(file->Write(0, AsBytes(text)));
  return file->Commit();
}

absl::StatusOr<std::optional<int64_t>> Calibration::CopyParts(const QuantizedInfo& info,
                                                              ByteView values, Sink& sink) const {
  const Matrices matrices(info, values);
  const auto lacks = [&](const std::string& digest) {
    return !parts_.contains(matrices.KeyOf(digest) + "/codes");
  };
  if (matrices.digests.empty() || std::ranges::any_of(matrices.digests, lacks)) return std::nullopt;
  QUANTD_ASSIGN_OR_RETURN(const Signature whole, Describe(QuantizeOp{info}));
  QUANTD_ASSIGN_OR_RETURN(const Signature each, Describe(QuantizeOp{matrices.info}));
  int64_t total = 0;
  for (size_t i = 0; i < whole.outputs.size(); ++i) {
    const Part& part = whole.outputs[i];
    const int64_t bytes = each.outputs[i].bytes();
    int64_t offset = 0;
    for (const std::string& digest : matrices.digests) {
      const auto found = parts_.find(absl::StrCat(matrices.KeyOf(digest), "/", part.name));
      if (found == parts_.end() || found->second.info() != each.outputs[i].tensor ||
          bytes * std::ssize(matrices.digests) != part.bytes()) {
        return Invalid("'", folder_, "' lacks its part '", part.name,
                       "', or has it in another form");
      }
      QUANTD_RETURN_IF_ERROR(sink.Write(part, offset, found->second.bytes));
      Forget(found->second.bytes);
      offset += bytes;
    }
    total += offset;
  }
  return total;
}

}  // namespace quantd::convert
