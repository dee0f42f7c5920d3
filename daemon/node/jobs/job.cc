#include "daemon/node/jobs/job.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/limits.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Heartbeats come every 100 ms.
constexpr int64_t kUnresponsiveNs = 3 * kSecond;
// A dead process's last batches may still be in its socket, which a forked child may hold open for ever.
constexpr int64_t kSocketDrainNs = kSecond;
// A process whose pid cannot be seen counts as dead after this long without a stream.
constexpr int64_t kPresumedDeadNs = 10 * kSecond;
// Agents drain for up to 5 s.
constexpr int64_t kLastBatchWaitNs = 7 * kSecond;
constexpr int64_t kLeastBackoffNs = 2 * kSecond;
constexpr int64_t kBackoffPerRankNs = 5 * kMillisecond;
constexpr int64_t kFlushOverdueNs = kSecond;
constexpr int64_t kWriteOverdueNs = 3 * kSecond;
constexpr char kWithheldProblem[] =
    "CUPTI gives no records, as happens while a thread waits for its GPU in a copy such as Tensor.tolist(), so `hang` "
    "cannot name a stuck kernel. `info cuda kernels` in cuda-gdb can; for next time, call torch.cuda.synchronize() "
    "before such a copy";
constexpr size_t kParsedSnapshotFactor = 8;  // A parsed snapshot's size against its serialised one.
constexpr size_t kMaxLossCauses = 32;
constexpr size_t kMaxCauseBytes = 64;

pb::Tally& TallyOf(google::protobuf::RepeatedPtrField<pb::Tally>& tallies, pb::RecordKind kind) {
  for (pb::Tally& tally : tallies) {
    if (tally.kind() == kind) return tally;
  }
  pb::Tally& tally = *tallies.Add();
  tally.set_kind(kind);
  return tally;
}

// Why a process's last batch will not come. The result is empty while it still may.
std::string ReasonToGiveUp(const TracedProcess& process, const RecordedProcess& recorded, bool overdue) {
  if (process.status.state() == pb::AGENT_OFF) return absl::StrCat("its agent is off: ", process.status.problem());
  if (recorded.unwritten > 0 && (overdue || process.ended())) {
    return overdue ? "its last records are waiting for the daemon's disk; `fetch` may bring them later" : "";
  }
  // Batches that it had queued may follow the one that says that it is exiting.
  if (process.dead || (process.status.exiting() && process.stream == 0)) {
    if (!recorded.began) return "it ended before it began to record";
    return absl::StrCat(process.status.exiting() ? "it exited" : "it died",
                        " before its last records were sent, so its end is missing");
  }
  if (!overdue) return "";
  return recorded.began
             ? "its last records did not arrive in time; if it was stopped or stuck, `fetch` may bring them later"
             : "it never answered; it may be stopped or stuck";
}

}  // namespace

pb::ProcessState TracedProcess::State(HostTime now) const {
  if (status.exiting()) return pb::PROCESS_EXITED;
  if (dead) return pb::PROCESS_DEAD;
  if (status.state() == pb::AGENT_OFF) return pb::PROCESS_OFF;
  if (now - last_batch_at >= kUnresponsiveNs) return pb::PROCESS_UNRESPONSIVE;
  if (status.state() == pb::AGENT_RECORDING) return pb::PROCESS_RECORDING;
  return status.state() == pb::AGENT_STOPPED ? pb::PROCESS_STOPPED : pb::PROCESS_WATCHING;
}

bool TracedProcess::Launched(const TracedProcess& other) const {
  const bool has_own_rank =
      other.ledger.has_communicators || (other.rank && (!rank || (!other.local_rank.empty() && local_rank.empty())));
  return !ended() && uid == other.uid && has_own_rank && std::ranges::count(other.ancestors, pid) > 0;
}

bool TracedProcess::RecordsAreWithheld(HostTime now) const {
  return State(now) == pb::PROCESS_RECORDING && forced_flushes > status.flushes_done() &&
         last_batch_at - flush_asked_at >= kFlushOverdueNs;
}

bool TracedProcess::MayHaveDied(HostTime now) const {
  return !dead && (stream == 0 || now - last_batch_at >= kSocketDrainNs);
}

void TracedProcess::MarkIfDead(uint64_t present_start_ticks, HostTime now) {
  dead |= start_ticks == 0 ? stream == 0 && now - last_batch_at >= kPresumedDeadNs
                           : present_start_ticks != start_ticks && MayHaveDied(now);
}

void RecordedProcess::SetTallies(const pb::Meta& meta) {
  for (const pb::Tally& sent : meta.tallies()) {
    if (!pb::RecordKind_IsValid(sent.kind())) continue;
    pb::Tally& kept = TallyOf(*entry.mutable_tallies(), sent.kind());
    kept.set_produced(sent.produced());
    kept.clear_lost();
    for (const auto& [cause, count] : sent.lost()) {
      const bool fits = kept.lost_size() < kMaxLossCauses && cause.size() <= kMaxCauseBytes;
      (*kept.mutable_lost())[fits ? cause : "other"] += count;
    }
  }
}

void RecordedProcess::CountLoss(const RecordCounts& counts, const std::string& cause) {
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    if (counts[kind] == 0) continue;
    pb::Tally& tally = TallyOf(*entry.mutable_daemon_losses(), static_cast<pb::RecordKind>(kind));
    (*tally.mutable_lost())[cause] += counts[kind];
  }
}

pb::ProcessEntry RecordedProcess::ManifestEntry() const {
  pb::ProcessEntry result = entry;
  for (const pb::Tally& own : entry.daemon_losses()) {
    pb::Tally& tally = TallyOf(*result.mutable_tallies(), own.kind());
    for (const auto& [cause, count] : own.lost()) (*tally.mutable_lost())[cause] += count;
  }
  // An entry restored from a manifest may say it already.
  if (!give_up_reason.empty() && !entry.finished() && !entry.problem().ends_with(give_up_reason)) {
    result.set_problem(absl::StrCat(entry.problem(), entry.problem().empty() ? "" : "; ", give_up_reason));
  }
  return result;
}

uint64_t RecordedProcess::LostRecords() const {
  const pb::ProcessEntry whole = ManifestEntry();
  uint64_t lost = 0;
  for (const pb::Tally& tally : whole.tallies()) {
    for (const auto& [cause, count] : tally.lost()) lost += count;
  }
  return lost;
}

int64_t Recording::AgeNs() const { return absl::GetCurrentTimeNanos() - head.begin_ns() - head.host_to_wall_ns(); }

void Recording::StopAt(HostTime time, HostTime now) {
  head.set_stop_ns(time);
  head.set_default_limit(false);
  SaveBy(now);
}

RecordedProcess& Recording::Enroll(const TracedProcess& process) {
  RecordedProcess& recorded = processes[process.instance];
  recorded.entry.set_instance(process.instance);
  recorded.entry.clear_rank();
  if (process.rank) recorded.entry.set_rank(*process.rank);
  recorded.entry.set_world_size(process.world_size);
  recorded.entry.set_to_host_ns(process.to_host_ns);
  recorded.entry.set_pid(process.pid);
  recorded.entry.set_start_ticks(process.start_ticks);
  recorded.entry.set_exited(process.status.exiting());
  return recorded;
}

pb::Manifest Recording::Manifest() const {
  pb::Manifest manifest = head;
  for (const auto& [instance, recorded] : processes) *manifest.add_processes() = recorded.ManifestEntry();
  manifest.set_skip_steps(window.StepsLeftToSkip());
  manifest.set_steps(window.length.steps);
  if (window.postponed) manifest.add_notes(window.SkipNote());
  if (ran_out_of_processes) manifest.add_notes("The recording ended by itself, as no process was left to record.");
  return manifest;
}

bool JobState::is_launcher() const {
  return !processes.empty() &&
         std::ranges::all_of(processes, [](const auto& each) { return each.second.is_launcher(); });
}

bool JobState::alive() const {
  return std::ranges::any_of(processes, [](const auto& each) { return !each.second.ended(); });
}

Recording* JobState::FindRecording(const PartFolder& folder) {
  const auto found = std::ranges::find(recordings, &folder, [](const Recording& each) { return each.folder.get(); });
  return found != recordings.end() ? &*found : nullptr;
}

TracedProcess* JobState::FindProcess(uint64_t instance) {
  const auto found = processes.find(instance);
  return found != processes.end() ? &found->second : nullptr;
}

void JobState::UpdateRanks() {
  std::map<std::pair<GlobalRank, uint64_t>, std::set<int>> comm_ranks;  // By launcher's rank and communicator.
  std::map<std::pair<GlobalRank, bool>, std::set<uint64_t>> hashes;  // By launcher's rank, and whether they have ended.
  std::set<GlobalRank> inherited;
  for (const auto& [instance, process] : processes) {
    if (!process.launcher_rank || !process.ledger.widest) continue;
    std::set<int>& ranks = comm_ranks[{*process.launcher_rank, process.ledger.widest->hash}];
    ranks.insert(process.ledger.widest->rank);
    hashes[{*process.launcher_rank, process.ended()}].insert(process.ledger.widest->hash);
    if (ranks.size() > 1) inherited.insert(*process.launcher_rank);
  }
  for (auto& [instance, process] : processes) {
    process.rank = process.launcher_rank;
    process.world_size = process.launcher_world_size;
    if (!process.launcher_rank || !inherited.contains(*process.launcher_rank)) continue;
    const std::optional<CommunicatorPlace>& widest = process.ledger.widest;
    // The world has all of a task's workers, and more than those if there are more tasks.
    const bool is_world =
        widest && hashes[{*process.launcher_rank, process.ended()}].size() == 1 &&
        (process.launcher_world_size <= 1 || widest->size != comm_ranks[{*process.launcher_rank, widest->hash}].size());
    process.rank = is_world ? std::optional(GlobalRank{widest->rank}) : std::nullopt;
    process.world_size = is_world ? widest->size : 0;
  }
  Recording* recording = running();
  for (const auto& [instance, process] : processes) {
    if (recording != nullptr && recording->processes.contains(instance)) recording->Enroll(process);
  }
}

void StallState::NoteProgress(HostTime now) {
  if (last_operation_at) longest_pause_ns = std::max(longest_pause_ns, now - *last_operation_at);
  last_operation_at = now;
  recheck_at = {};
  stalled = crash_seen = false;
  evidence.reset();
}

void StallState::KeepEvidence(pb::JobSnapshot snapshot, std::string name) {
  evidence_bytes = kParsedSnapshotFactor * snapshot.ByteSizeLong();
  evidence = std::make_shared<const pb::JobSnapshot>(std::move(snapshot));
  evidence_name = std::move(name);
}

bool StallState::HasEvidenceOfStall() const {
  return evidence && (stalled || std::ranges::any_of(evidence->hosts(0).processes(), [](const auto& process) {
                        return process.state() != pb::ProcessSnapshot::DEAD &&
                               process.state() != pb::ProcessSnapshot::EXITED;
                      }));
}

int64_t JobState::StepNs() const {
  int64_t step_ns = 0;
  for (const auto& [instance, process] : processes) step_ns = std::max(step_ns, process.ledger.progress.step_ns);
  return step_ns;
}

int64_t JobState::BackoffNs() const {
  int lowest = kMaxRanks;
  for (const auto& [instance, process] : processes) {
    if (!process.is_launcher()) lowest = std::min(lowest, process.rank ? *process.rank : kMaxRanks);
  }
  return lowest == 0 || lowest == kMaxRanks ? 0 : kLeastBackoffNs + lowest * kBackoffPerRankNs;
}

pb::JobSummary JobState::Summary(HostTime now) const {
  pb::JobSummary summary;
  if (stall.stalled && alive()) summary.set_stalled_ns(now - stall.last_operation_at.value_or(now));
  for (const Recording& recording : recordings) {
    if (recording.automatic) *summary.mutable_automatic() = *recording.automatic;
  }
  if (captures.sampling && alive()) summary.set_every_ns(captures.sampling->every_ns());
  *summary.mutable_condition() = condition;
  summary.set_name(id.name);
  summary.set_uid(id.uid);
  summary.set_attempt(id.attempt);
  summary.set_alive(alive());
  summary.set_recording(is_recording());
  const auto add_process = [&](std::optional<GlobalRank> rank, uint32_t world_size) {
    summary.set_processes(summary.processes() + 1);
    if (rank) summary.add_ranks(*rank);
    summary.set_world_size(std::max(summary.world_size(), world_size));
  };
  for (const auto& [instance, process] : processes) {
    if (!process.is_launcher()) add_process(process.rank, process.world_size);
  }
  if (processes.empty() && stall.evidence) {
    for (const auto& process : stall.evidence->hosts(0).processes()) add_process(RankOf(process), process.world_size());
  }
  std::sort(summary.mutable_ranks()->begin(), summary.mutable_ranks()->end());
  return summary;
}

pb::ProcessStatus JobState::Describe(const TracedProcess& process, HostTime now) const {
  pb::ProcessStatus result;
  if (process.rank) result.set_rank(*process.rank);
  result.set_pid(process.pid);
  result.set_gpu(process.gpus);
  result.set_state(process.State(now));
  *result.mutable_nccl() = process.ledger.nccl;
  result.set_operations(process.ledger.operations);
  result.set_operation_bytes(process.ledger.operation_bytes);
  result.set_lost_operations(process.status.ledger_lost());
  if (process.ledger.operations > 0 && !process.ended()) result.set_quiet_ns(now - process.last_operation_at);
  if (const StepProgress& progress = process.ledger.progress; progress.period != 0) {
    result.set_steps(progress.steps());
    result.set_step_ns(progress.step_ns);
    if (progress.stepped_ns != 0) result.set_since_step_ns(process.OnOwnClock(now) - ProcessTime{progress.stepped_ns});
    if (process.ledger.from_start && process.status.ledger_lost() == 0) result.set_lag_steps(0);
  }
  result.set_lost_records(process.status.ledger_lost());
  result.set_problem(process.refusal.empty() ? process.status.problem() : process.refusal);
  if (process.status.has_detach()) *result.mutable_detach() = process.status.detach();
  if (process.RecordsAreWithheld(now)) result.set_problem(kWithheldProblem);
  if (!recordings.empty() && recordings.back().processes.contains(process.instance)) {
    const RecordedProcess& recorded = recordings.back().processes.at(process.instance);
    result.set_lost_records(recorded.LostRecords());
    if (recorded.unwritten > 0 && now - recorded.written_at >= kWriteOverdueNs) {
      result.set_problem(absl::StrCat("the daemon's disk has taken none of its records for ",
                                      FormatDuration(now - recorded.written_at)));
    }
    if (result.problem().empty()) result.set_problem(recorded.ManifestEntry().problem());
  }
  if (result.problem().empty() && result.state() == pb::PROCESS_UNRESPONSIVE) {
    result.set_problem(absl::StrCat("silent for ", FormatDuration(now - process.last_batch_at),
                                    process.suspended ? ", and stopped by a signal or a debugger" : ""));
  }
  return result;
}

void SetLags(const std::vector<pb::HostStatus*>& hosts) {
  std::vector<pb::ProcessStatus*> counted;
  for (pb::HostStatus* host : hosts) {
    for (pb::ProcessStatus& process : *host->mutable_processes()) {
      if (process.has_lag_steps()) counted.push_back(&process);
    }
  }
  if (counted.empty()) return;
  std::ranges::sort(counted, {}, &pb::ProcessStatus::steps);
  // A rank whose step consists of equal parts, such as a last pipeline stage, counts at least twice too many steps.
  const uint64_t median = counted[(counted.size() - 1) / 2]->steps();
  for (; counted.back()->steps() > median + median / 2 + 1; counted.pop_back()) counted.back()->clear_lag_steps();
  for (pb::ProcessStatus* process : counted) process->set_lag_steps(counted.back()->steps() - process->steps());
}

void JobState::EndRecordingIfDue(HostTime now) {
  Recording* recording = running();
  if (!recording) return;
  pb::Manifest& head = recording->head;
  const bool stopped = !recording->IsActive(now);
  bool waiting = false;
  for (auto& [instance, recorded] : recording->processes) {
    if (recorded.done) continue;
    const TracedProcess* process = FindProcess(instance);
    if (process != nullptr) {
      // After a restart of the daemon the deadline may be long past, and a process still needs time to reconnect.
      const bool overdue = stopped && now - recording->stop() >= kLastBatchWaitNs &&
                           (process->stream != 0 || now - process->last_batch_at >= kUnresponsiveNs);
      recorded.give_up_reason = ReasonToGiveUp(*process, recorded, overdue);
    }
    recorded.done = process == nullptr || !recorded.give_up_reason.empty();
    if (recorded.done) recording->SaveBy(now);
    waiting |= !recorded.done;
  }
  if (waiting || (recordings_stay_open && !stopped)) return;
  recording->ran_out_of_processes = !stopped && !recording->stop_requested;
  if (stopped && head.default_limit() && recording->window.counting) {
    head.add_notes(recording->window.LimitNote(head.stop_ns() - head.begin_ns()));
  } else if (stopped && head.default_limit()) {
    head.add_notes(absl::StrCat("The recording ended by itself at the daemon's limit of ",
                                FormatDuration(head.stop_ns() - head.begin_ns()),
                                "; `start --duration` records for longer."));
  }
  head.set_end_ns(std::max(recording->begin(), stopped ? recording->stop() : now));
  recording->SaveBy(now);
}

}  // namespace ndtrace
