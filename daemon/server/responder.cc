#include "daemon/server/responder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"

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
std::shared_ptr<void> FollowClock(ProbeService* probes, Host& host, const pb::PeerStart& start) {
  if (probes == nullptr || !start.has_clock() || start.clock().clock_id() == probes->reference().clock_id()) {
    return nullptr;
  }
  const auto starting = std::make_shared<bool>();
  const uint64_t id = start.recording();
  const auto wanted = [&host, id, early = std::weak_ptr(starting)] { return !early.expired() || host.IsRecording(id); };
  const auto take = [&host, id](const pb::ClockExchange& exchange) { host.KeepProbe(id, exchange); };
  probes->Follow(start.clock(), {wanted, take}).IgnoreError();
  return starting;
}

pb::HostCheck CheckForDoctor(ProbeService* probes, const Host& host, const pb::ClockReference& coordinator) {
  // Two come of each round, and the first finds the caches cold.
  constexpr size_t kEnoughExchanges = 4;
  struct Probing {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<int64_t> round_trips_ns;
  };
  const auto probing = std::make_shared<Probing>();
  const auto wanted = [weak = std::weak_ptr(probing)] { return !weak.expired(); };
  const auto take = [weak = std::weak_ptr(probing)](const pb::ClockExchange& exchange) {
    if (const std::shared_ptr<Probing> live = weak.lock()) {
      const std::lock_guard lock(live->mutex);
      live->round_trips_ns.push_back(std::max<int64_t>(0, exchange.most_ns() - exchange.least_ns()));
      live->changed.notify_one();
    }
  };
  pb::HostCheck result;
  result.set_version(NDTRACE_VERSION);
  result.set_wall_skew_ns(absl::GetCurrentTimeNanos() - host.now());
  if (probes == nullptr || !probes->Follow(coordinator, {wanted, take}).ok()) return result;
  std::unique_lock lock(probing->mutex);
  probing->changed.wait_for(lock, std::chrono::nanoseconds(kCheckProbingNs),
                            [&] { return probing->round_trips_ns.size() >= kEnoughExchanges; });
  if (!probing->round_trips_ns.empty()) result.set_round_trip_ns(std::ranges::min(probing->round_trips_ns));
  return result;
}

}  // namespace

absl::Status Responder::Dispatch(const Caller& caller, const pb::PeerRequest& request, pb::PeerReply& reply) const {
  if (request.has_jobs()) {
    *reply.mutable_jobs() = host_.Jobs(caller);
  } else if (request.has_check()) {
    *reply.mutable_checked() = CheckForDoctor(probes_, host_, request.check());
  } else if (request.has_find()) {
    const pb::JobSelector& job = request.find().job();
    if (request.admin() && !caller.admin && job.has_uid() && job.uid() != caller.uid) {
      return absl::PermissionDeniedError("it shows other users' jobs only if its ndtraced has --peer-admins");
    }
    NDT_ASSIGN_OR_RETURN(*reply.mutable_found(), host_.Find(caller, request.find()));
  } else if (request.has_start()) {
    const pb::PeerStart& start = request.start();
    NDT_RETURN_IF_ERROR(CheckAgreedTime(start.begin_ns()));
    const RecordingPlan plan{start.recording(), start.begin_ns(), start.roster(), start.place(),
                             start.clock().clock_id()};
    const std::shared_ptr<void> probing = FollowClock(probes_, host_, start);
    NDT_ASSIGN_OR_RETURN(*reply.mutable_started(), host_.Start(caller, start.request(), plan));
  } else if (request.has_claim()) {
    NDT_RETURN_IF_ERROR(host_.Claim(caller, request.claim()));
  } else if (request.has_snapshot()) {
    NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, host_.SnapshotLedgers(caller, request.snapshot()));
    reply.mutable_snapshot()->set_snapshot(snapshot.SerializeAsString());
  } else if (request.has_verdict()) {
    NDT_RETURN_IF_ERROR(host_.TakeVerdict(caller, request.verdict()));
  } else if (request.has_join()) {
    NDT_RETURN_IF_ERROR(host_.Join(caller, request.join()));
  } else if (request.has_stop()) {
    const pb::PeerStop& stop = request.stop();
    NDT_RETURN_IF_ERROR(CheckAgreedTime(stop.stop_ns()));
    // A request that was held up on its way must not cut off what has been recorded since.
    const int64_t stop_ns = std::max(stop.stop_ns(), host_.now());
    NDT_ASSIGN_OR_RETURN(*reply.mutable_stopped(),
                         host_.Stop(caller, {}, stop_ns, stop.recording(), stop.sampling_goes_on()));
  }
  return absl::OkStatus();
}

pb::PeerReply Responder::Answer(const Caller& caller, const pb::PeerRequest& request) const {
  pb::PeerReply reply;
  const absl::Status status = Dispatch(caller, request, reply);
  reply.set_code(static_cast<uint32_t>(status.code()));
  reply.set_problem(absl::StrCat(status.message()));
  reply.set_daemon(id_);
  reply.set_host(host_.name());
  reply.set_now_ns(host_.now());
  return reply;
}

absl::Status Responder::SendPart(const Caller& caller, const pb::FetchRequest& request, const ChunkSink& send) const {
  NDT_ASSIGN_OR_RETURN(PartFiles part, host_.Fetch(caller, request));
  pb::FetchChunk chunk;
  *chunk.mutable_part() = std::move(part.head);
  if (!send(chunk)) return CallerGone();
  for (PartFiles::File& file : part.files) NDT_RETURN_IF_ERROR(SendFile(std::move(file), send));
  chunk.mutable_end()->set_host(host_.name());
  return send(chunk) ? absl::OkStatus() : CallerGone();
}

}  // namespace ndtrace
