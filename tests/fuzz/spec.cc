// Any text is a SPEC or a FormatError, and a SPEC survives being printed.
#include "kernels/format/storage.h"
#include "quantd/format/operation.h"
#include "tests/fuzz/expect.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace quantd;
  Scheme scheme;
  try {
    scheme = format::ParseSpec({reinterpret_cast<const char*>(data), size});
  } catch (const FormatError&) {
    return 0;
  }
  const std::string printed = ToString(scheme);
  fuzz::Expect(ToString(format::ParseSpec(printed)) == printed, "a printed SPEC reads the same");
  try {
    format::Describe(DequantizeOp{{scheme, {DType::kF16, {8, 256}}}});
  } catch (const FormatError&) {
    return 0;
  }
  format::Tables(scheme);
  return 0;
}
