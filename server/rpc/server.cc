#include "server/rpc/server.h"

#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>

#include <future>
#include <list>
#include <thread>

#include "common/files.h"
#include "common/mutex.h"
#include "common/status.h"
#include "proto/chunk_codec.h"
#include "proto/transport.h"
#include "server/backend/host_memory.h"
#include "server/metrics/http.h"
#include "server/rpc/call.h"
#include "server/rpc/log.h"
#include "server/rpc/service.h"
#include "server/rpc/share_socket.h"

namespace quantd::server {
namespace {

// A streaming RPC, with the call that gRPC will fill next.
struct Listener {
  wire::StreamingRpc rpc;
  std::unique_ptr<Stream> next = nullptr;
};

void SetLimits(const ServerOptions& options, grpc::ServerBuilder& builder) {
  const auto milliseconds = [](absl::Duration time) {
    return static_cast<int>(std::min<int64_t>(absl::ToInt64Milliseconds(time), INT_MAX));
  };
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(options.buffer_bytes));
  for (const auto& [name, value] : wire::kTransportArguments) {
    builder.AddChannelArgument(name, value);
  }
  // Otherwise a second server would share the port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Allows the clients' pings.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  // Both close a connection to new calls only.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, milliseconds(options.idle_timeout));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             milliseconds(options.max_connection_age));
}

absl::Status OpenToGroup(const std::string& socket) {
  return chmod(socket.c_str(), 0660) == 0 ? absl::OkStatus() : FileError("set the mode of", socket);
}

class GrpcServer : public Server {
 public:
  explicit GrpcServer(ServerOptions options) : options_(std::move(options)) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    GoUnready();
    if (acceptor_.joinable()) absl::SleepFor(options_.shutdown_delay);
    {
      const Lock lock(mutex_);
      draining_ = true;
    }
    auto stopped = std::async(std::launch::async, [this] {
      server_->Shutdown(absl::ToChronoTime(absl::Now() + options_.drain_timeout));
    });
    // Health watches never end by themselves, and an idle client does not answer the GOAWAY.
    admission_->WaitUntilEmpty();
    if (stopped.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      grpc_server_cancel_all_calls(server_->c_server());
    }
    stopped.get();
    arrivals_->Shutdown();
    acceptor_.joinable() ? acceptor_.join() : Accept();
    admission_->WaitUntilEmpty();
  }

  absl::Status Start(Backend backend) {
    QUANTD_ASSIGN_OR_RETURN(tokens_, Tokens::Load(options_.security));
    QUANTD_ASSIGN_OR_RETURN(engine_,
                            Engine::Create(std::move(backend), options_.engine,
                                           [this](const absl::Status& why) { OnLoss(why); }));
    metrics_ = std::make_unique<Metrics>(*engine_);
    for (const auto& rpc : wire::StreamingRpcs()) metrics_->Expect(std::string(rpc.name));
    admission_ = std::make_unique<Admission>(*tokens_, *metrics_, options_.max_calls);
    service_ = std::make_unique<Service>(*engine_, options_, *admission_);
    if (!options_.metrics_listen.empty()) {
      QUANTD_ASSIGN_OR_RETURN(
          http_, HttpEndpoint::Listen(options_.metrics_listen,
                                      {.metrics = [this] { return metrics_->Text(); },
                                       .live = [this] { return engine_->in_service(); },
                                       .ready = [this] { return ready_.load(); }}));
    }
    QUANTD_RETURN_IF_ERROR(Listen());
    QUANTD_RETURN_IF_ERROR(ListenLocally());
    server_->GetHealthCheckService()->SetServingStatus(v1::Quantizer::service_full_name(), true);
    ready_ = true;
    for (const auto& rpc : wire::StreamingRpcs()) Await(listeners_.emplace_back(Listener{rpc}));
    acceptor_ = std::thread([this] { Accept(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }
  int metrics_port() const override { return http_ != nullptr ? http_->port() : 0; }
  const Engine& engine() const override { return *engine_; }

 private:
  absl::Status Listen() {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    QUANTD_ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(options_.security));
    if (!options_.listen.empty()) builder.AddListeningPort(options_.listen, credentials, &port_);
    if (!options_.unix_socket.empty()) {
      // gRPC would take the path from a server that is still using it.
      QUANTD_RETURN_IF_ERROR(ListenLocal(options_.unix_socket).status());
      builder.AddListeningPort("unix:" + options_.unix_socket, grpc::InsecureServerCredentials());
    }
    SetLimits(options_, builder);
    builder.RegisterService(service_.get());
    arrivals_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ != nullptr) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("cannot listen on '", options_.listen,
                     "': the port is taken, or this is not a local HOST:PORT"));
  }

  absl::Status ListenLocally() {
    if (options_.unix_socket.empty()) return absl::OkStatus();
    QUANTD_RETURN_IF_ERROR(OpenToGroup(options_.unix_socket));
    if (options_.engine.shared_memory_bytes == 0) return absl::OkStatus();
    const std::string path = options_.unix_socket + kSharedMemorySuffix;
    QUANTD_ASSIGN_OR_RETURN(sharing_, ShareSocket::Listen(path, engine_->regions(), *tokens_));
    return OpenToGroup(path);
  }

  void OnLoss(const absl::Status& why) {
    Log(Level::kError, why.message());
    if (!engine_->in_service()) GoUnready();
  }

  void GoUnready() {
    const Lock lock(mutex_);
    if (ready_.exchange(false)) server_->GetHealthCheckService()->Shutdown();
  }

  void Await(Listener& listener) {
    const Lock lock(mutex_);
    if (draining_) return;
    listener.next = std::make_unique<Stream>();
    service_->Await(listener.rpc, *listener.next, *arrivals_, &listener);
  }

  // Gives each call a thread.
  void Accept() {
    void* tag = nullptr;
    bool ok = false;
    while (arrivals_->Next(&tag, &ok)) {
      Listener& listener = *static_cast<Listener*>(tag);
      if (ok) Spawn(listener.rpc.name, listener.next.release());
      Await(listener);
    }
  }

  void Spawn(wire::Rpc rpc, Stream* stream) {
    const Admission::Ticket ticket = admission_->Enter(std::string(rpc), *stream->context());
    try {
      std::thread(&GrpcServer::Serve, this, rpc, stream, ticket, ticket.verdict).detach();
    } catch (const std::system_error&) {
      Serve(rpc, stream, ticket,
            absl::ResourceExhaustedError("the server cannot start another thread"));
    }
  }

  // Deletes the stream.
  void Serve(wire::Rpc rpc, Stream* stream, const Admission::Ticket& ticket, absl::Status status) {
    const Call::Host host{*engine_, *metrics_, options_, draining_};
    Call call(host, rpc, *stream);
    if (status.ok()) status = call.Serve();
    const absl::StatusCode seen = call.Finish(status);
    delete stream;
    admission_->Leave(ticket, status, seen, call.operations());
  }

  const ServerOptions options_;
  // Orders the changes of the two flags against what is done on their word.
  Mutex mutex_;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> draining_ = false;

  std::unique_ptr<Tokens> tokens_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<HttpEndpoint> http_;
  std::unique_ptr<ShareSocket> sharing_;
  std::unique_ptr<Admission> admission_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::unique_ptr<grpc::Server> server_;
  std::list<Listener> listeners_;
  std::thread acceptor_;
  int port_ = 0;
};

}  // namespace

absl::Status Server::Check(const ServerOptions& options) {
  QUANTD_RETURN_IF_ERROR(Engine::Check(options.engine, HostMemoryBytes()));
  if (options.listen.empty() && options.unix_socket.empty()) {
    return Invalid("--listen and --unix_socket are both empty");
  }
  if (options.engine.shared_memory_bytes > 0 && options.unix_socket.empty()) {
    return Invalid("--shared_memory_mib needs --unix_socket");
  }
  if (options.max_calls < 1) return Invalid("--max_calls must not be 0");
  if (options.buffer_bytes < int64_t{2} * wire::kMaxMessageBytes) {
    return Invalid("--buffer_mib is ", options.buffer_bytes >> 20, "; it must be at least ",
                   wire::kMaxMessageBytes >> 19);
  }
  for (const auto& [flag, time] : {std::pair{"idle_timeout", options.idle_timeout},
                                   {"stall_timeout", options.stall_timeout},
                                   {"max_connection_age", options.max_connection_age},
                                   {"reload_interval", options.security.reload_interval}}) {
    if (time < absl::Milliseconds(1)) return Invalid("--", flag, " must be 1ms or more, or inf");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Backend backend,
                                                      const ServerOptions& options) {
  QUANTD_RETURN_IF_ERROR(Check(options));
  auto server = std::make_unique<GrpcServer>(options);
  QUANTD_RETURN_IF_ERROR(server->Start(std::move(backend)));
  return server;
}

}  // namespace quantd::server
