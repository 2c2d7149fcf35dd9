#include "server/rpc/server.h"

#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/resource.h>

#include <future>
#include <list>
#include <thread>

#include "common/mutex.h"
#include "common/status.h"
#include "proto/chunk_codec.h"
#include "proto/transport.h"
#include "server/backend/host_memory.h"
#include "server/metrics/http.h"
#include "server/rpc/call.h"
#include "server/rpc/certificates.h"
#include "server/rpc/entrance.h"
#include "server/rpc/log.h"
#include "server/rpc/service.h"
#include "server/rpc/share_socket.h"
#include "server/rpc/upkeep.h"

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
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  // Allows the clients' pings.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  // Both close a connection to new calls only.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, milliseconds(options.idle_timeout));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             milliseconds(options.max_connection_age));
}

// Half of these are for gRPC's connections, an eighth for shared memory and a sixteenth for HTTP.
int64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::clamp<rlim_t>(limit.rlim_cur, 32, INT_MAX));
}

class GrpcServer : public Server {
 public:
  explicit GrpcServer(ServerOptions options)
      : options_(std::move(options)),
        entrance_(std::min(options_.max_connections, descriptors_ / 2)) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    GoUnready();
    if (acceptor_.joinable()) absl::SleepFor(options_.shutdown_delay);
    {
      const Lock lock(mutex_);
      draining_ = true;
    }
    entrance_.Close();
    admission_->WakeAll();
    auto stopped = std::async(std::launch::async, [this] {
      server_->Shutdown(absl::ToChronoTime(absl::Now() + options_.drain_timeout));
    });
    // Health watches never end by themselves, and an idle client does not answer the GOAWAY.
    admission_->WaitUntilEmpty(After(Clock::now(), options_.drain_timeout));
    if (stopped.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      grpc_server_cancel_all_calls(server_->c_server());
    }
    // gRPC would wait for its writes to a frozen client, and for handshakes that never come.
    stopped.wait_for(std::chrono::seconds(1));
    entrance_.door().HangUpAll();
    stopped.get();
    arrivals_->Shutdown();
    acceptor_.joinable() ? acceptor_.join() : Accept();
    admission_->WaitUntilEmpty();
  }

  absl::Status Start(Backend backend) {
    const SecurityOptions& security = options_.security;
    QUANTD_ASSIGN_OR_RETURN(tokens_, Tokens::Load(security.token_file));
    QUANTD_ASSIGN_OR_RETURN(certificates_, Certificates::Load({security.tls_cert, security.tls_key,
                                                               security.tls_client_ca}));
    // Input that waits for device memory lies in gRPC's buffers.
    EngineOptions engine = options_.engine;
    engine.earnest_bytes = std::min(engine.reorder_bytes, options_.buffer_bytes) / 4;
    QUANTD_ASSIGN_OR_RETURN(engine_,
                            Engine::Create(std::move(backend), engine,
                                           [this](const absl::Status& why) { OnLoss(why); }));
    metrics_ = std::make_unique<Metrics>(*engine_);
    for (const auto& rpc : wire::StreamingRpcs()) metrics_->Expect(std::string(rpc.name));
    admission_ =
        std::make_unique<Admission>(*tokens_, entrance_.door(), *metrics_, options_.max_calls);
    service_ = std::make_unique<Service>(*engine_, options_, *admission_);
    StartUpkeep();
    if (!options_.metrics_listen.empty()) {
      QUANTD_ASSIGN_OR_RETURN(
          http_,
          HttpEndpoint::Listen(options_.metrics_listen, std::min<int64_t>(descriptors_ / 16, 256),
                               {.metrics = [this] { return metrics_->Text(Surroundings()); },
                                .live = [this] { return Live(); },
                                .ready = [this] { return Ready(); }}));
    }
    QUANTD_RETURN_IF_ERROR(Listen());
    server_->GetHealthCheckService()->SetServingStatus(v1::Quantizer::service_full_name(), true);
    for (const auto& rpc : wire::StreamingRpcs()) Await(listeners_.emplace_back(Listener{rpc}));
    QUANTD_RETURN_IF_ERROR(entrance_.door().Start());
    ready_ = true;
    acceptor_ = std::thread([this] { Accept(); });
    return absl::OkStatus();
  }

  int port() const override { return entrance_.port(); }
  int metrics_port() const override { return http_ != nullptr ? http_->port() : 0; }
  int64_t max_connections() const override { return entrance_.max_connections(); }
  const Engine& engine() const override { return *engine_; }

 private:
  absl::Status Listen() {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    if (!options_.listen.empty()) {
      QUANTD_ASSIGN_OR_RETURN(const auto credentials, certificates_ != nullptr
                                                          ? certificates_->Credentials()
                                                          : grpc::InsecureServerCredentials());
      QUANTD_RETURN_IF_ERROR(entrance_.ListenTcp(options_.listen, credentials, builder));
    }
    if (!options_.unix_socket.empty()) {
      QUANTD_RETURN_IF_ERROR(entrance_.ListenLocally(options_.unix_socket, builder));
    }
    if (options_.engine.shared_memory_bytes > 0 || options_.engine.shared_allocations > 0) {
      QUANTD_ASSIGN_OR_RETURN(sharing_,
                              ShareSocket::Listen(options_.unix_socket + kSharedMemorySuffix,
                                                  engine_->regions(), *tokens_, descriptors_ / 8));
    }
    SetLimits(options_, builder);
    builder.RegisterService(service_.get());
    arrivals_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ != nullptr) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("cannot listen on '", options_.listen, "'"));
  }

  void StartUpkeep() {
    const absl::Duration interval = options_.security.reload_interval;
    if (!options_.security.token_file.empty()) {
      reloads_.emplace_back("tokens", interval, [this] { return tokens_->Reload(); });
    }
    if (certificates_ != nullptr) {
      reloads_.emplace_back("tls", interval, [this] { return certificates_->Reload(); });
    }
    watchdog_.emplace("devices", options_.device_timeout / 8, [this] {
      for (const auto& device : engine_->devices()) device->CheckForHang(options_.device_timeout);
      return absl::OkStatus();
    });
  }

  absl::Status Live() const {
    if (engine_->in_service()) return absl::OkStatus();
    return absl::UnavailableError("every device is out of service");
  }

  absl::Status Ready() {
    if (!ready_) return absl::UnavailableError("starting or stopping");
    if (!entrance_.door().admits()) {
      return absl::UnavailableError("no room for another connection (--max_connections)");
    }
    return certificates_ != nullptr ? certificates_->CheckDates() : absl::OkStatus();
  }

  Metrics::Surroundings Surroundings() {
    const Door::Stats door = entrance_.door().stats();
    Metrics::Surroundings around{door.open, max_connections(), door.turned_away,
                                 admission_->displaced(), DroppedLogLines()};
    for (const Upkeep& reload : reloads_) around.reloads[reload.name()] = reload.succeeded();
    if (certificates_ != nullptr) around.certificate_expiry = certificates_->expiry();
    return around;
  }

  void OnLoss(const absl::Status& why) {
    Log(Level::kError, why.message());
    if (!engine_->in_service()) GoUnready();
    admission_->WakeAll();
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
    const Admission::Ticket ticket =
        admission_->Enter(std::string(rpc), *stream->context(), stream->waker());
    try {
      std::thread(&GrpcServer::Serve, this, rpc, stream, ticket, ticket.verdict).detach();
    } catch (const std::system_error&) {
      Serve(rpc, stream, ticket,
            absl::ResourceExhaustedError("the server cannot start another thread"));
    }
  }

  // Deletes the stream.
  void Serve(wire::Rpc rpc, Stream* stream, Admission::Ticket ticket, absl::Status status) {
    const Call::Host host{*engine_, *metrics_, options_, draining_};
    Call call(host, rpc, *stream, ticket);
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

  const int64_t descriptors_ = DescriptorLimit();
  Entrance entrance_;
  std::unique_ptr<Tokens> tokens_;
  std::unique_ptr<Certificates> certificates_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<ShareSocket> sharing_;
  std::unique_ptr<Admission> admission_;
  std::list<Upkeep> reloads_;
  std::unique_ptr<HttpEndpoint> http_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Upkeep> watchdog_;
  std::list<Listener> listeners_;
  std::thread acceptor_;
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
  if (options.engine.shared_allocations > 0 && options.unix_socket.empty()) {
    return Invalid("--share_device_memory needs --unix_socket");
  }
  if (options.max_calls < 1) return Invalid("--max_calls must not be 0");
  if (options.max_connections < 1) return Invalid("--max_connections must not be 0");
  if (options.buffer_bytes < int64_t{2} * wire::kMaxMessageBytes) {
    return Invalid("--buffer_mib is ", options.buffer_bytes >> 20, "; it must be at least ",
                   wire::kMaxMessageBytes >> 19);
  }
  for (const auto& [flag, time] : {std::pair{"idle_timeout", options.idle_timeout},
                                   {"stall_timeout", options.stall_timeout},
                                   {"device_timeout", options.device_timeout},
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
