// Puts a Node behind gRPC. The daemon accepts connections itself, because gRPC does not tell who is on a Unix socket.

#include "daemon/rpc/server.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security_constants.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/unix_socket.h"
#include "daemon/cluster/background_tasks.h"
#include "daemon/node/recording/files.h"
#include "daemon/rpc/grpc_internals.h"
#include "daemon/rpc/grpc_links.h"
#include "daemon/rpc/listener.h"
#include "proto/control.grpc.pb.h"

namespace ndtrace {
namespace {

constexpr int kAcceptRetryMs = 100;
// For what has arrived on one socket and is not yet parsed. Past it, gRPC closes connections.
constexpr size_t kSocketMemoryBytes = size_t{512} << 20;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), absl::StrCat(status.message())};
}

// Learns who makes each call, and bounds the calls that one user has in progress.
class CallLimiter {
 public:
  explicit CallLimiter(size_t limit) : limit_(limit) {}

  // For a call over a Unix socket.
  grpc::Status Serve(grpc::ServerContext* context, const std::function<absl::Status(const PeerCredentials&)>& handle) {
    const std::optional<int> socket = CallerSocket(*context);
    if (!socket) return {grpc::UNAUTHENTICATED, "cannot tell who is calling"};
    const absl::StatusOr<PeerCredentials> peer = ReadPeerCredentials(*socket);
    return ToGrpc(peer.ok() ? Admit(peer->uid, [&] { return handle(*peer); }) : peer.status());
  }

  absl::Status Admit(uid_t uid, const std::function<absl::Status()>& handle) {
    if (const absl::MutexLock lock(&mutex_); calls_[uid] < limit_) {
      ++calls_[uid];
    } else {
      return absl::ResourceExhaustedError("you have too many calls in progress; try again later");
    }
    absl::Status status = handle();
    const absl::MutexLock lock(&mutex_);
    --calls_[uid];
    return status;
  }

 private:
  const size_t limit_;
  absl::Mutex mutex_;
  std::map<uid_t, size_t> calls_ ABSL_GUARDED_BY(mutex_);
};

// A message can take up 50 times its size once it is parsed, so only a few of a user's large ones are parsed at once.
class IngestService final : public UnparsedIngestService {
 public:
  IngestService(const Ingest& ingest, const ServerOptions& options) : ingest_(ingest), limiter_(options.max_agents) {}

 private:
  static constexpr size_t kLargeBytes = 16 << 10;
  struct ParseSlots {
    ParseSlots() { sem_init(&free, 0, 4); }
    sem_t free{};  // GCC 12's counting_semaphore can miss a release (GCC bug 104928).
  };

  grpc::Status Stream(grpc::ServerContext* context, Wire* wire) override {
    return limiter_.Serve(context, [&](const PeerCredentials& peer) -> absl::Status {
      AgentStream stream{.uid = peer.uid, .pid = peer.pid};
      const absl::Cleanup close = [&] { ingest_.Close(stream); };
      ParseSlots& slots = SlotsOf(peer.uid);
      for (grpc::ByteBuffer bytes; wire->Read(&bytes);) {
        NDT_ASSIGN_OR_RETURN(const std::optional<pb::Directive> directive, Receive(stream, bytes, slots));
        // If this fails, batches that have arrived are still read.
        if (directive) wire->Write(*directive);
      }
      return absl::OkStatus();
    });
  }

  ParseSlots& SlotsOf(uid_t uid) {
    const absl::MutexLock lock(&mutex_);
    return slots_[uid];
  }

  absl::StatusOr<std::optional<pb::Directive>> Receive(AgentStream& stream, grpc::ByteBuffer& bytes,
                                                       ParseSlots& slots) {
    const bool large = bytes.Length() > kLargeBytes;
    while (large && sem_wait(&slots.free) != 0) continue;
    const absl::Cleanup release = [&] {
      if (large) sem_post(&slots.free);
    };
    pb::Batch batch;
    if (!grpc::SerializationTraits<pb::Batch>::Deserialize(&bytes, &batch).ok()) {
      return absl::InvalidArgumentError("the message is no batch");
    }
    return ingest_.Receive(stream, batch);
  }

  const Ingest& ingest_;
  CallLimiter limiter_;
  absl::Mutex mutex_;
  std::map<uid_t, ParseSlots> slots_ ABSL_GUARDED_BY(mutex_);
};

ChunkSink SinkInto(grpc::ServerWriter<pb::FetchChunk>* wire) {
  return [wire](pb::FetchChunk& chunk) { return wire->Write(chunk); };
}

class ControlService final : public pb::Control::Service {
 public:
  ControlService(const Responder& local, const ServerOptions& options)
      : local_(local), options_(options), limiter_(options.max_clients) {}

  grpc::Status Jobs(grpc::ServerContext* context, const pb::JobsRequest* request, pb::JobsReply* reply) override {
    return Serve(context, &Coordinator::Jobs, *request, *reply);
  }

  grpc::Status History(grpc::ServerContext* context, const pb::HistoryRequest* request,
                       pb::HistoryReply* reply) override {
    return Serve(context, &Coordinator::JobHistory, *request, *reply);
  }

  grpc::Status Health(grpc::ServerContext* context, const pb::HistoryRequest* request,
                      pb::HealthReply* reply) override {
    return Serve(context, &Coordinator::Health, *request, *reply);
  }

  grpc::Status Check(grpc::ServerContext* context, const pb::JobsRequest* request, pb::CheckReply* reply) override {
    return Serve(context, &Coordinator::Check, *request, *reply);
  }

  grpc::Status Status(grpc::ServerContext* context, const pb::JobSelector* job, pb::StatusReply* reply) override {
    return Serve(context, &Coordinator::Status, *job, *reply);
  }

  grpc::Status Start(grpc::ServerContext* context, const pb::StartRequest* request, pb::StartReply* reply) override {
    return Serve(context, &Coordinator::Start, *request, *reply);
  }

  grpc::Status Stop(grpc::ServerContext* context, const pb::JobSelector* job, pb::StopReply* reply) override {
    return Serve(context, &Coordinator::Stop, *job, *reply);
  }

  grpc::Status Snapshot(grpc::ServerContext* context, const pb::JobSelector* job, pb::SnapshotReply* reply) override {
    return Serve(context, &Coordinator::Snapshot, *job, *reply);
  }

  grpc::Status Fetch(grpc::ServerContext* context, const pb::FetchRequest* request,
                     grpc::ServerWriter<pb::FetchChunk>* wire) override {
    return limiter_.Serve(
        context, [&](const PeerCredentials& peer) { return CoordinatorFor(peer).Fetch(*request, SinkInto(wire)); });
  }

 private:
  Coordinator CoordinatorFor(const PeerCredentials& peer) const {
    const bool in_group = options_.admin_group && std::ranges::count(peer.groups, *options_.admin_group) > 0;
    const Caller caller{.uid = peer.uid, .admin = peer.uid == 0 || in_group};
    return {local_, options_.peers, MakeGrpcLinks(options_.peers), caller};
  }

  template <typename Request, typename Reply>
  grpc::Status Serve(grpc::ServerContext* context, absl::StatusOr<Reply> (Coordinator::*method)(const Request&),
                     const Request& request, Reply& reply) {
    return limiter_.Serve(context, [&](const PeerCredentials& peer) -> absl::Status {
      NDT_ASSIGN_OR_RETURN(reply, (CoordinatorFor(peer).*method)(request));
      return absl::OkStatus();
    });
  }

  const Responder& local_;
  const ServerOptions& options_;
  CallLimiter limiter_;
};

class PeerService final : public pb::Peer::Service {
 public:
  PeerService(const Responder& local, const ServerOptions& options)
      : local_(local), options_(options.peers), limiter_(options.max_clients) {}

  grpc::Status Ask(grpc::ServerContext* context, const pb::PeerRequest* request, pb::PeerReply* reply) override {
    return Serve(*context, *request, [&](const Caller& caller) {
      pb::PeerRequest own = *request;
      const bool relays = !own.relay().calls().empty();
      pb::PeerRequest& call = relays ? *own.mutable_relay()->mutable_calls(0)->mutable_request() : own;
      if (call.start().has_clock() && call.start().clock().address().empty()) {
        call.mutable_start()->mutable_clock()->set_address(CallerAddress(*context));
      }
      if (call.has_check() && call.check().address().empty())
        call.mutable_check()->set_address(CallerAddress(*context));
      *reply = AnswerPeer(local_, options_, MakeGrpcLinks(options_), caller, own);
      return absl::OkStatus();
    });
  }

  grpc::Status Fetch(grpc::ServerContext* context, const pb::PeerRequest* request,
                     grpc::ServerWriter<pb::FetchChunk>* wire) override {
    return Serve(*context, *request,
                 [&](const Caller& caller) { return local_.SendPart(caller, request->fetch(), SinkInto(wire)); });
  }

 private:
  grpc::Status Serve(const grpc::ServerContext& context, const pb::PeerRequest& request,
                     const std::function<absl::Status(const Caller&)>& handle) {
    // A site's authority signs other certificates too.
    if (options_.certificates &&
        std::ranges::count(context.auth_context()->FindPropertyValues(GRPC_X509_SAN_PROPERTY_NAME),
                           grpc::string_ref(kPeerCertificateName)) == 0) {
      return {grpc::UNAUTHENTICATED, absl::StrCat("the certificate lacks the name ", kPeerCertificateName)};
    }
    const Caller caller{.uid = request.uid(), .admin = request.admin() && options_.admins};
    return ToGrpc(limiter_.Admit(caller.uid, [&] { return handle(caller); }));
  }

  const Responder& local_;
  const PeerOptions& options_;
  CallLimiter limiter_;
};

// Each socket has its own server, so that agents cannot reach the control service. The result is null if `port` is
// given and cannot be listened on.
std::unique_ptr<grpc::Server> BuildGrpcServer(grpc::Service& service, const PeerOptions& port = {}) {
  grpc::ServerBuilder builder;
  builder.RegisterService(&service);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kSocketMemoryBytes));
  builder.SetMaxReceiveMessageSize(kMaxAgentMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4);
  // A small compressed message could unpack to any size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  // Callers ping while they wait.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  if (!port.listen) return builder.BuildAndStart();

  // A coordinator that is cut off would hold its connection, and the thread of a fetch, for hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 120'000);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
  if (port.certificates) {
    grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    tls.pem_root_certs = port.certificates->authority;
    tls.pem_key_cert_pairs = {{port.certificates->key, port.certificates->certificate}};
    credentials = grpc::SslServerCredentials(tls);
  }
  builder.AddListeningPort(port.listen->ToString(), credentials);
  return builder.BuildAndStart();
}

class GrpcServer final : public Server {
 public:
  GrpcServer(Node& node, ServerOptions options, Listener agents, Listener clients)
      : node_(node),
        options_(std::move(options)),
        responder_(node, options_.probes),
        ingest_(node.ingest, options_),
        control_(responder_, options_),
        peer_(responder_, options_),
        port_(options_.peers.listen ? BuildGrpcServer(peer_, options_.peers) : nullptr),
        endpoints_{{{std::move(agents), BuildGrpcServer(ingest_)}, {std::move(clients), BuildGrpcServer(control_)}}},
        acceptor_([this] { AcceptAll(); }),
        tasks_(std::in_place, node, [this](const Caller& caller) {
          return Coordinator(responder_, options_.peers, MakeGrpcLinks(options_.peers), caller);
        }) {}

  ~GrpcServer() override {
    unlink(ControlSocket(options_.runtime_dir).c_str());
    unlink(AgentSocket(options_.runtime_dir).c_str());
    eventfd_write(stop_.get(), 1);
    acceptor_.join();
    tasks_.reset();
    if (port_) port_->Shutdown(std::chrono::system_clock::now());
    for (UnixEndpoint& endpoint : endpoints_) endpoint.server->Shutdown(std::chrono::system_clock::now());
    SaveDueManifests(node_.jobs, HostTime{INT64_MAX});
  }

  HostTime ticked_at() const override { return tasks_->ticked_at(); }
  bool has_port() const { return port_ != nullptr; }

 private:
  struct UnixEndpoint {
    Listener listener;
    std::unique_ptr<grpc::Server> server;
  };

  void AcceptAll() {
    std::array<pollfd, 3> events = {
        {{endpoints_[0].listener.fd(), POLLIN}, {endpoints_[1].listener.fd(), POLLIN}, {stop_.get(), POLLIN}}};
    while (events.back().revents == 0) {
      poll(events.data(), events.size(), -1);
      for (UnixEndpoint& endpoint : endpoints_) {
        absl::StatusOr<Fd> connection = endpoint.listener.Accept();
        // Out of descriptors, the socket stays readable.
        if (!connection.ok()) poll(&events.back(), 1, kAcceptRetryMs);
        if (connection.ok() && connection->valid()) {
          grpc::AddInsecureChannelFromFd(endpoint.server.get(), connection->Release());
        }
      }
    }
  }

  Node& node_;
  const ServerOptions options_;
  const Responder responder_;
  IngestService ingest_;
  ControlService control_;
  PeerService peer_;
  std::unique_ptr<grpc::Server> port_;
  std::array<UnixEndpoint, 2> endpoints_;
  const Fd stop_{eventfd(0, EFD_CLOEXEC)};
  std::thread acceptor_;
  std::optional<BackgroundTasks> tasks_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Node& node, const ServerOptions& options) {
  // Never undone: after a large write, gRPC 1.51's last shutdown waits 10 s for its backup poller.
  grpc_init();
  // The folder outlasts the daemon, since containers have it mounted.
  const std::filesystem::path agent_folder = AgentSocket(options.runtime_dir).parent_path();
  NDT_RETURN_IF_ERROR(MakeFolders(agent_folder));
  if (chmod(agent_folder.c_str(), 0755) != 0) return absl::ErrnoToStatus(errno, agent_folder.string());
  NDT_ASSIGN_OR_RETURN(Listener agents, Listener::Create(AgentSocket(options.runtime_dir), options.max_agents));
  NDT_ASSIGN_OR_RETURN(Listener clients, Listener::Create(ControlSocket(options.runtime_dir), options.max_clients));
  auto server = std::make_unique<GrpcServer>(node, options, std::move(agents), std::move(clients));
  if (options.peers.listen && !server->has_port()) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", options.peers.listen->ToString(),
                                               "; give --peer-listen an address of this host and a free port"));
  }
  return server;
}

}  // namespace ndtrace
