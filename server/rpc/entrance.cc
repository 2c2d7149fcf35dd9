#include "server/rpc/entrance.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/status.h"

#if __has_include(<grpcpp/passive_listener.h>)
#include <grpcpp/passive_listener.h>
#endif

namespace quantd::server {
namespace {

using Credentials = std::shared_ptr<grpc::ServerCredentials>;

#if __has_include(<grpcpp/passive_listener.h>)
// Releases that have this abort in the other when a peer has already gone.
Door::Serve HandOver(const Credentials& credentials, grpc::ServerBuilder& builder) {
  const auto passive = std::make_shared<std::unique_ptr<grpc::experimental::PassiveListener>>();
  builder.experimental().AddPassiveListener(credentials, *passive);
  return [passive](Descriptor connection, int /*listener*/) {
    if ((*passive)->AcceptConnectedFd(connection.get()).ok()) connection.Release();
  };
}
#else
Door::Serve HandOver(const Credentials& credentials, grpc::ServerBuilder& builder) {
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<Acceptor> acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  return [acceptor](Descriptor connection, int listener) {
    Acceptor::NewConnectionParameters parameters{listener, connection.Release(), {}};
    acceptor->HandleNewConnection(&parameters);
  };
}
#endif

}  // namespace

absl::Status Entrance::ListenTcp(const std::string& address, const Credentials& credentials,
                                 grpc::ServerBuilder& builder) {
  if (absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:")) {
    builder.AddListeningPort(address, credentials);
    return absl::OkStatus();
  }
  // In gRPC's way, 0.0.0.0 stands for both families.
  absl::string_view plain = absl::StripPrefix(address, "dns:///");
  if (absl::StartsWith(plain, "0.0.0.0:")) plain.remove_prefix(plain.find(':'));
  absl::StatusOr<Listening> listening = server::ListenTcp(std::string(plain));
  QUANTD_RETURN_IF_ERROR(Annotate(listening.status(), "cannot listen on '" + address + "'"));
  port_ = listening->port;
  const Door::Serve serve = HandOver(credentials, builder);
  for (Descriptor& socket : listening->sockets) door_.Add(std::move(socket), serve);
  return absl::OkStatus();
}

absl::Status Entrance::ListenLocally(const std::string& path, grpc::ServerBuilder& builder) {
  QUANTD_ASSIGN_OR_RETURN(Descriptor socket, ListenLocal(path, SOCK_STREAM));
  socket_path_ = path;
  door_.Add(std::move(socket), HandOver(grpc::InsecureServerCredentials(), builder));
  return absl::OkStatus();
}

void Entrance::Close() {
  if (!socket_path_.empty()) unlink(std::exchange(socket_path_, "").c_str());
  door_.Close();
}

}  // namespace quantd::server
