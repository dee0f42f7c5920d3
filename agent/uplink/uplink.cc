#include "agent/uplink/uplink.h"

#include "base/clock.h"
#include "base/unix_socket.h"

namespace ndtrace {
namespace {

constexpr int64_t kCollectPeriodNs = 90 * kMillisecond;
constexpr int64_t kWatchingTickNs = 45 * kMillisecond;
constexpr int64_t kRecordingTickNs = 10 * kMillisecond;
constexpr int64_t kReconnectPeriodNs = 500 * kMillisecond;

}  // namespace

void Uplink::Run() {
  control_.Edit([](ControlState::State& state) { state.no_daemon_since_ns = MonotonicNs(); });
  int64_t next_collect_ns = 0;
  for (ControlState::State state; !state.exiting || !state.recorder_done;) {
    const int64_t now_ns = MonotonicNs();
    const bool due = now_ns >= next_collect_ns;
    if (due) {
      collector_.Collect();
      next_collect_ns = now_ns + kCollectPeriodNs;
    } else {
      collector_.CollectIfUrgent();
    }
    if (!connection_ && now_ns >= next_connect_ns_) Connect();
    const int64_t next_tick_ns = now_ns + (journal.epoch != 0 ? kRecordingTickNs : kWatchingTickNs);
    Send(next_tick_ns, due);
    state = control_.Await(state, std::max<int64_t>(next_tick_ns - MonotonicNs(), 0));
  }
  FlushAndDisconnect();
}

void Uplink::Connect() {
  next_connect_ns_ = MonotonicNs() + kReconnectPeriodNs;
  absl::StatusOr<Fd> socket = ConnectUnix(socket_);
  if (socket.ok()) connection_.emplace(*std::move(socket));
  sent_hello_ = false;
}

void Uplink::Poll(int64_t timeout_ns) {
  if (const std::optional<pb::Directive> directive = connection_->Poll(timeout_ns)) {
    control_.Edit([&](ControlState::State& state) {
      state.directive = *directive;
      state.no_daemon_since_ns = 0;
    });
  }
  if (!connection_->closed()) return;
  connection_.reset();
  control_.Edit([](ControlState::State& state) {
    if (state.no_daemon_since_ns == 0) state.no_daemon_since_ns = MonotonicNs();
  });
}

bool Uplink::Send(int64_t deadline_ns, bool heartbeat) {
  if (connection_) Poll(0);
  for (int64_t now_ns = MonotonicNs(); connection_ && now_ns < deadline_ns; now_ns = MonotonicNs()) {
    if (!connection_->can_write()) {
      Poll(deadline_ns - now_ns);
    } else if (!std::exchange(sent_hello_, true)) {
      connection_->Write(outbox_.Hello(now_ns));
    } else if (const std::optional<std::string> batch = outbox_.Next(now_ns, std::exchange(heartbeat, false))) {
      connection_->Write(*batch);
    } else {
      return true;
    }
  }
  return false;
}

// The exit handler bounds how long the job waits for this.
void Uplink::FlushAndDisconnect() {
  const int64_t deadline_ns = MonotonicNs() + 60 * kSecond;
  collector_.Collect();
  if (!connection_) Connect();
  if (!Send(deadline_ns, /*heartbeat=*/false)) return;
  outbox_.EditStatus([](pb::AgentStatus& status) { status.set_exiting(true); });
  if (!Send(deadline_ns, /*heartbeat=*/true)) return;
  connection_->Finish();
  while (connection_ && MonotonicNs() < deadline_ns) Poll(kSecond);
}

}  // namespace ndtrace
