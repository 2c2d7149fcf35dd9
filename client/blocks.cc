// Client's calls on blocks and on resident layers.
#include "client/resident.h"
#include "common/status.h"

namespace quantd {
namespace {

WeightsInfo InfoOf(const BlockLayer& layer) {
  return {layer.weights.info, true,
          layer.bias ? std::optional(layer.bias->info.dtype) : std::nullopt};
}

absl::StatusOr<ResidentInfo> InfoOf(const BlockView& block) {
  ResidentInfo info{{}, block.recipe};
  const int64_t count = std::ssize(block.layers);
  if (info.experts() < 1 || count % info.experts() != 0) {
    return Invalid("layers: there are ", count, ", which ", info.experts(),
                   " experts cannot share evenly");
  }
  for (int64_t i = 0; i < count; ++i) {
    const WeightsInfo own = InfoOf(block.layers[i]);
    if (i < count / info.experts()) info.layers.push_back(own);
    const WeightsInfo& first = info.layer(i);
    if (own.quantized.scheme != first.quantized.scheme ||
        own.quantized.tensor != first.quantized.tensor || own.bias != first.bias) {
      return Invalid("layer ", i,
                     " differs from the first expert's in scheme, type, shape or bias");
    }
  }
  return info;
}

void CopyInputs(client::Resident& block) {
  const auto copies = std::make_shared<std::vector<std::vector<uint8_t>>>();
  for (auto& [name, bytes] : block.inputs) bytes = copies->emplace_back(bytes.begin(), bytes.end());
  block.block_bytes = copies;
}

absl::StatusOr<std::vector<Tensor>> ApplyForTensors(client::Connection& connection,
                                                    client::Resident& resident, const ApplyOp& op,
                                                    const std::map<std::string, ByteView>& inputs,
                                                    const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, client::SignatureFor(resident, op));
  // Before any memory is taken on the word of their descriptions.
  MemorySource source(inputs);
  for (const Part& part : signature.inputs) QUANTD_RETURN_IF_ERROR(source.Open(part));
  std::vector<Tensor> tensors;
  std::map<std::string, MutableByteView> outputs;
  for (const Part& part : signature.outputs) {
    tensors.push_back({part.tensor, std::vector<uint8_t>(part.bytes())});
    outputs[part.name] = AsMutableBytes(tensors.back().data);
  }
  QUANTD_RETURN_IF_ERROR(
      client::Apply(connection, resident, op, signature, inputs, outputs, call).status());
  return tensors;
}

}  // namespace

const std::string& ResidentBlock::handle() const { return resident_->handles.latest(); }

absl::StatusOr<ResidentBlock> Client::PutBlock(const BlockView& block,
                                               const CallOptions& call) const {
  const auto resident = std::make_shared<client::Resident>();
  QUANTD_ASSIGN_OR_RETURN(resident->info, InfoOf(block));
  for (int64_t i = 0; i < std::ssize(block.layers); ++i) {
    const BlockLayer& layer = block.layers[i];
    for (const auto& [name, bytes] : layer.weights.parts)
      resident->inputs[ops::PartOfLayer(i, name)] = bytes;
    if (layer.bias) resident->inputs[ops::PartOfLayer(i, "bias")] = layer.bias->data;
  }
  if (call.cuda_stream)
    return Invalid("a block is put from the host's memory, with no cuda_stream");
  resident->block_bytes = block.owner;
  if (block.owner == nullptr) CopyInputs(*resident);
  resident->handles.Set("");
  QUANTD_RETURN_IF_ERROR(client::PutBlock(*connection_, *resident, call));
  return ResidentBlock(resident);
}

absl::StatusOr<bool> Client::DropBlock(const ResidentBlock& block, const CallOptions& call) const {
  return client::Drop(*connection_, *block.resident_, call);
}

absl::StatusOr<std::vector<Tensor>> Client::RunBlock(const ResidentBlock& block,
                                                     const TensorView& x,
                                                     const BlockOptions& options,
                                                     const CallOptions& call) const {
  const ApplyOp op{.handle = {},
                   .x = x.info,
                   .top_k = options.top_k,
                   .output = options.output,
                   .reproducible = options.reproducible};
  return ApplyForTensors(*connection_, *block.resident_, op,
                         {{"x", x.data},
                          {"experts", AsBytes(options.experts)},
                          {"expert_weights", AsBytes(options.expert_weights)}},
                         call);
}

absl::StatusOr<Tensor> Client::MatmulLayer(const ResidentLayer& layer, const TensorView& x,
                                           const LayerOptions& options,
                                           const CallOptions& call) const {
  using Action = ApplyOp::Action;
  const ApplyOp op{.handle = {},
                   .action = options.backward ? Action::kMultiplyBack : Action::kMultiply,
                   .layer = layer.number_,
                   .x = x.info,
                   .output = options.output};
  QUANTD_ASSIGN_OR_RETURN(
      auto tensors, ApplyForTensors(*connection_, *layer.resident_, op, {{"x", x.data}}, call));
  return std::move(tensors[0]);
}

absl::StatusOr<Tensor> Client::DequantizeLayer(const ResidentLayer& layer,
                                               const CallOptions& call) const {
  const ApplyOp op{{}, ApplyOp::Action::kDequantize, layer.number_};
  QUANTD_ASSIGN_OR_RETURN(auto tensors,
                          ApplyForTensors(*connection_, *layer.resident_, op, {}, call));
  return std::move(tensors[0]);
}

}  // namespace quantd
