#include "daemon/analysis/hang/hang.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/analysis/hang/diagnosis.h"
#include "daemon/analysis/hang/dump_diagnosis.h"
#include "daemon/analysis/hang/hardware_events.h"
#include "daemon/analysis/hang/kernel_waits.h"
#include "daemon/timeline/job/warnings.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

void SetStateAndSummary(const SnapshotRanks& job, Hang& hang, bool all_ended) {
  const auto any = [&](auto holds) { return std::ranges::any_of(job.processes, holds); };
  const bool graphs = any([](auto* each) { return each->ledger().graphs(); });
  const std::string silence = "No NCCL operation has been enqueued for " + FormatDuration(hang.quiet_ns);
  if (graphs) {
    hang.warnings.emplace_back("The job has NCCL operations in CUDA graphs, whose replays may not reach the ledger.");
  }
  if (any([](auto* each) { return each->ledger().unlisted(); })) {
    hang.warnings.emplace_back(
        "The job has one-sided operations or copy-engine collectives, and a wait in one of those cannot be seen.");
  }
  std::vector<GlobalRank> withheld;
  for (int node = 0; node < job.size(); ++node) {
    const pb::ProcessSnapshot& process = *job.processes[node];
    if (process.device().withheld() && process.state() == pb::ProcessSnapshot::RUNNING)
      withheld.push_back(job.ranks[node]);
  }
  if (!withheld.empty()) {
    hang.warnings.push_back(absl::StrCat(
        "CUPTI gives no records on ", NameRanks(withheld),
        ", so a stuck kernel there cannot be named. It does so while a thread waits for "
        "its GPU in a copy to pageable memory, as in Tensor.tolist(). `info cuda kernels` in cuda-gdb names it; "
        "for next time, call torch.cuda.synchronize() before such a copy."));
  }
  if (all_ended) {
    hang.state = "ended";
    hang.summary =
        hang.findings.empty() ? "The job has ended, and no rank stands out as the cause." : "The job has ended.";
  } else if (!hang.findings.empty()) {
    hang.state = "hung";
    hang.summary = silence + ".";
  } else if (!job.missing_ranks.empty()) {
    hang.state = "inconclusive";
    hang.summary = silence + ", and some ranks' ledgers are lacking. If they are on other hosts, see --hosts.";
  } else if (!any([](auto* each) { return each->device().state() == pb::GpuSnapshot::UNKNOWN; })) {
    hang.state = "paused";
    hang.summary = silence + ", and no rank waits for another in NCCL.";
  } else {
    hang.state = "inconclusive";
    if (graphs) {
      hang.summary = silence + ", which is no sign of a hang while graphs are replayed.";
    } else if (!withheld.empty()) {
      hang.summary = silence + ", and every operation was entered by all its ranks. Some GPU is likely to be stuck.";
    } else {
      hang.summary = silence +
                     ", and every operation was entered by all its ranks. Either they share a pause, such as a "
                     "checkpoint, or all entered and none finished. A recording begun before the silence tells which.";
    }
  }
}

void AddThreads(const SnapshotRanks& job, Hang& hang) {
  // Each root takes a pass over all threads.
  constexpr size_t kMostRootsWithThreads = 256;
  const std::vector<FoldedThread> threads = FoldThreads(job);
  std::vector<GlobalRank> roots;
  for (const HangFinding& finding : hang.findings)
    roots.insert(roots.end(), finding.ranks.begin(), finding.ranks.end());
  std::ranges::sort(roots);
  size_t count = 0;
  for (HangFinding& finding : hang.findings) {
    for (HangRoot& root : finding.roots) {
      if (count++ < kMostRootsWithThreads) root.threads = ThreadsOfRoot(threads, root.rank, roots);
    }
  }
  hang.other_threads = MainThreadsBeside(threads, roots);
}

}  // namespace

const FoldedThread* HangRoot::ThreadInLoader() const {
  const auto loads = [](const StackFrame& frame) { return frame.loads_data(); };
  if (threads.empty() || threads[0].role != FoldedThread::kMain || std::ranges::none_of(threads[0].stack, loads))
    return nullptr;
  for (const FoldedThread& thread : threads) {
    // A forked worker has its parent's frames too, but those lie outside the loader's.
    const auto own = std::ranges::find_if(thread.stack, &StackFrame::is_users);
    if (thread.role == FoldedThread::kChildPython && std::any_of(own, thread.stack.end(), loads)) return &thread;
  }
  return &threads.front();
}

absl::StatusOr<Hang> AnalyseHang(const pb::JobSnapshot& snapshot, const CommunicationNames& names) {
  Hang hang{.job = snapshot.name(), .attempt = snapshot.attempt()};
  const std::optional<pb::JobSnapshot> marked = WithKernelWaitsMarked(snapshot, names, hang.warnings);
  NDT_ASSIGN_OR_RETURN(const SnapshotRanks job, SnapshotRanks::FromSnapshot(marked ? *marked : snapshot));
  hang.ranks = job.size();
  hang.of_dumps = std::ranges::any_of(job.processes, &pb::ProcessSnapshot::has_dump);
  hang.missing_ranks = job.missing_ranks;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    if (!host.problem().empty()) hang.failed_hosts.emplace_back(host.host(), host.problem());
  }
  if (!hang.missing_ranks.empty())
    hang.warnings.push_back(
        absl::StrCat("There is no ", hang.of_dumps ? "dump" : "ledger", " of ", NameRanks(hang.missing_ranks), "."));
  if (hang.of_dumps) {
    DiagnoseDumps(job, hang);
    AddThreads(job, hang);
    return hang;
  }

  hang.quiet_ns = job.size() == 0 ? 0 : kMaxTime;
  int64_t step_ns = 0;
  std::set<const pb::ProcessSnapshot*> counted;
  bool all_ended = job.size() > 0, all_busy = job.size() > 0, halted = false, communicates = false;
  for (int node = 0; node < job.size(); ++node) {
    const pb::ProcessSnapshot& process = *job.processes[node];
    hang.quiet_ns = std::min(hang.quiet_ns, process.quiet_ns() + job.AgeNs(node));
    if (counted.insert(job.whole_processes[node]).second) hang.lost_operations += process.lost_operations();
    step_ns = std::max(step_ns, process.step_ns());
    all_ended &= job.Ended(node);
    all_busy &= process.device().state() == pb::GpuSnapshot::BUSY;
    halted |= process.state() != pb::ProcessSnapshot::RUNNING;
    communicates |= !process.ledger().channels().empty() || process.ledger().graphs() ||
                    process.device().state() == pb::GpuSnapshot::STUCK ||
                    process.device().state() == pb::GpuSnapshot::COMMUNICATING;
  }
  const int64_t pause_ns = std::max(kLeastHangNs, 2 * step_ns);
  hang.threshold_ns = halted ? kLeastHangNs : pause_ns;
  if (!communicates && !halted) {
    hang.state = "inconclusive";
    hang.summary = "No NCCL operation of the job has reached a daemon, so there is nothing to judge by.";
  } else if (!all_ended && (hang.quiet_ns < hang.threshold_ns || all_busy)) {
    hang.state = "progressing";
    hang.summary = absl::StrCat(
        "The job is making progress: its last NCCL operation was enqueued ", FormatDuration(hang.quiet_ns),
        " ago, and ",
        all_busy ? "its GPUs are finishing work" : "a silence counts from " + FormatDuration(hang.threshold_ns), ".");
  } else {
    DiagnoseHang(job, pause_ns, hang);
    SetStateAndSummary(job, hang, all_ended);
    AddThreads(job, hang);
    AddHardwareEvents(job, hang);
  }
  return hang;
}

}  // namespace ndtrace
