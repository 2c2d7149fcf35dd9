// Parts in shared memory give what parts in chunks give.
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

constexpr uint8_t kUntouched = 0xa5;

class SharedTest : public Conformance {
 protected:
  // Runs an operation with its parts at odd places in one buffer, but for one part that stays out.
  std::map<std::string, std::vector<uint8_t>> Run(const TestServer& host,
                                                  const Operation& operation,
                                                  std::map<std::string, ByteView> inputs,
                                                  const std::string& outside = "") {
    const Client local = Must(Client::Create({host.unix_address()}));
    const SharedBuffer buffer = Must(local.AllocateShared(12 << 20));
    MutableByteView left = buffer.bytes();
    std::ranges::fill(left, kUntouched);
    std::vector<uint8_t> plain;
    std::vector<const uint8_t*> gaps;
    const auto place = [&](const Part& part) {
      if (part.name == outside) return AsMutableBytes(plain = std::vector<uint8_t>(part.bytes()));
      gaps.push_back(left.data());
      const MutableByteView room = left.subspan(1, part.bytes());
      left.remove_prefix(1 + room.size());
      return room;
    };
    const Signature signature = Must(Describe(operation));
    std::map<std::string, MutableByteView> outputs;
    for (const Part& part : signature.inputs) {
      const MutableByteView room = place(part);
      std::ranges::copy(std::exchange(inputs.at(part.name), room), room.begin());
    }
    for (const Part& part : signature.outputs) outputs[part.name] = place(part);
    gaps.push_back(left.data());

    MemorySource source(inputs);
    MemorySink sink(outputs);
    std::map<std::string, std::vector<uint8_t>> result;
    for (const auto& [name, bytes] : Must(local.Run(operation, source, sink)).part_bytes) {
      result[name].assign(outputs.at(name).begin(), outputs.at(name).begin() + bytes);
    }
    for (const uint8_t* gap : gaps) EXPECT_EQ(*gap, kUntouched);
    return result;
  }
};
QUANTD_ON_BACKENDS(SharedTest, "cpu", "cuda");

TEST_P(SharedTest, EveryFormatGivesTheSameBytes) {
  const Tensor values = Gaussian(DType::kF16, {300, 1024}, random_);
  for (const std::string& spec : FloatSpecs()) {
    SCOPED_TRACE(spec);
    const QuantizedTensor expected = Must(Reference().Quantize(values, Spec(spec)));
    const Tensor restored = Must(Reference().Dequantize(expected));
    const QuantizedView view = expected;
    for (const char* outside : {"", "values", "codes"}) {
      EXPECT_TRUE(SameParts(QuantizedTensor{view.info, Run(small_server(), QuantizeOp{view.info},
                                                           {{"values", values.data}}, outside)},
                            expected));
      EXPECT_TRUE(
          SameBytes(Run(small_server(), DequantizeOp{view.info}, view.parts, outside).at("values"),
                    restored.data));
    }
  }
}

TEST_P(SharedTest, MatmulsGiveTheSameBytes) {
  const Tensor x = Gaussian(DType::kF16, {5, 256}, random_);
  const QuantizedTensor weights =
      RandomQuantized({Spec("gptq:group=32,g_idx=true"), {DType::kF16, {64, 256}}}, random_);
  const Tensor y = Must(client().Matmul(weights, x));
  std::map<std::string, ByteView> inputs = QuantizedView(weights).parts;
  inputs["x"] = x.data;
  EXPECT_TRUE(SameBytes(Run(server(), MatmulOp{weights.info, x.info}, inputs).at("y"), y.data));

  const Client local = Must(Client::Create({server().unix_address()}));
  const SharedBuffer buffer = Must(local.AllocateShared(std::ssize(x.data) + std::ssize(y.data)));
  std::ranges::copy(x.data, buffer.bytes().begin());
  const MutableByteView out = buffer.bytes().subspan(x.data.size());
  Must(local.MatmulInto(Must(local.PutWeights(weights)),
                        {x.info, buffer.bytes().first(x.data.size())}, out));
  EXPECT_TRUE(SameBytes(out, y.data));
}

}  // namespace
}  // namespace quantd::test
