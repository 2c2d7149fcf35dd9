// Programs and handles, with no engine around them.
#include "kernels/cpu/kernels.h"
#include "server/runtime/handle.h"
#include "server/runtime/program.h"
#include "tests/support/requests.h"
#include "tests/support/tensors.h"

namespace quantd::test {
namespace {

struct FixedSizer : cpu::Sizer {
  int64_t ScratchBytes(const ops::Task& task) const override { return 256 * (1 + task.index()); }
  int64_t PackedBytes(const format::Matrix& weights, bool transpose) const override {
    return transpose ? weights.storage.elements() : 0;
  }
};

std::string RolesOf(const ops::Operands& operands) {
  std::string text;
  for (const auto* list : {&operands.inputs, &operands.outputs}) {
    for (const auto& [part, role, checked] : *list) {
      const std::array names = {"streamed", "whole", "resident", "accumulated"};
      text += part.name + (checked ? ":checked:" : ":") + names.at(static_cast<size_t>(role)) + " ";
    }
  }
  return text;
}

const TensorInfo& Weights16() {
  static const TensorInfo kInfo{DType::kF16, {8, 128}};
  return kInfo;
}

TEST(Program, OperandsHaveRoles) {
  const QuantizedInfo ordered{Int4{.g_idx = true}, Weights16()};
  const TensorInfo x{DType::kF16, {2, 128}};
  EXPECT_EQ(RolesOf(ops::Describe(DequantizeOp{ordered})),
            "codes:streamed scales:streamed g_idx:checked:whole values:streamed ");
  EXPECT_EQ(RolesOf(ops::Describe(MatmulOp{ordered, x, true, DType::kF32})),
            "codes:whole scales:whole g_idx:checked:whole bias:whole x:streamed y:streamed ");
  const WeightsInfo weights{{Int8{}, Weights16()}, true, DType::kF32};
  EXPECT_EQ(RolesOf(ops::Describe(PutWeightsOp{weights, true})),
            "bias:resident values:streamed codes:resident stats:resident bias:resident ");
  EXPECT_EQ(RolesOf(ops::Describe(weights, {"", x})), "x:streamed y:streamed ");
  EXPECT_EQ(RolesOf(ops::Describe(weights, {"", x, DType::kF16})),
            "bias:whole x:streamed y:streamed ");
}

TEST(Program, APutIsAListOfTasksThatShareScratch) {
  const PutWeightsOp put{{{Nf4{}, Weights16()}}, true};
  const server::WeightsLayout layout({{put.weights}}, FixedSizer());
  const server::Program program(put, layout);
  std::vector<uint8_t> weights(layout.bytes);
  const ops::TaskList list = program.Tasks({0, 16}, {.weights = weights.data()});
  ASSERT_EQ(list.tasks.size(), 2);
  const auto& prepack = std::get<ops::PrepackTask>(list.tasks[1]);
  EXPECT_EQ(std::get<ops::QuantizeTask>(list.tasks[0]).out.storage.parts,
            prepack.weights.storage.parts);
  EXPECT_EQ(prepack.packed, weights.data() + layout.layers[0].packed_offset);
  EXPECT_EQ(layout.layers[0].packed_bytes, 1024);
  EXPECT_EQ(program.ScratchBytes(FixedSizer(), {0, 16}), FixedSizer().ScratchBytes(prepack));
}

TEST(Program, OnlyWeightsThatComeWithAMatmulNeedSetup) {
  const auto workspace = [](const Operation& op) {
    return server::Program(op).WorkspaceBytes(FixedSizer());
  };
  const QuantizedInfo info{Affine{}, Weights16()};
  EXPECT_EQ(workspace(MatmulOp{info, Weights16()}), 1024);
  EXPECT_EQ(workspace(MatmulOp{info, {DType::kF16, {1, 8}}, false}), 0);
  EXPECT_EQ(workspace(DequantizeOp{info}), 0);
}

// It asks for one bit for each part that is there.
struct PartsSizer : cpu::Sizer {
  static int64_t Bits(const format::Matrix& matrix) {
    int64_t bits = 0;
    for (const void* part : matrix.storage.parts) bits = 2 * bits + (part != nullptr ? 1 : 0);
    return bits;
  }
  int64_t ScratchBytes(const ops::Task& task) const override {
    return Bits(std::get<ops::MatmulTask>(task).weights);
  }
  int64_t PackedBytes(const format::Matrix& weights, bool /*transpose*/) const override {
    return Bits(weights);
  }
};

TEST(Program, TasksAreSizedWithTheSamePartsAsTheyRunWith) {
  const PartsSizer sizer;
  const TensorInfo x{DType::kF16, {2, 128}};
  for (const Scheme& scheme : {Scheme(Int4{}), Scheme(Int4{.g_idx = true}),
                               Scheme(Int4{.symmetric = false}), Scheme(Nf4{}), Scheme(Int8{})}) {
    const QuantizedInfo info{scheme, Weights16()};
    const server::WeightsLayout layout({{{info}}}, sizer);
    std::vector<uint8_t> weights(layout.bytes);
    const server::Program resident(ResidentMatmulOp{"", x}, layout);
    const int64_t bits =
        sizer.ScratchBytes(resident.Tasks({0, 2}, {.weights = weights.data()}).tasks.at(0));
    EXPECT_GT(bits, 0);
    EXPECT_EQ(layout.layers[0].packed_bytes, bits);
    EXPECT_EQ(resident.ScratchBytes(sizer, {0, 2}), bits);
    const server::Program by_parts(MatmulOp{info, x});
    EXPECT_EQ(by_parts.WorkspaceBytes(sizer), bits);
    EXPECT_EQ(by_parts.ScratchBytes(sizer, {0, 2}), bits);
  }
}

// What a later release might make of a scheme.
struct LaterAffine {
  static constexpr std::string_view kName = "affine";

  Affine released;
  int clip = 0;

  void Fields(auto&& field) {
    released.Fields(field);
    field("clip", clip);
  }
};

TEST(StatedFields, ANewFieldChangesAHandleOnlyWhenItIsUsed) {
  EXPECT_EQ(server::SchemePreamble(Affine{}), "affine bits=4 group=64 recipe=0");
  EXPECT_EQ(server::SchemePreamble(LaterAffine{}), server::SchemePreamble(Affine{}));
  EXPECT_EQ(server::SchemePreamble(LaterAffine{.released = {}, .clip = 3}),
            "affine bits=4 group=64 recipe=0 clip=3");
}

// The Python client sends whatever a SPEC states, and relies on Protocol Buffers to drop a 0.
TEST(StatedFields, TheSchemaAgreesWithEveryScheme) {
  for (Scheme scheme : format::AllSchemes()) {
    const auto* message =
        v1::Scheme::descriptor()->FindFieldByName(std::string(Name(scheme)))->message_type();
    int count = 0;
    const auto check = [&]<class T>(std::string_view name, const T& standard) {
      const auto* field = message->FindFieldByName(std::string(name));
      ASSERT_NE(field, nullptr) << name;
      ++count;
      // A scheme's own first fields need no such care: an older server lacks the whole scheme.
      if (!format::AlwaysStated(Name(scheme), std::string(message->field(0)->name()))) return;
      EXPECT_TRUE(format::AlwaysStated(Name(scheme), name) ||
                  (standard == T{} && !field->has_presence()))
          << name;
    };
    std::visit([&](auto& chosen) { chosen.Fields(check); }, scheme);
    EXPECT_EQ(count, message->field_count()) << Name(scheme);
  }
}

}  // namespace
}  // namespace quantd::test
