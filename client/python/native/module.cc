// The C++ client for quantd/_native.py. Headers come as the protocol's own messages, and bytes as
// flat arrays, or for a GPU as an address and a size. _quantd.pyi has the types.
#include <absl/synchronization/mutex.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/call.h"
#include "client/resident.h"
#include "client/stripes.h"
#include "common/status.h"

namespace quantd::python {
namespace {

namespace nb = nanobind;

template <class Byte>
using Flat = nb::ndarray<Byte, nb::ndim<1>, nb::c_contig>;
using OnGpu = std::pair<uintptr_t, size_t>;
using Input = std::variant<Flat<const uint8_t>, OnGpu>;
using Output = std::variant<Flat<uint8_t>, OnGpu>;

template <class Byte>
absl::Span<Byte> ViewOf(const std::variant<Flat<Byte>, OnGpu>& bytes) {
  if (const auto* array = std::get_if<Flat<Byte>>(&bytes)) return {array->data(), array->size()};
  const auto [address, size] = std::get<OnGpu>(bytes);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives an address as an integer
  return {reinterpret_cast<Byte*>(address), size};
}

template <class Array>
auto ViewsOf(const std::map<std::string, Array>& arrays) {
  std::map<std::string, decltype(ViewOf(Array()))> views;
  for (const auto& [name, array] : arrays) views[name] = ViewOf(array);
  return views;
}

std::string StringOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes BytesOf(const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  return nb::bytes(bytes.data(), bytes.size());
}

std::optional<DType> TypeOf(int number) {
  return number == 0 ? std::nullopt : std::optional(static_cast<DType>(number));
}

// Raises std::bad_optional_access unless the message has a header.
Request RequestOf(const std::string& rpc, const nb::bytes& message) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  return Must(wire::Parse(rpc, StringOf(message))).value();
}

// What a server would answer first.
nb::bytes HeaderFor(const Signature& signature) {
  v1::ResponseHeader header;
  for (const Part& part : signature.outputs) wire::ToProto(part, *header.add_parts());
  return BytesOf(header);
}

nb::bytes OutputsOf(const Request& request) {
  const auto* put = std::get_if<PutWeightsOp>(&request.op);
  return HeaderFor(Must(put != nullptr ? Checked([&] { return ops::WireSignature(*put); })
                                       : Describe(std::get<Operation>(request.op))));
}

nb::bytes DescribeLayout(const nb::bytes& message) {
  v1::DescribeRequest request;
  if (!request.ParseFromString(StringOf(message))) Check(Invalid("it is not a DescribeRequest"));
  return BytesOf(Must(wire::Describe(request)));
}

// Resident weights, or a block, whose bytes stay in Python's arrays.
struct BorrowedWeights {
  BorrowedWeights(const Request& put, std::map<std::string, Input> its_arrays,
                  const std::string& handle)
      : arrays(std::move(its_arrays)) {
    if (const auto* block = std::get_if<PutBlockOp>(&put.op)) {
      resident.info = block->block;
      Must(Checked([&] { return ops::WireSignature(*block); }));
    } else {
      resident.info = {{std::get<PutWeightsOp>(put.op).weights}};
    }
    resident.inputs = ViewsOf(arrays);
    resident.handles.Set(handle);
  }

  // Python's may be newer, if the plain form has put them.
  client::Resident& Under(const std::string& handle) {
    if (!handle.empty() && handle != resident.handles.latest()) resident.handles.Set(handle);
    return resident;
  }

  std::map<std::string, Input> arrays;
  client::Resident resident;
};

// A matmul on resident weights, without its bytes. Types are those of quantd.v1.DataType.
struct Product {
  Product(const BorrowedWeights& weights, int x_type, Shape shape, int bias, int output,
          bool reproducible, int activations)
      : x{static_cast<DType>(x_type), std::move(shape)},
        options{.output = TypeOf(output),
                .reproducible = reproducible,
                .activations = TypeOf(activations)} {
    if (const auto type = TypeOf(bias)) options.bias = TensorView{{*type, {}}, {}};
    signature = Must(client::SignatureFor(weights.resident, x, options));
  }

  const TensorInfo& y() const { return client::ResultPart(signature).tensor; }

  TensorInfo x;
  ResidentMatmulOptions options;
  Signature signature;
};

// The same for the RPC Apply.
struct Application {
  Application(const BorrowedWeights& weights, const Request& request)
      : op(std::get<ApplyOp>(request.op)),
        signature(Must(client::SignatureFor(weights.resident, op))) {}

  ApplyOp op;
  Signature signature;
};

class Connection {
 public:
  // `tls` has the fields of TlsOptions, in their order.
  Connection(std::string address, const std::optional<std::vector<nb::bytes>>& tls,
             std::string token, const nb::bytes& token_file, int connections, double retry_seconds,
             int64_t staging_bytes) {
    ClientOptions options{.address = std::move(address),
                          .token = std::move(token),
                          .token_file = StringOf(token_file),
                          .connections = connections,
                          .retry_timeout = absl::Seconds(retry_seconds),
                          .staging_bytes = staging_bytes};
    if (tls) {
      options.tls = {StringOf(tls->at(0)), StringOf(tls->at(1)), StringOf(tls->at(2)),
                     StringOf(tls->at(3))};
    }
    inner_ = Must(client::Connection::Create(std::move(options), true));
  }
  ~Connection() {
    WithoutGil([&] { inner_ = nullptr; });
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  nb::bytes Unary(Call& call, const std::string& rpc, const nb::bytes& message) const {
    const auto* service = v1::Response::descriptor()->file()->FindServiceByName("Quantizer");
    const auto* method = service->FindMethodByName(rpc);
    if (method == nullptr) throw nb::key_error(rpc.c_str());
    auto* factory = google::protobuf::MessageFactory::generated_factory();
    using Owned = std::unique_ptr<google::protobuf::Message>;
    const Owned request(factory->GetPrototype(method->input_type())->New());
    const Owned reply(factory->GetPrototype(method->output_type())->New());
    if (!request->ParseFromString(StringOf(message)))
      Check(Invalid("it is not a ", rpc, "Request"));
    call.Run([&](const CallOptions& options) {
      const client::InCall in_call;
      return inner_->Unary(rpc, *request, *reply, options);
    });
    return BytesOf(*reply);
  }

  // Returns a put's handle, the bytes that each output got, and any warnings.
  std::tuple<std::string, std::map<std::string, int64_t>, std::vector<std::string>> Run(
      Call& call, const Request& request, const std::map<std::string, Input>& inputs,
      const std::map<std::string, Output>& outputs) const {
    MemorySource source(ViewsOf(inputs));
    MemorySink sink(ViewsOf(outputs));
    client::Outcome outcome;
    std::vector<std::string> warnings;
    call.Run([&](CallOptions options) -> absl::Status {
      options.warn = [&](const std::string& warning) { warnings.push_back(warning); };
      if (const auto* put = std::get_if<PutWeightsOp>(&request.op)) {
        QUANTD_ASSIGN_OR_RETURN(outcome, client::Put(*inner_, *put, source, sink, options));
        return absl::OkStatus();
      }
      QUANTD_ASSIGN_OR_RETURN(
          outcome.summary,
          client::RunOperation(*inner_, std::get<Operation>(request.op), source, sink, options));
      return absl::OkStatus();
    });
    return {outcome.handle, outcome.summary.part_bytes, warnings};
  }

  // Takes the handle to try, and returns the one that a server gave last.
  std::string Multiply(Call& call, BorrowedWeights& weights, const std::string& handle,
                       const Product& product, const Input& x, const Output& y,
                       const std::optional<Input>& bias,
                       const std::optional<Input>& x_stats) const {
    client::Resident& resident = weights.Under(handle);
    ResidentMatmulOptions matmul = product.options;
    if (bias && matmul.bias) matmul.bias->data = ViewOf(*bias);
    if (x_stats) matmul.x_stats = ViewOf(*x_stats);
    call.Run([&](const CallOptions& options) {
      return client::Multiply(*inner_, resident, product.signature, {product.x, ViewOf(x)},
                              ViewOf(y), matmul, options)
          .status();
    });
    return resident.handles.latest();
  }

  // These two take and return handles likewise.
  std::string PutBlock(Call& call, BorrowedWeights& block, const std::string& handle) const {
    client::Resident& resident = block.Under(handle);
    call.Run(
        [&](const CallOptions& options) { return client::PutBlock(*inner_, resident, options); });
    return resident.handles.latest();
  }

  std::string Apply(Call& call, BorrowedWeights& weights, const std::string& handle,
                    const Application& application, const std::map<std::string, Input>& inputs,
                    const std::map<std::string, Output>& outputs) const {
    client::Resident& resident = weights.Under(handle);
    const auto sources = ViewsOf(inputs);
    const auto sinks = ViewsOf(outputs);
    call.Run([&](const CallOptions& options) {
      return client::Apply(*inner_, resident, application.op, application.signature, sources, sinks,
                           options)
          .status();
    });
    return resident.handles.latest();
  }

  nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> Allocate(Call& call, int64_t bytes) const {
    using Owner = std::shared_ptr<client::Region>;
    const Owner region = Must(client::Region::Create(bytes));
    call.Run([&](const CallOptions& options) { return inner_->sharing().Offer(region, options); });
    const nb::capsule owner(new Owner(region),
                            [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
    return {region->bytes().data(), {region->bytes().size()}, owner};
  }

  void Share(Call& call, const Input& array) const {
    call.Run([&](const CallOptions& options) {
      const client::InCall in_call;
      return inner_->ShareDeviceMemory(ViewOf(array).data(), options);
    });
  }

 private:
  std::shared_ptr<client::Connection> inner_;
};

// The half of TuneProcess that a library may do.
void Tune() {
  // The wheel has an Abseil of its own.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Once a program has freed a block of this size, as most that use NumPy soon do, glibc keeps
  // smaller ones, such as gRPC's buffers, and does not fault them in for each message.
  void* volatile block = std::malloc(16 << 20);
  std::free(block);
}

}  // namespace

// NOLINTNEXTLINE: the macro is nanobind's
NB_MODULE(_quantd, module) {
  Tune();
  // A daemon thread may hold objects at exit.
  nb::set_leak_warnings(false);
  module.def("describe", DescribeLayout);
  nb::class_<Call>(module, "Call")
      .def(nb::init<std::optional<double>, std::map<std::string, std::string>,
                    std::optional<uintptr_t>, bool, bool>(),
           nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("cancel", &Call::Cancel);
  nb::class_<Request>(module, "Request").def(nb::new_(&RequestOf)).def("outputs", OutputsOf);
  nb::class_<BorrowedWeights>(module, "Weights")
      .def(nb::init<const Request&, std::map<std::string, Input>, const std::string&>());
  nb::class_<Product>(module, "Product")
      .def(nb::init<const BorrowedWeights&, int, Shape, int, int, bool, int>())
      .def_prop_ro("dtype", [](const Product& one) { return static_cast<int>(one.y().dtype); })
      .def_prop_ro("shape", [](const Product& one) { return one.y().shape; });
  nb::class_<Application>(module, "Application")
      .def(nb::init<const BorrowedWeights&, const Request&>())
      .def("outputs", [](const Application& one) { return HeaderFor(one.signature); });
  const nb::arg any;
  // A converted copy would take the output with it.
  const auto exact = nb::arg().noconvert();
  nb::class_<Connection>(module, "Connection")
      .def(nb::init<std::string, const std::optional<std::vector<nb::bytes>>&, std::string,
                    const nb::bytes&, int, double, int64_t>(),
           any, nb::arg().none(), any, any, any, any, any)
      .def("unary", &Connection::Unary)
      .def("run", &Connection::Run, any, any, any, exact)
      .def("multiply", &Connection::Multiply, any, any, any, any, any, exact, nb::arg().none(),
           nb::arg().none())
      .def("put_block", &Connection::PutBlock)
      .def("apply", &Connection::Apply, any, any, any, any, any, exact)
      .def("allocate", &Connection::Allocate)
      .def("share", &Connection::Share);
}

}  // namespace quantd::python
