#include "daemon/node/monitor/job_snapshot.h"

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "daemon/analysis/hang/hang.h"

namespace ndtrace {
namespace {

// A GPU that finished work within this time, which is three ordinary flushes, is busy.
constexpr int64_t kGpuBusyNs = 1500 * kMillisecond;
constexpr int64_t kForcedFlushWaitNs = kSecond;
// This keeps the snapshot of a very large job to some 50 MB.
constexpr size_t kMaxOperationsOfAJob = size_t{32} << 20;

pb::ProcessSnapshot::State SnapshotStateOf(const TracedProcess& process, HostTime now) {
  switch (process.State(now)) {
    case pb::PROCESS_EXITED:
      return pb::ProcessSnapshot::EXITED;
    case pb::PROCESS_DEAD:
      return pb::ProcessSnapshot::DEAD;
    case pb::PROCESS_OFF:
      return pb::ProcessSnapshot::UNWATCHED;
    case pb::PROCESS_UNRESPONSIVE:
      return pb::ProcessSnapshot::SILENT;
    default:
      return pb::ProcessSnapshot::RUNNING;
  }
}

pb::ProcessSnapshot DescribeLiveness(const TracedProcess& process, HostTime now) {
  pb::ProcessSnapshot result;
  if (process.rank) result.set_rank(*process.rank);
  result.set_world_size(process.world_size);
  result.set_pid(process.pid);
  result.set_gpu(process.gpus);
  result.set_state(SnapshotStateOf(process, now));
  result.set_silent_ns(now - process.last_batch_at);
  if (process.ended()) result.set_gone_ns(process.closed_at >= process.last_batch_at ? now - process.closed_at : 0);
  result.set_quiet_ns(now - process.last_operation_at);
  result.set_step_ns(process.ledger.pace.step_ns);
  result.set_lost_operations(process.status.ledger_lost());
  return result;
}

// Processes by instance, sorted by what is known of their GPUs.
struct GpuChecks {
  std::set<uint64_t> busy, asked_to_flush, flushed;
};

// A forced flush costs the recording the times of whatever is running, so it is only asked of GPUs that stand still.
GpuChecks FlushIdleGpus(const JobTable& jobs, const LockedJob& job, int64_t flush_after_ns) {
  GpuChecks gpus;
  if (!job->is_recording()) return gpus;
  const HostTime now = jobs.now();
  const int64_t silence_ns = job->stall.last_operation_at ? now - *job->stall.last_operation_at : kLeastHangNs;
  const bool silent = now - job->running()->begin() >= kGpuBusyNs && silence_ns >= flush_after_ns;
  for (auto& [instance, process] : job->processes) {
    if (process.State(now) != pb::PROCESS_RECORDING) continue;
    if (process.ledger.gpu_finished_at && now - *process.ledger.gpu_finished_at < kGpuBusyNs) {
      gpus.busy.insert(instance);
    } else if (silent) {
      gpus.asked_to_flush.insert(instance);
      process.forced_flushes = process.status.flushes_done() + 1;
    }
  }
  jobs.Await(job, [&] {
    for (const uint64_t instance : gpus.asked_to_flush) {
      const TracedProcess* process = job->FindProcess(instance);
      if (process != nullptr && process->status.flushes_done() >= process->forced_flushes)
        gpus.flushed.insert(instance);
    }
    return gpus.flushed == gpus.asked_to_flush || jobs.now() >= now + kForcedFlushWaitNs;
  });
  return gpus;
}

}  // namespace

bool PrefersEvidence(const JobState& job) {
  bool any_operated = false, any_of_those_ended = false;
  for (const auto& [instance, process] : job.processes) {
    any_operated |= process.ledger.operations > 0;
    any_of_those_ended |= process.ledger.operations > 0 && process.ended();
  }
  return job.stall.evidence && (!any_operated || (job.stall.stalled && any_of_those_ended));
}

pb::JobSnapshot SnapshotJob(const JobTable& jobs, Job& job, int64_t flush_after_ns) {
  pb::JobSnapshot snapshot;
  snapshot.set_name(job.id().name);
  snapshot.set_uid(job.id().uid);
  snapshot.set_attempt(job.id().attempt);
  pb::HostSnapshot& host = *snapshot.add_hosts();
  host.set_host(jobs.options().name);
  GpuChecks gpus;
  std::vector<TracedProcess> copies;
  {
    const LockedJob locked(job);
    if (PrefersEvidence(*locked)) return *locked->stall.evidence;
    gpus = FlushIdleGpus(jobs, locked, flush_after_ns);
    host.set_wall_ns(absl::GetCurrentTimeNanos());
    for (const auto& [instance, process] : locked->processes) {
      if (!process.is_launcher()) *host.add_processes() = DescribeLiveness(copies.emplace_back(process), jobs.now());
    }
  }
  for (size_t i = 0; i < copies.size(); ++i) {
    const TracedProcess& process = copies[i];
    pb::ProcessSnapshot& result = *host.mutable_processes(i);
    const bool lives = result.state() == pb::ProcessSnapshot::RUNNING || result.state() == pb::ProcessSnapshot::SILENT;
    if (lives && process.start_ticks != 0 && jobs.options().is_suspended(process.pid)) {
      result.set_state(pb::ProcessSnapshot::SUSPENDED);
    }
    const bool flushed = gpus.flushed.contains(process.instance);
    process.data->AddToSnapshot(kMaxOperationsOfAJob / std::max(result.world_size(), 1U), flushed, result);
    if (gpus.busy.contains(process.instance)) result.mutable_device()->set_state(pb::GpuSnapshot::BUSY);
    result.mutable_device()->set_withheld(gpus.asked_to_flush.contains(process.instance) && !flushed);
  }
  return snapshot;
}

}  // namespace ndtrace
