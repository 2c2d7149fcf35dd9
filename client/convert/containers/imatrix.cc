#include "client/convert/containers/imatrix.h"

#include <absl/strings/strip.h>

#include "client/convert/containers/byte_reader.h"
#include "client/convert/containers/gguf.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

std::vector<float> ReadFloats(ByteView bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, AsMutableBytes(values).begin());
  return values;
}

Imatrix ParseGgufForm(ByteView content) {
  const Gguf file = Gguf::Parse(content);
  Require(file.metadata.Integer("imatrix.chunk_count").has_value(),
          "it is a GGUF file, but not one from llama-imatrix");
  Imatrix imatrix{{},
                  file.metadata.Text("imatrix.datasets").value_or(""),
                  file.metadata.Integer("imatrix.chunk_count").value_or(0)};
  std::map<std::string, const GgufTensor*> tensors;
  for (const GgufTensor& tensor : file.tensors) {
    Require(tensor.type.name == "F32", Quoted(tensor.name), " is ", tensor.type.name, ", not F32");
    tensors[tensor.name] = &tensor;
  }
  for (const auto& [key, tensor] : tensors) {
    const std::string name(absl::StripSuffix(key, ".in_sum2"));
    if (name == key) continue;
    Require(tensors.contains(name + ".counts"), Quoted(name), " has sums but no counts");
    const std::vector<float> counts = ReadFloats(tensors.at(name + ".counts")->bytes);
    std::vector<float>& sums = imatrix.importance[name] = ReadFloats(tensor->bytes);
    Require(std::ssize(counts) == Rows(tensor->shape), Quoted(name), " has ", counts.size(),
            " counts for sums of shape ", ToString(tensor->shape));
    for (size_t i = 0; i < sums.size(); ++i) {
      // No token has reached this expert.
      const float count = counts[i / Cols(tensor->shape)];
      sums[i] = count > 0 ? sums[i] / count : 1;
    }
  }
  return imatrix;
}

Imatrix ParseOlderForm(ByteView content) {
  ByteReader reader(content);
  Imatrix imatrix;
  const uint32_t count = content.size() < 4 ? 0 : reader.Read<uint32_t>();
  Require(count > 0 && count <= 1 << 20, "not a file from llama-imatrix: ", Impostor(content));
  for (uint32_t i = 0; i < count; ++i) {
    const std::string name(reader.ReadText<uint32_t>());
    const auto calls = static_cast<float>(std::max(reader.Read<int32_t>(), 1));
    std::vector<float>& sums = imatrix.importance[name] =
        ReadFloats(reader.Take(reader.Read<uint32_t>(), sizeof(float)));
    for (float& sum : sums) sum /= calls;
  }
  if (reader.left() > 0) imatrix.chunks = reader.Read<uint32_t>();
  if (reader.left() > 0) imatrix.dataset = reader.ReadText<uint32_t>();
  return imatrix;
}

}  // namespace

Imatrix Imatrix::Parse(ByteView content) {
  const bool gguf = std::ranges::equal(content.subspan(0, 4), std::string_view("GGUF"));
  Imatrix imatrix = gguf ? ParseGgufForm(content) : ParseOlderForm(content);
  for (const auto& [name, values] : imatrix.importance) {
    const auto bad =
        std::ranges::find_if(values, [](float x) { return !format::IsFinite(x) || x < 0; });
    if (bad != values.end())
      Reject("the importance of ", Quoted(name), " is ", *bad, " in column ", bad - values.begin());
  }
  return imatrix;
}

absl::StatusOr<Imatrix> Imatrix::Open(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(const MappedFile file,
                          MappedFile::Open(path, "a file from llama-imatrix"));
  absl::StatusOr<Imatrix> imatrix = Checked([&] { return Parse(file.content()); });
  QUANTD_RETURN_IF_ERROR(Annotate(imatrix.status(), path));
  return imatrix;
}

}  // namespace quantd::convert
