#include "cli/client.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel_posix.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/unix_socket.h"
#include "proto/control.grpc.pb.h"

namespace ndtrace {
namespace {

constexpr std::chrono::seconds kQueryDeadline(10);
// Longer than the daemon's own waits for agents.
constexpr std::chrono::seconds kChangeDeadline(30);
constexpr std::chrono::seconds kFetchDeadline(3600);
// A manifest may be this large.
constexpr int kMaxReplyBytes = 64 << 20;

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
    return absl::DeadlineExceededError("the daemon did not answer in time; see whether ndtraced is stopped or stuck");
  }
  if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED) {
    return absl::UnavailableError(absl::StrCat("the connection to the daemon was lost (", status.error_message(),
                                               "); see whether ndtraced is running, and try again"));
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
  Client client;
  client.channel_ = grpc::CreateCustomInsecureChannelFromFd("ndtraced", socket->Release(), arguments);
  return client;
}

absl::StatusOr<pb::JobsReply> Client::Jobs() const {
  return CallDaemon(channel_, &pb::Control::Stub::Jobs, pb::JobsRequest(), kQueryDeadline);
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

absl::Status Client::Fetch(const pb::FetchRequest& request,
                           const std::function<absl::Status(const pb::FetchChunk&)>& take) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kFetchDeadline);
  const auto stub = pb::Control::NewStub(channel_);
  const auto wire = stub->Fetch(&context, request);
  absl::Status taken;
  for (pb::FetchChunk chunk; wire->Read(&chunk);) {
    if (taken.ok()) taken = take(chunk);
    if (!taken.ok()) context.TryCancel();
  }
  const absl::Status finished = FromGrpc(wire->Finish());
  return taken.ok() ? finished : taken;
}

}  // namespace ndtrace
