// Any sequence of messages is served or refused as bad input, and leaves nothing behind.
#include <fuzzer/FuzzedDataProvider.h>

#include <thread>

#include "common/status.h"
#include "proto/chunk_codec.h"
#include "server/rpc/session.h"
#include "tests/fuzz/expect.h"

namespace quantd::fuzz {
namespace {

server::Engine& TheEngine() {
  static const auto kEngine = [] {
    const server::EngineOptions options{.backend = {.pool_bytes = 256 << 10,
                                                    .slot_bytes = 64 << 10,
                                                    .streams = 1,
                                                    .cpu_threads = 1},
                                        .device_memory_bytes = 4 << 20,
                                        .max_tensor_bytes = 256 << 10};
    return server::Engine::Create(server::OpenCpuBackend(options.backend).value(), options).value();
  }();
  return *kEngine;
}

// Writes messages that are mostly right, since those go deepest, and spoils some.
class Author {
 public:
  explicit Author(FuzzedDataProvider& input) : input_(input) {}

  std::string Next(wire::Rpc rpc) {
    if (Rarely()) return input_.ConsumeRandomLengthString(256);
    wire::FrameWriter writer;
    if (owed_.empty() || Rarely()) writer.AddFields(Header(rpc));
    while (!owed_.empty() && (writer.empty() || !Rarely())) AddChunk(writer);
    grpc::Slice flat;
    Expect(writer.Finish().DumpToSingleSlice(&flat).ok(), "a message can be joined");
    return {flat.begin(), flat.end()};
  }

  void Remember(const std::string& handle) {
    resident_ = putting_;
    handle_ = handle;
  }

 private:
  bool Rarely() { return input_.ConsumeIntegral<uint8_t>() >= 245; }
  DType Type() { return static_cast<DType>(input_.ConsumeIntegralInRange(1, Rarely() ? 9 : 3)); }
  int64_t Dimension() {
    return Rarely() ? input_.ConsumeIntegral<int64_t>()
                    : input_.PickValueInArray({64, 8, 0, 1, 3, 32, 128, 130});
  }

  QuantizedInfo Info() {
    const char* spec = input_.PickValueInArray(
        {"affine", "affine:bits=3,group=32", "rowwise", "rowwise:bits=8,layout=trailer_f32",
         "uint4", "blockwise8:block=64,nested=true", "nf4", "fp4:nested=true", "int8",
         "int8:threshold=2", "int8_product:bias=f16", "fp8", "fp8:scale=block",
         "int4:group=8,symmetric=false", "gptq:group=32,g_idx=true", "awq:group=-1"});
    Shape shape(Rarely() ? input_.ConsumeIntegralInRange(0, 4) : 2);
    for (int64_t& size : shape) size = Dimension();
    return {format::ParseSpec(spec), {Type(), shape}};
  }

  Method MethodFor(const QuantizedInfo& info) {
    const int64_t cols =
        Rarely() || info.tensor.shape.empty() ? Dimension() : info.tensor.shape.back();
    switch (input_.ConsumeIntegralInRange(0, 7)) {
      case 4:
        return SearchMethod{.signed_scales = input_.ConsumeBool()};
      case 5:
        return SearchMethod{TensorInfo{Type(), {cols}}};
      case 6:
        return GptqMethod{TensorInfo{Type(), {Dimension(), cols}}};
      case 7:
        return GptqMethod{.hessian = TensorInfo{Type(), {cols, cols}}, .tokens = Dimension()};
      default:
        return {};
    }
  }

  ResidentInfo Block(const WeightsInfo& first) {
    BlockRecipe recipe;
    if (input_.ConsumeBool())
      recipe.activation = static_cast<Activation>(input_.ConsumeIntegralInRange(1, 7));
    if (input_.ConsumeBool()) recipe.experts = {Rarely() ? Dimension() : 1, 2, Dimension()};
    ResidentInfo block{{input_.ConsumeIntegralInRange<size_t>(1, 3), first}, recipe};
    for (WeightsInfo& layer : block.layers) layer.transpose = true;
    if (Rarely()) block.layers[0].quantized = Info();
    if (recipe.activation) std::ranges::reverse(block.layers.back().quantized.tensor.shape);
    return block;
  }

  std::string Header(wire::Rpc rpc) {
    const WeightsInfo weights{Info(), input_.ConsumeBool(),
                              Rarely() ? std::optional(Type()) : std::nullopt};
    const auto rows_for = [&](const WeightsInfo& info) {
      const Shape& shape = info.quantized.tensor.shape;
      return TensorInfo{Type(),
                        {Dimension(), shape.size() == 2 ? shape[info.transpose ? 1 : 0] : 0}};
    };
    const int kind = input_.ConsumeIntegralInRange(0, 2);
    const bool resident = rpc == ApplyOp::kRpc || rpc == MatmulOp::kRpc;
    Request request;
    absl::StatusOr<Signature> signature;
    if (rpc == ApplyOp::kRpc && kind == 0) {
      const PutBlockOp put{putting_ = Block(weights)};
      request.op = put;
      signature = Checked([&] { return ops::WireSignature(put); });
    } else if (rpc == ApplyOp::kRpc && kind == 2 && input_.ConsumeBool()) {
      const ApplyOp apply{handle_,
                          static_cast<ApplyOp::Action>(input_.ConsumeIntegralInRange(1, 4)),
                          input_.ConsumeIntegralInRange(0, 6), rows_for(resident_.layers[0]),
                          input_.ConsumeIntegralInRange(0, 3)};
      request.op = apply;
      signature = Checked([&] { return ops::Describe(resident_, apply).signature(); });
    } else if (rpc == PutWeightsOp::kRpc || (resident && kind == 1)) {
      putting_ = {{weights}};
      const PutWeightsOp put{weights, input_.ConsumeBool(), input_.ConsumeBool(),
                             MethodFor(weights.quantized)};
      request.op = put;
      signature = Checked([&] { return ops::WireSignature(put); });
    } else if (resident && kind == 2) {
      const ResidentMatmulOp matmul{.handle = handle_,
                                    .x = rows_for(resident_.layers[0]),
                                    .report_missing = input_.ConsumeBool()};
      request.op = matmul;
      signature = Checked([&] { return ops::Describe(resident_.layers[0], matmul).signature(); });
    } else {
      Operation operation = ops::FullMatmul(weights, {"", rows_for(weights)});
      if (rpc == QuantizeOp::kRpc)
        operation = QuantizeOp{weights.quantized, MethodFor(weights.quantized)};
      if (rpc == DequantizeOp::kRpc) operation = DequantizeOp{weights.quantized};
      request.op = operation;
      signature = Checked([&] { return format::Describe(operation); });
    }
    if (Rarely()) request.origin = ops::Origin{{Dimension(), Dimension()}, Dimension()};
    owed_.clear();
    for (const Part& part : signature.value_or(Signature()).inputs) {
      if (part.bytes() > 0)
        owed_.push_back({part.name, 0, std::min<int64_t>(part.bytes(), 1 << 20)});
    }
    return wire::Serialize(rpc, request);
  }

  void AddChunk(wire::FrameWriter& writer) {
    const auto part =
        owed_.begin() + input_.ConsumeIntegralInRange<int64_t>(0, std::ssize(owed_) - 1);
    const int64_t left = part->bytes - part->sent;
    const int64_t size =
        input_.ConsumeBool() ? input_.ConsumeIntegralInRange<int64_t>(0, left + 1) : left;
    std::string bytes = input_.ConsumeRandomLengthString(16);
    bytes.resize(size, input_.ConsumeIntegral<char>());
    writer.AddChunk(Rarely() ? "x" : part->name, part->sent + (Rarely() ? 1 : 0),
                    grpc::Slice(bytes));
    part->sent += size;
    if (part->sent >= part->bytes) owed_.erase(part);
  }

  struct Owed {
    std::string name;
    int64_t sent;
    int64_t bytes;
  };

  FuzzedDataProvider& input_;
  std::vector<Owed> owed_;
  ResidentInfo putting_{{WeightsInfo()}};
  ResidentInfo resident_{{WeightsInfo()}};
  std::string handle_ = "none";
};

absl::Status Converse(FuzzedDataProvider& input, std::vector<std::string>& handles) {
  const auto& rpcs = wire::StreamingRpcs();
  const wire::Rpc rpc = rpcs[input.ConsumeIntegralInRange<size_t>(0, rpcs.size() - 1)].name;
  server::Session session(rpc, TheEngine(), {std::make_shared<server::Waker>(nullptr)});
  Author author(input);
  for (int messages = 0; messages < 12 && input.remaining_bytes() > 0; ++messages) {
    const grpc::Slice bytes(author.Next(rpc));
    grpc::ByteBuffer message(&bytes, 1);
    QUANTD_RETURN_IF_ERROR(session.Receive(message));
    do {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      QUANTD_RETURN_IF_ERROR(session.Advance());
      while (const auto reply = session.TakeReply())
        Expect(reply->Length() < 4 << 20, "a reply is small");
      const auto finished = session.TakeFinished();
      if (finished && !finished->report.handle.empty())
        author.Remember(handles.emplace_back(finished->report.handle));
    } while (!session.wants_input());
  }
  return session.Close();
}

}  // namespace
}  // namespace quantd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace quantd::fuzz;
  FuzzedDataProvider input(data, size);
  std::vector<std::string> handles;
  const absl::Status status = Converse(input, handles);
  Expect(status.ok() || absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
             absl::IsResourceExhausted(status),
         "a refusal is the client's fault");
  for (const std::string& handle : handles) TheEngine().weights().Drop(handle);
  // A leak shows as a timeout.
  while (TheEngine().pool().stats().slots_in_use > 0 ||
         TheEngine().devices()[0]->memory().used() > 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return 0;
}
