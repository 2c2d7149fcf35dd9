// Any file opens or is refused, and all that is found in it lies within it.
#include <sys/mman.h>
#include <unistd.h>

#include "client/convert/conventions/checkpoint.h"
#include "common/local_socket.h"
#include "tests/fuzz/expect.h"

// The input is the header alone, since mutation would rarely keep a length right. A first byte of 0
// makes it the whole file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace quantd;
  std::string content(data, data + size);
  if (size > 0 && data[0] != 0) {
    const uint64_t length = size;
    content.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    content.resize(content.size() + 4096, '\1');
  } else if (size > 0) {
    content.erase(0, 1);
  }
  const Descriptor memory(memfd_create("fuzz", 0));
  fuzz::Expect(write(memory.get(), content.data(), content.size()) == std::ssize(content),
               "it is written");
  const auto file = convert::SafetensorsFile::Open("/proc/self/fd/" + std::to_string(memory.get()));
  if (!file.ok()) return 0;

  const auto* begin = static_cast<const uint8_t*>(file->mapping.get());
  const auto inside = [&](ByteView bytes) {
    return bytes.empty() || (bytes.begin() >= begin && bytes.end() <= begin + content.size());
  };
  for (const auto& tensor : file->tensors)
    fuzz::Expect(inside(tensor.second.bytes), "a tensor is inside");
  for (const auto& [name, stored] :
       convert::FindQuantized(*file, {}).value_or(convert::QuantizedTensors())) {
    if (!stored.ok()) continue;
    for (const auto& [part, bytes] : stored->view.parts) {
      fuzz::Expect(part == "offset" || inside(bytes), "a part is inside");
    }
  }
  return 0;
}
