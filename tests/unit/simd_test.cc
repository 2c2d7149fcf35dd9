// Each instruction set that this CPU has gives the same results.
#include <absl/cleanup/cleanup.h>
#include <hwy/targets.h>

#include "kernels/cpu/kernels.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

TEST(Simd, EveryTargetGivesTheSameBytes) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  const int64_t supported = hwy::SupportedTargets();
  Random random(7);
  for (const std::string& spec : FloatSpecs()) {
    for (const DType dtype : kFloatTypes) {
      hwy::SetSupportedTargetsForTest(0);
      // Small enough for subnormal halves.
      const Tensor tensor = Gaussian(dtype, {37, 384}, random, 1e-4F);
      const Tensor x = Gaussian(dtype, {dtype == DType::kF32 ? 5 : 2, 384}, random, 100);
      const QuantizedTensor quantized = Must(Reference().Quantize(tensor, Spec(spec)));
      const Tensor values = Must(Reference().Dequantize(quantized));
      // Highway takes the lowest bit, so each round drops the best target that is left.
      for (int64_t targets = supported; targets != 0; targets &= targets - 1) {
        hwy::SetSupportedTargetsForTest(targets);
        SCOPED_TRACE(spec + " " + std::string(Name(dtype)) + " on " + cpu::SimdName());
        EXPECT_TRUE(SameParts(Must(Reference().Quantize(tensor, Spec(spec))), quantized));
        EXPECT_TRUE(SameBytes(Must(Reference().Dequantize(quantized)).data, values.data));
        if (spec.starts_with("int8")) continue;
        EXPECT_TRUE(IsProduct(Must(Reference().Matmul(quantized, x)), x, values));
      }
    }
  }
}

}  // namespace
}  // namespace quantd::test
