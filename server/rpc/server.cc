#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <array>
#include <thread>

#include "common/status.h"
#include "proto/chunk_codec.h"
#include "proto/convert.h"
#include "proto/transport.h"
#include "quantd/v1/quantizer.grpc.pb.h"
#include "server/metrics/metrics.h"
#include "server/rpc/session.h"

namespace quantd::server {
namespace {

using Generated = v1::Quantizer;
using RawService = Generated::WithRawMethod_Quantize<Generated::WithRawMethod_Dequantize<
    Generated::WithRawMethod_QuantizedMatmul<Generated::Service>>>;

class Service : public RawService {
 public:
  Service(const Engine& engine, Metrics& metrics) : engine_(engine), metrics_(metrics) {}

  grpc::Status GetInfo(grpc::ServerContext* /*context*/, const v1::GetInfoRequest* /*request*/,
                       v1::GetInfoResponse* info) override {
    metrics_.CallStarted("GetInfo");
    info->set_version(QUANTD_VERSION);
    for (const auto& device : engine_.devices()) {
      v1::DeviceInfo& entry = *info->add_devices();
      entry.set_id(device->properties().id);
      entry.set_description(device->properties().description);
      entry.set_memory_limit_bytes(device->memory().limit());
      entry.set_memory_used_bytes(device->memory().used());
    }
    for (const Scheme& scheme : format::AllSchemes()) info->add_schemes(std::string(Name(scheme)));
    v1::Limits& limits = *info->mutable_limits();
    limits.set_max_message_bytes(wire::kMaxMessageBytes);
    limits.set_max_elements(kMaxElements);
    limits.set_max_rank(kMaxRank);
    limits.set_pool_bytes(engine_.options().backend.pool_bytes);
    limits.set_slot_bytes(engine_.options().backend.slot_bytes);
    limits.set_reorder_bytes(engine_.options().reorder_bytes);
    limits.set_max_queue(engine_.options().max_queue);
    metrics_.CallEnded("GetInfo", absl::StatusCode::kOk);
    return grpc::Status::OK;
  }

 private:
  const Engine& engine_;
  Metrics& metrics_;
};

template <class Request>
absl::StatusOr<std::optional<Operation>> ParseHeader(const std::string& envelope) {
  Request request;
  if (!request.ParseFromString(envelope)) return Invalid("header is not valid Protocol Buffers");
  if (!request.has_header()) return std::nullopt;
  return wire::FromProto(request.header());
}

// A streaming RPC, with the call that gRPC will fill next.
struct Port {
  Method method;
  void (Service::*request)(grpc::ServerContext*, Stream::Raw*, grpc::CompletionQueue*,
                           grpc::ServerCompletionQueue*, void*);
  std::unique_ptr<Stream> next = nullptr;
};

class GrpcServer : public Server {
 public:
  GrpcServer(Backend backend, const ServerOptions& options)
      : options_(options), engine_(std::move(backend), options.engine) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    {
      const absl::MutexLock lock(&mutex_);
      stopping_ = true;
    }
    server_->Shutdown(absl::ToChronoTime(absl::Now() + options_.drain_timeout));
    arrivals_->Shutdown();
    acceptor_.join();
    const absl::MutexLock lock(&mutex_);
    while (calls_ > 0) idle_.Wait(&mutex_);
  }

  absl::Status Listen() {
    if (!options_.metrics_listen.empty()) {
      QUANTD_ASSIGN_OR_RETURN(metrics_port_, metrics_.Listen(options_.metrics_listen));
    }
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(options_.listen, grpc::InsecureServerCredentials(), &port_);
    builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
    for (const auto& [name, value] : wire::kTransportArguments)
      builder.AddChannelArgument(name, value);
    // Otherwise a second server would share the port in silence.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Allows the clients' pings.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
    builder.RegisterService(&service_);
    arrivals_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on '", options_.listen,
                       "': the port is taken, or this is not a local HOST:PORT"));
    }
    server_->GetHealthCheckService()->SetServingStatus(Generated::service_full_name(), true);
    for (Port& port : ports_) Await(port);
    acceptor_ = std::thread([this] { Accept(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }
  int metrics_port() const override { return metrics_port_; }
  const Engine& engine() const override { return engine_; }

 private:
  void Await(Port& port) {
    const absl::MutexLock lock(&mutex_);
    if (stopping_) return;
    port.next = std::make_unique<Stream>();
    (service_.*port.request)(port.next->context(), port.next->raw(), port.next->queue(),
                             arrivals_.get(), &port);
  }

  // Gives each call a thread.
  void Accept() {
    void* tag = nullptr;
    bool ok = false;
    while (arrivals_->Next(&tag, &ok)) {
      Port& port = *static_cast<Port*>(tag);
      if (ok) Spawn(port.method, std::move(port.next));
      Await(port);
    }
  }

  void Spawn(const Method& method, std::unique_ptr<Stream> owned) {
    {
      const absl::MutexLock lock(&mutex_);
      ++calls_;
    }
    metrics_.CallStarted(method.name);
    Stream* stream = owned.release();
    try {
      std::thread([this, &method, stream] {
        End(method, stream, ServeCall(method, *stream, engine_, metrics_));
      }).detach();
    } catch (const std::system_error&) {
      End(method, stream, absl::ResourceExhaustedError("the server cannot start another thread"));
    }
  }

  // Deletes the stream.
  void End(const Method& method, Stream* stream, const absl::Status& status) {
    if (absl::IsInternal(status)) spdlog::error("{} failed: {}", method.name, status.ToString());
    metrics_.CallEnded(method.name, std::unique_ptr<Stream>(stream)->Finish(status));
    const absl::MutexLock lock(&mutex_);
    if (--calls_ == 0) idle_.SignalAll();
  }

  ServerOptions options_;
  Engine engine_;
  Metrics metrics_{engine_};
  Service service_{engine_, metrics_};
  std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::unique_ptr<grpc::Server> server_;
  std::array<Port, 3> ports_ = {
      {{{"Quantize", ParseHeader<v1::QuantizeRequest>}, &Service::RequestQuantize},
       {{"Dequantize", ParseHeader<v1::DequantizeRequest>}, &Service::RequestDequantize},
       {{"QuantizedMatmul", ParseHeader<v1::MatmulRequest>}, &Service::RequestQuantizedMatmul}}};
  std::thread acceptor_;
  int port_ = 0;
  int metrics_port_ = 0;

  absl::Mutex mutex_;
  absl::CondVar idle_;
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Backend backend,
                                                      const ServerOptions& options) {
  auto server = std::make_unique<GrpcServer>(std::move(backend), options);
  QUANTD_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace quantd::server
