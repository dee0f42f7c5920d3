#include "daemon/rpc/grpc_links.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "proto/control.grpc.pb.h"

namespace ndtrace {
namespace {

// A manifest may be this large.
constexpr int kMaxPeerReplyBytes = 64 << 20;
// What one host may send ahead of the reader. A thousand do so at once.
constexpr int kStreamWindowBytes = 128 << 10;
constexpr int kPingEveryMs = 1000;
constexpr int kMostTimeouts = 3;

// Without addresses in it, so that hosts which failed alike can be listed together.
absl::Status PeerFailure(const grpc::Status& status, int64_t timeout_ns) {
  const std::string text = status.error_message();
  if (status.ok()) return absl::OkStatus();
  if (status.error_code() == grpc::DEADLINE_EXCEEDED || status.error_code() == grpc::CANCELLED) {
    return absl::DeadlineExceededError(absl::StrCat("no full answer within ", FormatDuration(timeout_ns)));
  }
  if (status.error_code() != grpc::UNAVAILABLE) {
    return {static_cast<absl::StatusCode>(status.error_code()), text};
  }
  constexpr std::pair<const char*, const char*> kCauses[] = {
      {"Connection refused", "nothing listens on its peer port; see that its ndtraced runs with --peer-listen"},
      {"No route", "there is no route to it"},
      {"unreachable", "there is no route to it"},
      {"keepalive", "it fell silent; it is stopped, down or cut off"},
      {"timed out", "it fell silent; it is stopped, down or cut off"},
      {"andshake", "the TLS handshake failed; see that both daemons have certificates of one authority"},
      {"failed to connect", "it closed the connection; see that both daemons have certificates of one authority"}};
  for (const auto& [sign, cause] : kCauses) {
    if (absl::StrContains(text, sign)) return absl::UnavailableError(cause);
  }
  return absl::UnavailableError(absl::StrCat("the connection was lost (", text, ")"));
}

// On the monotonic clock, which nobody steps.
gpr_timespec DeadlineAfter(int64_t ns) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(ns, GPR_TIMESPAN));
}

// Hands each event to `handle`, until that has said of every call that it is over. Those left at `give_up`, which
// `handle` may move, are cancelled.
template <typename Call, typename Handle>
void Drain(grpc::CompletionQueue& queue, std::vector<Call>& calls, gpr_timespec& give_up, Handle handle) {
  void* tag = nullptr;
  bool ok = false;
  for (size_t left = calls.size(); left > 0;) {
    if (queue.AsyncNext(&tag, &ok, give_up) == grpc::CompletionQueue::GOT_EVENT) {
      left -= handle(*static_cast<Call*>(tag), ok) ? 1 : 0;
      continue;
    }
    for (Call& call : calls) call.context.TryCancel();
    give_up = gpr_inf_future(GPR_CLOCK_MONOTONIC);
  }
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) {
  }
}

class GrpcLinks final : public PeerLinks {
 public:
  explicit GrpcLinks(const PeerOptions& options) : options_(options) {}

  void Ask(const std::vector<HostPort>& endpoints, int64_t timeout_ns,
           const std::function<pb::PeerRequest(size_t)>& make,
           const std::function<void(size_t, absl::StatusOr<pb::PeerReply>)>& take) override {
    struct Call {
      grpc::ClientContext context;
      std::unique_ptr<grpc::ClientAsyncResponseReader<pb::PeerReply>> wire;
      pb::PeerReply reply;
      grpc::Status status;
    };
    grpc::CompletionQueue queue;
    std::vector<Call> calls(endpoints.size());
    const gpr_timespec deadline = DeadlineAfter(kMostTimeouts * timeout_ns);
    gpr_timespec give_up = DeadlineAfter(timeout_ns);
    for (size_t i = 0; i < calls.size(); ++i) {
      pb::Peer::Stub& stub = StubFor(endpoints[i]);
      calls[i].context.set_deadline(deadline);
      calls[i].wire = stub.AsyncAsk(&calls[i].context, make(i), &queue);
      calls[i].wire->Finish(&calls[i].reply, &calls[i].status, &calls[i]);
    }
    Drain(queue, calls, give_up, [&](Call& call, bool /*ok*/) {
      // While answers keep coming, it may be this host that is slow: handshakes compete with the job for its cores.
      if (call.status.ok()) give_up = gpr_time_max(give_up, DeadlineAfter(options_.timeout_ns));
      if (call.status.ok()) take(&call - calls.data(), std::move(call.reply));
      if (!call.status.ok()) take(&call - calls.data(), PeerFailure(call.status, timeout_ns));
      return true;
    });
  }

  void Fetch(const std::vector<HostPort>& endpoints, int64_t timeout_ns, const pb::PeerRequest& request,
             const std::function<bool(size_t, pb::FetchChunk&)>& take,
             const std::function<void(size_t, const absl::Status&)>& end) override {
    enum Stage { kStarting, kReading, kFinishing };
    struct Call {
      grpc::ClientContext context;
      std::unique_ptr<grpc::ClientAsyncReader<pb::FetchChunk>> wire;
      Stage stage = kStarting;
      pb::FetchChunk chunk;
      grpc::Status status;
    };
    grpc::CompletionQueue queue;
    std::vector<Call> calls(endpoints.size());
    for (size_t i = 0; i < calls.size(); ++i) {
      calls[i].wire = StubFor(endpoints[i]).AsyncFetch(&calls[i].context, request, &queue, &calls[i]);
    }
    bool wanted = true;
    gpr_timespec give_up = DeadlineAfter(timeout_ns);
    Drain(queue, calls, give_up, [&](Call& call, bool ok) {
      const size_t index = &call - calls.data();
      if (call.stage == kFinishing) {
        end(index, PeerFailure(call.status, timeout_ns));
        return true;
      }
      if (ok && call.stage == kReading && wanted && !take(index, call.chunk)) {
        wanted = false;
        for (Call& each : calls) each.context.TryCancel();
      }
      call.stage = ok ? kReading : kFinishing;
      if (ok) call.wire->Read(&call.chunk, &call);
      if (!ok) call.wire->Finish(&call.status, &call);
      return false;
    });
  }

 private:
  pb::Peer::Stub& StubFor(const HostPort& endpoint) {
    std::unique_ptr<pb::Peer::Stub>& stub = stubs_[endpoint.ToString()];
    if (stub) return *stub;
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxPeerReplyBytes);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Else a host that is back would still be taken for down, by another request's failure.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes);
    // Pings tell a daemon that is still at work from one that is gone.
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, options_.timeout_ns / kMillisecond);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    const std::optional<Certificates>& tls = options_.certificates;
    if (tls) arguments.SetSslTargetNameOverride(kPeerCertificateName);
    const char* scheme = absl::StrContains(endpoint.host, ':') ? "ipv6:" : "ipv4:";
    stub = pb::Peer::NewStub(grpc::CreateCustomChannel(
        scheme + endpoint.ToString(),
        tls ? grpc::SslCredentials({tls->authority, tls->key, tls->certificate}) : grpc::InsecureChannelCredentials(),
        arguments));
    return *stub;
  }

  const PeerOptions& options_;
  std::map<std::string, std::unique_ptr<pb::Peer::Stub>> stubs_;
};

}  // namespace

std::unique_ptr<PeerLinks> MakeGrpcLinks(const PeerOptions& options) { return std::make_unique<GrpcLinks>(options); }

}  // namespace ndtrace
