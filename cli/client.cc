#include "cli/client.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel_posix.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "proto/control.grpc.pb.h"

namespace ndtrace {
namespace {

// A daemon that stops answering pings is given up on. The deadlines are for one that answers and is stuck all the same,
// so they are longer than all its own waits for agents and other hosts.
constexpr int kDaemonPingMs = 1000;
constexpr int kDaemonSilenceMs = 8000;
constexpr std::chrono::seconds kQueryDeadline(150);
constexpr std::chrono::seconds kChangeDeadline(300);
constexpr std::chrono::seconds kFetchDeadline(3600);
// For the ledgers of a very large job.
constexpr int kMaxReplyBytes = 1 << 30;
constexpr uint64_t kProgressFromBytes = uint64_t{16} << 20;

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.error_code() == grpc::DEADLINE_EXCEEDED || status.error_message().starts_with("keepalive")) {
    return absl::DeadlineExceededError("the daemon did not answer in time; see whether ndtraced is stopped or stuck");
  }
  if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED) {
    return absl::UnavailableError(absl::StrCat("the connection to the daemon was lost (", status.error_message(),
                                               "); see whether ndtraced is running, and try again"));
  }
  if (status.error_code() == grpc::UNIMPLEMENTED && status.error_message().empty()) {
    return absl::UnimplementedError("the running ndtraced is too old for this command; upgrade or restart it");
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

template <typename Request, typename Reply>
absl::StatusOr<Reply> CallDaemon(const std::shared_ptr<grpc::Channel>& channel,
                                 grpc::Status (pb::Control::Stub::*method)(grpc::ClientContext*, const Request&,
                                                                           Reply*),
                                 const Request& request, std::chrono::seconds deadline) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + deadline);
  Reply reply;
  const grpc::Status status = (*pb::Control::NewStub(channel).*method)(&context, request, &reply);
  if (!status.ok()) return FromGrpc(status);
  return reply;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::filesystem::path& runtime_dir) {
  absl::StatusOr<Fd> socket = ConnectUnix(ControlSocket(runtime_dir));
  if (!socket.ok()) {
    return absl::UnavailableError(absl::StrCat("no daemon answers at ", socket.status().message(),
                                               "; start ndtraced, point NDTRACE_RUNTIME_DIR at its folder, or record "
                                               "without one by `ndtrace-cli run`"));
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kDaemonPingMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kDaemonSilenceMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  Client client;
  client.channel_ = grpc::CreateCustomInsecureChannelFromFd("ndtraced", socket->Release(), arguments);
  return client;
}

absl::StatusOr<pb::JobsReply> Client::Jobs(const pb::JobsRequest& request) const {
  return CallDaemon(channel_, &pb::Control::Stub::Jobs, request, kQueryDeadline);
}

absl::StatusOr<pb::HistoryReply> Client::History(const pb::HistoryRequest& request) const {
  return CallDaemon(channel_, &pb::Control::Stub::History, request, kQueryDeadline);
}

absl::StatusOr<pb::HealthReply> Client::Health(const pb::HistoryRequest& request) const {
  return CallDaemon(channel_, &pb::Control::Stub::Health, request, kQueryDeadline);
}

absl::StatusOr<pb::CheckReply> Client::Check(const pb::JobsRequest& request) const {
  return CallDaemon(channel_, &pb::Control::Stub::Check, request, kQueryDeadline);
}

absl::StatusOr<pb::StatusReply> Client::Status(const pb::JobSelector& job) const {
  return CallDaemon(channel_, &pb::Control::Stub::Status, job, kQueryDeadline);
}

absl::StatusOr<pb::StartReply> Client::Start(const pb::StartRequest& request) const {
  return CallDaemon(channel_, &pb::Control::Stub::Start, request, kChangeDeadline);
}

absl::StatusOr<pb::StopReply> Client::Stop(const pb::JobSelector& job) const {
  return CallDaemon(channel_, &pb::Control::Stub::Stop, job, kChangeDeadline);
}

absl::StatusOr<pb::JobSnapshot> Client::Snapshot(const pb::JobSelector& job) const {
  NDT_ASSIGN_OR_RETURN(const pb::SnapshotReply reply,
                       CallDaemon(channel_, &pb::Control::Stub::Snapshot, job, kQueryDeadline));
  pb::JobSnapshot snapshot;
  if (!snapshot.ParseFromString(reply.snapshot())) return absl::DataLossError("the daemon's snapshot is malformed");
  return snapshot;
}

absl::Status Client::Fetch(const pb::FetchRequest& request, Download& download) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kFetchDeadline +
                       std::chrono::nanoseconds(request.timeout_ns()));
  const auto stub = pb::Control::NewStub(channel_);
  const auto wire = stub->Fetch(&context, request);
  absl::Status stored;
  const auto shows_progress = [&] {
    return download.received_bytes() >= kProgressFromBytes && isatty(STDERR_FILENO) != 0;
  };
  for (pb::FetchChunk chunk; wire->Read(&chunk);) {
    if (stored.ok()) stored = download.Add(chunk);
    if (!stored.ok()) context.TryCancel();
    if (shows_progress()) std::fprintf(stderr, "\r\033[KFetched %s", FormatBytes(download.received_bytes()).c_str());
  }
  if (shows_progress()) std::fputs("\r\033[K", stderr);
  stored.Update(FromGrpc(wire->Finish()));
  return stored.ok() ? download.Finish() : stored;
}

}  // namespace ndtrace
