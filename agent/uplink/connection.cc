#include "agent/uplink/connection.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>

// gRPC 1.51 installs no header for these.
void grpc_timer_manager_set_threading(bool enabled);
void grpc_timer_manager_tick();

namespace ndtrace {
namespace {

// gRPC's threads start with the first connection, so a node with no daemon has none. It is never shut down.
std::shared_ptr<grpc::Channel> OpenChannel(Fd socket) {
  [[maybe_unused]] static const bool initialized = [] {
    gpr_set_log_function([](gpr_log_func_args* /*message*/) {});
    grpc_init();
    grpc_timer_manager_set_threading(false);  // Poll runs the timers, which saves two threads or more.
    return true;
  }();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  return grpc::CreateCustomInsecureChannelFromFd("ndtraced", socket.Release(), arguments);
}

}  // namespace

// The addresses of `writing` and `reading` are the tags of their operations.
struct Connection::Call {
  std::shared_ptr<grpc::Channel> channel;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer received;
  bool writing = true;
  bool reading = false;
  bool finished = false;
  bool closed = false;
};

Connection::Connection(Fd socket) {
  std::shared_ptr<grpc::Channel> channel = OpenChannel(std::move(socket));
  call_ = std::make_unique<Call>();
  call_->channel = channel;
  call_->stream = grpc::GenericStub(channel).PrepareCall(&call_->context, "/ndtrace.pb.Ingest/Stream", &call_->queue);
  call_->stream->StartCall(&call_->writing);
}

Connection::~Connection() {
  call_->context.TryCancel();
  call_->queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; call_->queue.Next(&tag, &ok);) {
  }
}

std::optional<pb::Directive> Connection::Poll(int64_t timeout_ns) {
  grpc_timer_manager_tick();
  Call& call = *call_;
  std::optional<pb::Directive> directive;
  const auto deadline = [&] {
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(std::exchange(timeout_ns, 0), GPR_TIMESPAN));
  };
  void* tag = nullptr;
  bool ok = false;
  while (!call.closed && call.queue.AsyncNext(&tag, &ok, deadline()) == grpc::CompletionQueue::GOT_EVENT) {
    *static_cast<bool*>(tag) = false;
    call.closed = !ok;
    if (ok && tag == &call.reading) {
      grpc::Slice bytes;
      call.closed = !call.received.DumpToSingleSlice(&bytes).ok() ||
                    !directive.emplace().ParseFromArray(bytes.begin(), bytes.size());
      if (call.closed) return std::nullopt;
    }
    if (!call.closed && !std::exchange(call.reading, true)) call.stream->Read(&call.received, &call.reading);
  }
  return directive;
}

bool Connection::can_write() const { return !call_->writing && !call_->finished && !call_->closed; }

bool Connection::closed() const { return call_->closed; }

void Connection::Write(const std::string& serialized_batch) {
  const grpc::Slice bytes(serialized_batch);
  call_->writing = true;
  call_->stream->Write(grpc::ByteBuffer(&bytes, 1), &call_->writing);
}

void Connection::Finish() {
  call_->writing = call_->finished = true;
  call_->stream->WritesDone(&call_->writing);
}

}  // namespace ndtrace
