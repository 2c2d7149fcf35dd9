// Uses every public C++ name of release b1529d8, as a program written then would. Never edit it:
// it must compile against every later release, and print program.txt with any server.
//
// Usage: program unix:SOCKET
#include <quantd/client.h>
#include <quantd/format/affine.h>
#include <quantd/format/blockwise.h>
#include <quantd/format/codebook.h>
#include <quantd/format/codec.h>
#include <quantd/format/fp8.h>
#include <quantd/format/int4.h>
#include <quantd/format/int8.h>
#include <quantd/format/int8_layer.h>
#include <quantd/format/int8_product.h>
#include <quantd/format/layout.h>
#include <quantd/format/numeric.h>
#include <quantd/format/operation.h>
#include <quantd/format/rowwise.h>
#include <quantd/format/scheme.h>
#include <quantd/format/task.h>
#include <quantd/format/tensor.h>
#include <quantd/format/uint4.h>
#include <quantd/io.h>

#include <iostream>

namespace {

using namespace quantd;
using Parts = std::map<std::string, std::vector<uint8_t>>;

constexpr int64_t kN = 16;
constexpr int64_t kK = 256;

template <class T>
T Must(absl::StatusOr<T> result) {
  Require(result.ok(), result.status().ToString());
  return *std::move(result);
}

uint32_t Hash(ByteView bytes) {
  uint32_t hash = 2166136261U;
  for (const uint8_t byte : bytes) hash = (hash ^ byte) * 16777619U;
  return hash;
}

// Valid in every type: small floats, and bytes below 16.
Tensor Pattern(const TensorInfo& info) {
  Tensor tensor{info, std::vector<uint8_t>(Bytes(info))};
  for (size_t i = 0; i < tensor.data.size(); ++i) tensor.data[i] = i * 7 % 13;
  for (int64_t i = 0; IsFloat(info.dtype) && i < Elements(info.shape); ++i) {
    const float value = static_cast<float>(i * 37 % 101 - 50) / 16;
    format::StoreAs(info.dtype, tensor.data.data(), i, value);
  }
  return tensor;
}

void Print(const char* what, const absl::StatusOr<Signature>& signature) {
  std::cout << "  " << what << ":";
  if (!signature.ok()) {
    std::cout << " refused\n";
    return;
  }
  const auto& [inputs, outputs, units, whole] = *signature;
  for (const auto* parts : {&inputs, &outputs}) {
    for (const Part& part : *parts) {
      const auto& [name, tensor, unit_bytes, ragged] = part;
      std::cout << ' ' << name << '=' << Name(tensor.dtype) << ToString(tensor.shape) << '/'
                << unit_bytes << (ragged ? "?" : "");
    }
    std::cout << (parts == &inputs ? " ->" : ",");
  }
  std::cout << ' ' << units << (whole ? " whole\n" : " units\n");
}

std::vector<Scheme> Schemes() {
  using Placement = Rowwise::Placement;
  const std::vector<float> table(Fp4{}.table().begin(), Fp4{}.table().end());
  const std::vector<float> map(Nf4{}.nested_table().begin(), Nf4{}.nested_table().end());
  return {Affine{},
          Affine{.bits = 3, .group = 32, .recipe = Affine::Recipe::kMinMax},
          Affine{8, 128, Affine::Recipe::kMlx},
          Rowwise{.bits = 4, .layout = Placement::kInline},
          Rowwise{2, Placement::kSeparate},
          Rowwise{8, Placement::kTrailer},
          Rowwise{8, Placement::kTrailerF32},
          Uint4{.order = Uint4::Order::kHighFirst},
          Uint4{Uint4::Order::kLowFirst},
          Blockwise8{},
          Blockwise8{64, true},
          Nf4{},
          Nf4{.block = 128, .nested = true, .codebook = table, .nested_codebook = map, .offset = 1},
          Fp4{},
          Fp4{32, true},
          Int8{},
          Int8{.threshold = 3},
          Int8Product{},
          Int8Product{.bias = DType::kF16},
          Fp8{.scale = Fp8::Scale::kTensor},
          Fp8{Fp8::Scale::kChannel},
          Fp8{Fp8::Scale::kBlock},
          Int4{},
          Int4{.group = 32, .symmetric = false, .g_idx = true},
          Int4{-1, false},
          Gptq{},
          Gptq{.group = 64, .version = 2, .g_idx = true},
          Awq{.group = 128}};
}

void UseScheme(const Client& client, const Scheme& scheme) {
  const bool nibbles = std::holds_alternative<Uint4>(scheme);
  const QuantizedInfo info{.scheme = scheme,
                           .tensor = {nibbles ? DType::kU8 : DType::kF16, {kN, kK}}};
  const std::string spec = ToString(scheme);
  std::cout << spec.substr(0, 60) << " (" << Name(scheme) << ' ' << scheme.index() << ")\n";
  Require(Must(ParseScheme(spec)) == scheme, "a SPEC reads back");
  std::visit(
      [&]<class S>(S copy) {
        copy.Check();
        const auto [parts, flat, unit, whole_quantize, whole_dequantize] =
            Layout(copy.Describe(info.tensor));
        std::cout << "  " << S::kName << ": " << parts.size() << " parts, " << flat << ' ' << unit
                  << ' ' << whole_quantize << ' ' << whole_dequantize << '\n';
        int fields = 0;
        copy.Fields([&](std::string_view /*name*/, auto& /*value*/) { ++fields; });
        Require(fields > 0, "a scheme has fields");
      },
      scheme);
  const TensorInfo x{DType::kF16, {3, kK}};
  const Operation quantize = QuantizeOp{.info = info};
  Require(Subject(quantize) == info, "an operation has its subject");
  Print("quantize", Describe(quantize));
  Print("dequantize", Describe(DequantizeOp{.info = info}));
  Print("matmul",
        Describe(MatmulOp{
            .weights = info, .x = x, .transpose = true, .bias = DType::kF32, .output = {}}));
  Print("i8 matmul", Describe(MatmulOp{info, {DType::kI8, x.shape}, true, DType::kF16}));

  QuantizedTensor tensor{.info = info, .parts = {}};
  if (Describe(quantize).ok()) {
    tensor = Must(client.Quantize(Pattern(info.tensor), scheme));
  } else {
    for (const Part& part : Must(Describe(DequantizeOp{info})).inputs) {
      tensor.parts[part.name] = Pattern(part.tensor).data;
      if (part.name == "g_idx") tensor.parts[part.name].assign(part.bytes(), 0);
    }
  }
  const QuantizedView view = tensor;
  std::cout << "  bytes:";
  for (const auto& [name, bytes] : view.parts) std::cout << ' ' << name << '=' << Hash(bytes);
  std::cout << " values=" << Hash(Must(client.Dequantize(view)).data) << '\n';
  if (!Describe(MatmulOp{info, x}).ok()) return;

  const Tensor bias = Pattern({DType::kF32, {kN}});
  const Weights weights = Must(client.PutWeights(tensor));
  const Weights biased = Must(client.PutWeights(tensor, {.transpose = true, .bias = bias}));
  std::cout << "  handle: " << weights.handle() << "\n  with a bias: " << biased.handle() << '\n';
  Require(Must(client.DropWeights(weights)), "the server had the weights");
  const Tensor rows = Pattern(x);
  Require(Must(client.Matmul(weights, rows)).data == Must(client.Matmul(view, rows)).data,
          "resident weights are put again, and multiply as others do");
}

class Ones : public Source {
 public:
  absl::Status Open(const Part& part) override { return Source::Open(part); }
  const uint8_t* Lend(const Part& part, int64_t offset, int64_t bytes) override {
    return Source::Lend(part, offset, bytes);
  }
  absl::Status Read(const Part& /*part*/, int64_t /*offset*/, MutableByteView out) override {
    std::memset(out.data(), 1, out.size());
    return absl::OkStatus();
  }
};

class Adder : public Sink {
 public:
  absl::Status Open(const Part& part) override { return Sink::Open(part); }
  uint8_t* Receive(const Part& part, int64_t offset, int64_t bytes) override {
    return Sink::Receive(part, offset, bytes);
  }
  absl::Status Write(const Part& /*part*/, int64_t /*offset*/, ByteView bytes) override {
    for (const uint8_t byte : bytes) sum += byte;
    return absl::OkStatus();
  }

  int64_t sum = 0;
};

void UseStreams(const Client& client) {
  Ones ones;
  Adder adder;
  Progress last;
  const CallOptions call{.deadline = absl::InfiniteFuture(),
                         .stop = std::stop_token(),
                         .progress = [&](const Progress& now) { last = now; },
                         .stripes = 2,
                         .metadata = {{"x-request-id", "released"}}};
  const QuantizeOp op{{Uint4{}, {DType::kU8, {32 << 20}}}};
  const Summary summary = Must(client.Run(op, ones, adder, call));
  const absl::Duration phases = summary.queue + summary.upload + summary.kernel + summary.download;
  Require(phases + summary.total > absl::ZeroDuration() && !summary.device.empty(), "a summary");
  std::cout << "streamed: " << adder.sum << ' ' << summary.part_bytes.at("codes") << ' '
            << summary.stripes << ' ' << summary.batch_size << ' ' << last.bytes_sent << ' '
            << last.bytes_to_send << ' ' << last.bytes_received << ' ' << last.bytes_to_receive
            << '\n';

  const SharedBuffer buffer = Must(client.AllocateShared(4096));
  std::memset(buffer.bytes().data(), 3, 4096);
  MemorySource source({{"values", buffer.bytes().first(2048)}});
  MemorySink sink({{"codes", buffer.bytes().last(1024)}});
  Must(client.Run(QuantizeOp{{Uint4{}, {DType::kU8, {2048}}}}, source, sink));
  std::cout << "shared: " << +buffer.bytes().back() << '\n';
}

void UseMatmuls(const Client& client) {
  const std::vector<float> halves(kN * kK, 0.5F);
  const TensorView values{.info = {.dtype = DType::kF32, .shape = {kN, kK}},
                          .data = AsBytes(halves)};
  const TensorView row{{DType::kF32, {1, kK}}, AsBytes(halves).first(kK * 4)};
  const TensorView bias{{DType::kF32, {kN}}, AsBytes(halves).first(kN * 4)};
  const Weights weights = Must(client.PutWeights(values, Affine{}, WeightsOptions{}));
  const ResidentMatmulOptions options{
      .bias = bias, .output = DType::kF32, .x_stats = {}, .reproducible = true};
  std::vector<float> y(Elements(Must(weights.ResultOf(row.info, options)).shape));
  Must(client.MatmulInto(weights, row, AsMutableBytes(y), options));
  std::cout << "resident: " << weights.handle() << ' ' << y[0] << '\n';

  const MatmulOptions across{.transpose = false, .bias = {}, .output = DType::kBF16, .x_stats = {}};
  const Tensor back =
      Must(client.Matmul(weights.tensor(), {{DType::kF32, {1, kN}}, bias.data}, across));
  std::cout << "across: " << format::LoadAs(back.info.dtype, back.data.data(), 0) << '\n';

  const Parts x = Must(client.Quantize(row, Int8{})).parts;
  const Weights int8 = Must(client.PutWeights(values, Int8{}));
  const Tensor codes{{DType::kI8, {1, kK}}, x.at("codes")};
  const Tensor sums =
      Must(client.Matmul(int8, codes, {.output = DType::kI32, .x_stats = x.at("stats")}));
  std::cout << "integers: " << Hash(sums.data) << '\n';
}

void UseDescriptions() {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kU8, DType::kI8,
                            DType::kU32, DType::kI32, DType::kI64, DType::kF8E4M3}) {
    std::cout << Name(DTypeNamed(Name(dtype))) << '=' << static_cast<int>(dtype) << '/'
              << SizeOf(dtype) << ' ';
  }
  const Shape shape = WithCols({2, 3, 4}, 5);
  const Rowwise rowwise;
  std::cout << Rows(shape) << ' ' << Cols(shape) << ' ' << kMaxElements << ' ' << kMaxRank << ' '
            << Nf4::kBits << ' ' << Nf4{}.nested_block() << ' ' << rowwise.wide() << ' '
            << rowwise.CodeOffset() << ' ' << rowwise.RowBytes(8) << ' ' << sizeof(Uint4::Element)
            << ' ' << Names(Affine::Recipe{})[1] << ' ' << Names(Rowwise::Placement{})[1] << ' '
            << Names(Uint4::Order{})[1] << ' ' << Names(Fp8::Scale{})[1] << '\n';
  Int4{}.CheckWritable({DType::kF16, {kN, kK}});
  try {
    Reject("rejected ", 1);
  } catch (const FormatError& error) {
    std::cout << error.what() << '\n';
  }
}

void UseConnections(const Client& client) {
  const ServerInfo info = Must(client.GetInfo());
  const ServerInfo::Device& device = info.devices.at(0);
  Require(!info.version.empty() && !device.id.empty() && !device.description.empty() &&
              device.in_service && device.memory_used_bytes < device.memory_limit_bytes &&
              device.weights_used_bytes < device.weights_limit_bytes,
          "a server describes itself");
  std::cout << "server: " << info.schemes.at(0) << ' ' << info.limits.at("max_rank") << '\n';
  const TlsOptions tls{.ca_file = "/nowhere", .cert_file = "", .key_file = "", .server_name = "a"};
  std::cout << "no authority: " << Client::Create({.tls = tls}).status().code() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Client client = Must(Client::Create(ClientOptions{.address = argc > 1 ? argv[1] : "",
                                                            .tls = {},
                                                            .token = "",
                                                            .token_file = "",
                                                            .connections = 2,
                                                            .retry_timeout = absl::Seconds(1)}));
    UseDescriptions();
    UseConnections(client);
    for (const Scheme& scheme : Schemes()) UseScheme(client, scheme);
    UseStreams(client);
    UseMatmuls(client);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
