#include "daemon/cluster/responder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "daemon/node/history/straggler.h"
#include "daemon/node/recording/fetch.h"

namespace ndtrace {
namespace {

constexpr uint64_t kChunkBytes = uint64_t{128} << 10;

absl::Status CallerGone() { return absl::CancelledError("the caller has gone"); }

absl::Status SendFile(PartFiles::File file, const ChunkSink& send) {
  const Fd fd(open(file.path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat found {};
  if (!fd.valid() || fstat(fd.get(), &found) != 0) return absl::ErrnoToStatus(errno, file.path.string());
  if (!file.head.has_segment()) file.head.set_bytes(found.st_size);
  pb::FetchChunk chunk;
  *chunk.mutable_file() = file.head;
  for (uint64_t left = file.head.bytes(); send(chunk);) {
    if (left == 0) return absl::OkStatus();
    std::string& data = *chunk.mutable_data();
    data.resize(std::min(left, kChunkBytes));
    if (read(fd.get(), data.data(), data.size()) != static_cast<ssize_t>(data.size())) {
      return absl::DataLossError("the daemon cannot read " + file.path.string());
    }
    left -= data.size();
  }
  return CallerGone();
}

absl::Status CheckAgreedTime(int64_t time_ns) {
  return time_ns > 0 && time_ns <= kMaxTime ? absl::OkStatus() : absl::InvalidArgumentError("the time is out of range");
}

// Probes the coordinator's clock while the result lives, and from then on while the recording runs. Where that cannot
// be done, the part has no exchanges, and its report says so.
std::shared_ptr<void> FollowClock(ProbeService* probes, const RecordingControl& recordings,
                                  const pb::PeerStart& start) {
  if (probes == nullptr || !start.has_clock() || start.clock().clock_id() == probes->reference().clock_id()) {
    return nullptr;
  }
  const auto starting = std::make_shared<bool>();
  const uint64_t id = start.recording();
  const auto wanted = [&recordings, id, early = std::weak_ptr(starting)] {
    return !early.expired() || recordings.IsRunning(id);
  };
  const auto take = [&recordings, id](const pb::ClockExchange& exchange) { recordings.AddClockProbe(id, exchange); };
  probes->Follow(start.clock(), {wanted, take}).IgnoreError();
  return starting;
}

pb::HostCheck CheckForDoctor(ProbeService* probes, HostTime now, const pb::ClockReference& coordinator) {
  // Each round gives two, and the first finds the caches cold.
  constexpr size_t kEnoughExchanges = 4;
  struct Probing {
    size_t exchanges = 0;  // Only the probe service's thread uses this.
    std::atomic<int64_t> fastest_ns = kMaxTime;
    std::promise<void> enough;
  };
  const auto probing = std::make_shared<Probing>();
  const std::future<void> enough = probing->enough.get_future();
  const auto wanted = [weak = std::weak_ptr(probing)] { return !weak.expired(); };
  const auto take = [weak = std::weak_ptr(probing)](const pb::ClockExchange& exchange) {
    if (const std::shared_ptr<Probing> live = weak.lock()) {
      live->fastest_ns = std::clamp<int64_t>(exchange.most_ns() - exchange.least_ns(), 0, live->fastest_ns);
      if (++live->exchanges == kEnoughExchanges) live->enough.set_value();
    }
  };
  pb::HostCheck result;
  result.set_version(NDTRACE_VERSION);
  result.set_wall_skew_ns(absl::GetCurrentTimeNanos() - now);
  if (probes == nullptr || !probes->Follow(coordinator, {wanted, take}).ok()) return result;
  enough.wait_for(std::chrono::nanoseconds(kCheckProbingNs));
  if (probing->fastest_ns != kMaxTime) result.set_round_trip_ns(probing->fastest_ns);
  return result;
}

}  // namespace

absl::Status Responder::Dispatch(const Caller& caller, const pb::PeerRequest& request, pb::PeerReply& reply) const {
  if (request.has_jobs()) {
    *reply.mutable_jobs() = ListJobs(node_.jobs, caller);
  } else if (request.has_history()) {
    *reply.mutable_history() = node_.history.Query(caller, request.history());
    if (request.admin() && !caller.admin && !request.history().has_name() && !request.history().has_uid()) {
      reply.mutable_history()->add_warnings("it shows other users' jobs only if its ndtraced has --peer-admins");
    }
  } else if (request.has_health()) {
    *reply.mutable_health() = node_.history.Health(request.health());
  } else if (request.has_event()) {
    NDT_ASSIGN_OR_RETURN(const bool is_news, node_.history.Note(caller, request.event()));
    reply.set_is_news(is_news);
  } else if (request.has_enqueues()) {
    NDT_ASSIGN_OR_RETURN(*reply.mutable_enqueues(), DescribeEnqueues(node_.jobs, caller, request.enqueues()));
  } else if (request.has_check()) {
    *reply.mutable_checked() = CheckForDoctor(probes_, node_.jobs.now(), request.check());
  } else if (request.has_find()) {
    const pb::JobSelector& job = request.find().job();
    if (request.admin() && !caller.admin && job.has_uid() && job.uid() != caller.uid) {
      return absl::PermissionDeniedError("it shows other users' jobs only if its ndtraced has --peer-admins");
    }
    NDT_ASSIGN_OR_RETURN(*reply.mutable_found(), FindOnHost(node_.jobs, caller, request.find()));
  } else if (request.has_start()) {
    const pb::PeerStart& start = request.start();
    NDT_RETURN_IF_ERROR(CheckAgreedTime(start.begin_ns()));
    const RecordingPlan plan{start.recording(), HostTime{start.begin_ns()}, start.roster(), start.place(),
                             start.clock().clock_id()};
    const std::shared_ptr<void> probing = FollowClock(probes_, node_.recordings, start);
    NDT_ASSIGN_OR_RETURN(*reply.mutable_started(), node_.recordings.Start(caller, start.request(), plan));
  } else if (request.has_claim()) {
    NDT_RETURN_IF_ERROR(node_.captures.ReserveCapture(caller, request.claim()));
  } else if (request.has_snapshot()) {
    NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, node_.stalls.Snapshot(caller, request.snapshot()));
    reply.mutable_snapshot()->set_snapshot(snapshot.SerializeAsString());
  } else if (request.has_verdict()) {
    NDT_RETURN_IF_ERROR(node_.stalls.ApplyVerdict(caller, request.verdict()));
  } else if (request.has_join()) {
    NDT_RETURN_IF_ERROR(node_.recordings.Join(caller, request.join()));
  } else if (request.has_stop()) {
    const pb::PeerStop& stop = request.stop();
    NDT_RETURN_IF_ERROR(CheckAgreedTime(stop.stop_ns()));
    // A request that was held up on its way must not cut off what has been recorded since.
    const HostTime time = std::max(HostTime{stop.stop_ns()}, node_.jobs.now());
    NDT_ASSIGN_OR_RETURN(*reply.mutable_stopped(),
                         node_.recordings.Stop(caller, {}, time, stop.recording(), stop.sampling_goes_on()));
  }
  return absl::OkStatus();
}

pb::PeerReply Responder::Answer(const Caller& caller, const pb::PeerRequest& request) const {
  pb::PeerReply reply;
  const absl::Status status = Dispatch(caller, request, reply);
  reply.set_code(static_cast<uint32_t>(status.code()));
  reply.set_problem(absl::StrCat(status.message()));
  reply.set_daemon(id_);
  reply.set_host(options().name);
  reply.set_now_ns(node_.jobs.now());
  return reply;
}

absl::Status Responder::SendPart(const Caller& caller, const pb::FetchRequest& request, const ChunkSink& send) const {
  if (request.counters() && options().check_disk().ok()) node_.health.SaveCounters(/*all=*/true);
  NDT_ASSIGN_OR_RETURN(PartFiles part, PrepareFetch(node_.jobs, caller, request));
  pb::FetchChunk chunk;
  *chunk.mutable_part() = std::move(part.head);
  if (!send(chunk)) return CallerGone();
  for (PartFiles::File& file : part.files) NDT_RETURN_IF_ERROR(SendFile(std::move(file), send));
  chunk.mutable_end()->set_host(options().name);
  return send(chunk) ? absl::OkStatus() : CallerGone();
}

}  // namespace ndtrace
