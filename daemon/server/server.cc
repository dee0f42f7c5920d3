// Puts a Host behind gRPC. The daemon accepts connections itself, because gRPC does not tell who is on a Unix socket.

#include "daemon/server/server.h"

#include <fcntl.h>
#include <grpc/grpc.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/unix_socket.h"
#include "daemon/server/host.h"
#include "daemon/server/listener.h"
#include "proto/control.grpc.pb.h"
#include "proto/ingest.grpc.pb.h"

namespace ndtrace {
namespace {

constexpr int kTickMs = 100;
constexpr uint64_t kChunkBytes = uint64_t{1} << 20;

// Learns who makes each call, and bounds the calls that one user has in progress.
class Gate {
 public:
  explicit Gate(size_t limit) : limit_(limit) {}

  grpc::Status Serve(grpc::ServerContext* context, const std::function<absl::Status(const PeerCredentials&)>& handle) {
    const absl::Status status = Admit(context->peer(), handle);
    return {static_cast<grpc::StatusCode>(status.code()), absl::StrCat(status.message())};
  }

 private:
  absl::Status Admit(const std::string& address, const std::function<absl::Status(const PeerCredentials&)>& handle) {
    // gRPC 1.51 names such a peer "fd:N", and keeps N open while any call on it lives.
    int socket = -1;
    if (!absl::SimpleAtoi(absl::StripPrefix(address, "fd:"), &socket)) {
      return absl::UnauthenticatedError("cannot tell who is calling");
    }
    NDT_ASSIGN_OR_RETURN(const PeerCredentials peer, ReadPeerCredentials(socket));
    std::unique_lock lock(mutex_);
    size_t& calls = calls_[peer.uid];
    if (calls == limit_) return absl::ResourceExhaustedError("you have too many calls in progress; try again later");
    ++calls;
    lock.unlock();
    absl::Status status = handle(peer);
    lock.lock();
    --calls;
    return status;
  }

  const size_t limit_;
  std::mutex mutex_;
  std::map<uid_t, size_t> calls_;
};

class IngestService final : public pb::Ingest::Service {
 public:
  IngestService(Host& host, const ServerOptions& options) : host_(host), gate_(options.max_agents) {}

  grpc::Status Stream(grpc::ServerContext* context, grpc::ServerReaderWriter<pb::Directive, pb::Batch>* wire) override {
    return gate_.Serve(context, [&](const PeerCredentials& peer) -> absl::Status {
      AgentStream stream{.uid = peer.uid, .pid = peer.pid};
      const absl::Cleanup close = [&] { host_.Close(stream); };
      for (pb::Batch batch; wire->Read(&batch);) {
        NDT_ASSIGN_OR_RETURN(const std::optional<pb::Directive> directive, host_.Receive(stream, batch));
        // If this fails, batches that have arrived are still read.
        if (directive) wire->Write(*directive);
      }
      return absl::OkStatus();
    });
  }

 private:
  Host& host_;
  Gate gate_;
};

absl::Status SendFile(PartFiles::File file, grpc::ServerWriter<pb::FetchChunk>& wire) {
  const Fd fd(open(file.path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat found {};
  if (!fd.valid() || fstat(fd.get(), &found) != 0) return absl::ErrnoToStatus(errno, file.path.string());
  if (!file.head.has_segment()) file.head.set_bytes(found.st_size);
  pb::FetchChunk chunk;
  *chunk.mutable_file() = file.head;
  for (uint64_t left = file.head.bytes(); wire.Write(chunk);) {
    if (left == 0) return absl::OkStatus();
    std::string& data = *chunk.mutable_data();
    data.resize(std::min(left, kChunkBytes));
    if (read(fd.get(), data.data(), data.size()) != static_cast<ssize_t>(data.size())) {
      return absl::DataLossError("the daemon cannot read " + file.path.string());
    }
    left -= data.size();
  }
  return absl::CancelledError("the caller has gone");
}

// Coordinates each request, so far over this host alone.
class ControlService final : public pb::Control::Service {
 public:
  ControlService(Host& host, const ServerOptions& options)
      : host_(host), admin_group_(options.admin_group), gate_(options.max_clients) {}

  grpc::Status Jobs(grpc::ServerContext* context, const pb::JobsRequest* /*request*/, pb::JobsReply* reply) override {
    return Serve(context, [&](const Caller& caller) {
      *reply->add_hosts() = host_.Jobs(caller);
      return absl::OkStatus();
    });
  }

  grpc::Status Status(grpc::ServerContext* context, const pb::JobSelector* job, pb::StatusReply* reply) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      NDT_ASSIGN_OR_RETURN(*reply->add_hosts(), host_.Status(caller, *job));
      return absl::OkStatus();
    });
  }

  grpc::Status Start(grpc::ServerContext* context, const pb::StartRequest* request, pb::StartReply* reply) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      const RecordingPlan plan{RandomId(), host_.now() + kLeadNs};
      reply->set_recording(plan.id);
      NDT_ASSIGN_OR_RETURN(*reply->add_hosts(), host_.Start(caller, *request, plan));
      return absl::OkStatus();
    });
  }

  grpc::Status Stop(grpc::ServerContext* context, const pb::JobSelector* job, pb::StopReply* reply) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      NDT_ASSIGN_OR_RETURN(*reply->add_hosts(), host_.Stop(caller, *job, host_.now() + kLeadNs));
      return absl::OkStatus();
    });
  }

  grpc::Status Fetch(grpc::ServerContext* context, const pb::FetchRequest* request,
                     grpc::ServerWriter<pb::FetchChunk>* wire) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      NDT_ASSIGN_OR_RETURN(PartFiles part, host_.Fetch(caller, *request));
      pb::FetchChunk chunk;
      *chunk.mutable_part() = std::move(part.head);
      wire->Write(chunk);
      for (PartFiles::File& file : part.files) NDT_RETURN_IF_ERROR(SendFile(std::move(file), *wire));
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Serve(grpc::ServerContext* context, const std::function<absl::Status(const Caller&)>& handle) {
    return gate_.Serve(context, [&](const PeerCredentials& peer) {
      const bool in_group = admin_group_ && std::count(peer.groups.begin(), peer.groups.end(), *admin_group_) > 0;
      return handle({.uid = peer.uid, .admin = peer.uid == 0 || in_group});
    });
  }

  Host& host_;
  const std::optional<gid_t> admin_group_;
  Gate gate_;
};

// One a socket, so that agents cannot reach the control service.
std::unique_ptr<grpc::Server> BuildGrpcServer(grpc::Service& service) {
  grpc::ServerBuilder builder;
  builder.RegisterService(&service);
  builder.SetMaxReceiveMessageSize(kMaxAgentMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4);
  // A small compressed message could unpack to any size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  return builder.BuildAndStart();
}

class GrpcServer final : public Server {
 public:
  GrpcServer(Host& host, const ServerOptions& options, Listener agents, Listener clients)
      : host_(host),
        runtime_dir_(options.runtime_dir),
        ingest_(host, options),
        control_(host, options),
        doors_{{{std::move(agents), BuildGrpcServer(ingest_)}, {std::move(clients), BuildGrpcServer(control_)}}},
        acceptor_([this] { AcceptAll(); }),
        ticker_([this] {
          while (!StopsWithin(kTickMs)) host_.Tick();
        }),
        counter_([this] {
          while (!StopsWithin(kTickMs)) host_.CountSteps();
        }) {}

  ~GrpcServer() override {
    unlink(ControlSocket(runtime_dir_).c_str());
    unlink(AgentSocket(runtime_dir_).c_str());
    eventfd_write(stop_.get(), 1);
    acceptor_.join();
    ticker_.join();
    host_.Interrupt();
    counter_.join();
    for (Door& door : doors_) door.server->Shutdown(std::chrono::system_clock::now());
    host_.Flush();
  }

 private:
  struct Door {
    Listener listener;
    std::unique_ptr<grpc::Server> server;
  };

  bool StopsWithin(int milliseconds) const {
    pollfd event{stop_.get(), POLLIN};
    return poll(&event, 1, milliseconds) > 0;
  }

  void AcceptAll() {
    std::array<pollfd, 3> events = {
        {{doors_[0].listener.fd(), POLLIN}, {doors_[1].listener.fd(), POLLIN}, {stop_.get(), POLLIN}}};
    while (events.back().revents == 0) {
      poll(events.data(), events.size(), -1);
      for (Door& door : doors_) {
        absl::StatusOr<Fd> connection = door.listener.Accept();
        // Out of descriptors, the socket stays readable.
        if (!connection.ok()) StopsWithin(kTickMs);
        if (connection.ok() && connection->valid()) {
          grpc::AddInsecureChannelFromFd(door.server.get(), connection->Release());
        }
      }
    }
  }

  Host& host_;
  const std::filesystem::path runtime_dir_;
  IngestService ingest_;
  ControlService control_;
  std::array<Door, 2> doors_;
  const Fd stop_{eventfd(0, EFD_CLOEXEC)};
  std::thread acceptor_;
  std::thread ticker_;
  std::thread counter_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Host& host, const ServerOptions& options) {
  // Never undone: after a large write, gRPC 1.51's last shutdown waits 10 s for its backup poller.
  grpc_init();
  // The folder outlasts the daemon, since containers have it mounted.
  const std::filesystem::path agent_folder = AgentSocket(options.runtime_dir).parent_path();
  NDT_RETURN_IF_ERROR(MakeFolders(agent_folder));
  if (chmod(agent_folder.c_str(), 0755) != 0) return absl::ErrnoToStatus(errno, agent_folder.string());
  NDT_ASSIGN_OR_RETURN(Listener agents, Listener::Create(AgentSocket(options.runtime_dir), options.max_agents));
  NDT_ASSIGN_OR_RETURN(Listener clients, Listener::Create(ControlSocket(options.runtime_dir), options.max_clients));
  return std::make_unique<GrpcServer>(host, options, std::move(agents), std::move(clients));
}

}  // namespace ndtrace
