// Any bytes are a GGUF file, or importance, or a FormatError. What is found lies within them.
#include "client/convert/containers/gguf.h"

#include "client/convert/containers/imatrix.h"
#include "tests/fuzz/expect.h"

namespace quantd::fuzz {
namespace {

void ReadModel(ByteView content) {
  const convert::Gguf file = convert::Gguf::Parse(content);
  for (const convert::GgufTensor& tensor : file.tensors) {
    Expect(std::ssize(tensor.bytes) == tensor.size(), "a tensor has its bytes");
    Expect(tensor.bytes.empty() ||
               (tensor.bytes.begin() >= content.begin() && tensor.bytes.end() <= content.end()),
           "a tensor is inside");
  }
  for (const auto& entry : file.metadata.entries()) {
    Expect(!file.metadata.Integer(entry.key) || !file.metadata.Text(entry.key),
           "a value has one kind");
  }
}

void ReadImportance(ByteView content) {
  for (const auto& entry : convert::Imatrix::Parse(content).importance) {
    Expect(std::ranges::all_of(entry.second, [](float x) { return x >= 0; }),
           "no importance is negative");
  }
}

}  // namespace
}  // namespace quantd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto read : {quantd::fuzz::ReadModel, quantd::fuzz::ReadImportance}) {
    try {
      read({data, size});
    } catch (const quantd::FormatError&) {
      continue;
    }
  }
  return 0;
}
