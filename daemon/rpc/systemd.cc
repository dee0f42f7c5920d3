// The protocol is that of sd_notify(3), without libsystemd, which nodes and containers may lack.

#include "daemon/rpc/systemd.h"

#include <grpcpp/create_channel_posix.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "proto/control.grpc.pb.h"

namespace ndtrace {
namespace {

// So that one slow check does not cost the daemon its life.
constexpr int kChecksInAWatchdogPeriod = 4;
// Also the longest that a check delays a stop.
constexpr absl::Duration kLongestSelfCall = absl::Seconds(5);

absl::Status NotifySystemd(const std::string& message) {
  const char* variable = std::getenv("NOTIFY_SOCKET");
  if (variable == nullptr || *variable == '\0') return absl::OkStatus();
  const std::string_view name = variable;
  sockaddr_un address{.sun_family = AF_UNIX};
  if (name.size() >= sizeof address.sun_path) return absl::InvalidArgumentError("NOTIFY_SOCKET is too long");
  name.copy(address.sun_path, name.size());
  if (name[0] == '@') address.sun_path[0] = '\0';
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (sendto(sender.get(), message.data(), message.size(), 0, reinterpret_cast<sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + name.size()) < 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot write to NOTIFY_SOCKET, ", variable));
  }
  return absl::OkStatus();
}

// Zero if there is no watchdog, or it is another process's.
absl::Duration WatchdogPeriod() {
  const char* period = std::getenv("WATCHDOG_USEC");
  const char* owner = std::getenv("WATCHDOG_PID");
  int64_t microseconds = 0;
  if (period == nullptr || !absl::SimpleAtoi(period, &microseconds) || microseconds <= 0 ||
      (owner != nullptr && owner != absl::StrCat(getpid()))) {
    return absl::ZeroDuration();
  }
  return absl::Microseconds(microseconds);
}

absl::Status CheckOwnHealth(const Server& server, const std::filesystem::path& runtime_dir, absl::Duration period) {
  if (const int64_t silence_ns = HostTime{MonotonicNs()} - server.ticked_at();
      absl::Nanoseconds(silence_ns) > period / 2) {
    return absl::DeadlineExceededError(absl::StrCat("jobs have gone untended for ", FormatDuration(silence_ns)));
  }
  NDT_RETURN_IF_ERROR(ConnectUnix(AgentSocket(runtime_dir)).status());
  NDT_ASSIGN_OR_RETURN(Fd control, ConnectUnix(ControlSocket(runtime_dir)));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() +
                       absl::ToChronoMicroseconds(std::min(period / 2, kLongestSelfCall)));
  pb::JobsReply reply;
  const grpc::Status status = pb::Control::NewStub(grpc::CreateInsecureChannelFromFd("ndtraced", control.Release()))
                                  ->Jobs(&context, {}, &reply);
  if (status.ok()) return absl::OkStatus();
  return absl::UnavailableError("the control socket gives no answer: " + status.error_message());
}

}  // namespace

void ServeUntilSignal(const Server& server, const std::filesystem::path& runtime_dir, const sigset_t& stop_signals,
                      const std::function<void(const std::string&)>& log) {
  const std::string serving = "STATUS=Serving";
  if (const absl::Status told = NotifySystemd("READY=1\n" + serving); !told.ok()) log(std::string(told.message()));
  const absl::Duration period = WatchdogPeriod();
  const bool watched = period > absl::ZeroDuration();
  const timespec pause = absl::ToTimespec(period / kChecksInAWatchdogPeriod);
  bool healthy = true;
  while (sigtimedwait(&stop_signals, nullptr, watched ? &pause : nullptr) < 0) {
    if (!watched) continue;
    const absl::Status health = CheckOwnHealth(server, runtime_dir, period);
    const std::string fault = absl::StrCat("not feeding the watchdog: ", health.message());
    if (healthy != health.ok()) log(health.ok() ? "feeding the watchdog again" : fault);
    healthy = health.ok();
    NotifySystemd(healthy ? "WATCHDOG=1\n" + serving : "STATUS=" + Printable(fault)).IgnoreError();
  }
  NotifySystemd("STOPPING=1").IgnoreError();
}

}  // namespace ndtrace
