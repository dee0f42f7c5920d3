#include "daemon/server/job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Agents drain for up to 5 s.
constexpr int64_t kLastBatchWaitNs = 7 * kSecond;
constexpr int64_t kFollowerDelayNs = 2 * kSecond;
constexpr int64_t kDelayPerRankNs = 5 * kMillisecond;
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

// Why no last batch is to be expected from a process, or nothing while one is.
std::string ReasonToGiveUp(const TracedProcess& process, const Member& member, bool overdue) {
  if (process.status.state() == pb::AGENT_OFF) return absl::StrCat("its agent is off: ", process.status.problem());
  // Batches that it had queued may follow the one that says that it is exiting.
  if (process.dead || (process.status.exiting() && process.stream == 0)) {
    if (!member.answered) return "it ended before it began to record";
    return absl::StrCat(process.status.exiting() ? "it exited" : "it died",
                        " before its last records were sent, so its end is missing");
  }
  if (!overdue) return "";
  return member.answered
             ? "its last records did not arrive in time; if it was stopped or stuck, `fetch` may bring them later"
             : "it never answered; it may be stopped or stuck";
}

}  // namespace

pb::ProcessState TracedProcess::State(int64_t now_ns) const {
  if (status.exiting()) return pb::PROCESS_EXITED;
  if (dead) return pb::PROCESS_DEAD;
  if (status.state() == pb::AGENT_OFF) return pb::PROCESS_OFF;
  if (now_ns - heard_ns >= kUnresponsiveNs) return pb::PROCESS_UNRESPONSIVE;
  if (status.state() == pb::AGENT_RECORDING) return pb::PROCESS_RECORDING;
  return status.state() == pb::AGENT_STOPPED ? pb::PROCESS_STOPPED : pb::PROCESS_WATCHING;
}

void Member::SetTallies(const pb::Meta& meta) {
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

void Member::CountLoss(const RecordCounts& counts, const std::string& cause) {
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    if (counts[kind] == 0) continue;
    pb::Tally& tally = TallyOf(*entry.mutable_daemon_losses(), static_cast<pb::RecordKind>(kind));
    (*tally.mutable_lost())[cause] += counts[kind];
  }
}

pb::ProcessEntry Member::Entry() const {
  pb::ProcessEntry result = entry;
  for (const pb::Tally& own : entry.daemon_losses()) {
    pb::Tally& tally = TallyOf(*result.mutable_tallies(), own.kind());
    for (const auto& [cause, count] : own.lost()) (*tally.mutable_lost())[cause] += count;
  }
  // An entry restored from a manifest may say it already.
  if (!absence.empty() && !entry.finished() && !entry.problem().ends_with(absence)) {
    result.set_problem(absl::StrCat(entry.problem(), entry.problem().empty() ? "" : "; ", absence));
  }
  return result;
}

uint64_t Member::LostRecords() const {
  const pb::ProcessEntry whole = Entry();
  uint64_t lost = 0;
  for (const pb::Tally& tally : whole.tallies()) {
    for (const auto& [cause, count] : tally.lost()) lost += count;
  }
  return lost;
}

void Recording::SaveBy(int64_t time_ns) { save_by_ns = save_by_ns == 0 ? time_ns : std::min(save_by_ns, time_ns); }

Member& Recording::Enrol(const TracedProcess& process) {
  Member& member = members[process.instance];
  member.entry.set_instance(process.instance);
  if (process.rank) member.entry.set_rank(*process.rank);
  member.entry.set_world_size(process.world_size);
  member.entry.set_to_host_ns(process.to_host_ns);
  member.entry.set_pid(process.pid);
  member.entry.set_start_ticks(process.start_ticks);
  member.entry.set_exited(process.status.exiting());
  return member;
}

pb::Manifest Recording::Manifest() const {
  pb::Manifest manifest = head;
  for (const auto& [instance, member] : members) *manifest.add_processes() = member.Entry();
  manifest.set_skip_steps(window.StepsLeftToSkip());
  manifest.set_steps(window.asked.steps);
  if (window.postponed) manifest.add_notes(window.SkipNote());
  if (ran_out) manifest.add_notes("The recording ended by itself, as no process was left to record.");
  return manifest;
}

bool TracedProcess::Launched(const TracedProcess& other) const {
  return !ended() && uid == other.uid && (other.rank || other.communicates) &&
         (!rank || (other.has_local_rank && !has_local_rank)) && std::ranges::count(other.ancestors, pid) > 0;
}

bool Job::is_launcher() const {
  return !processes.empty() &&
         std::all_of(processes.begin(), processes.end(), [](const auto& each) { return each.second->is_launcher(); });
}

bool Job::alive() const {
  return std::any_of(processes.begin(), processes.end(), [](const auto& each) { return !each.second->ended(); });
}

std::shared_ptr<Recording> Job::running() const {
  return recordings.empty() || recordings.back()->ended() ? nullptr : recordings.back();
}

std::shared_ptr<Recording> Job::DefaultRecording() const {
  if (watch.sampling) return recordings.back();
  const auto own =
      std::find_if(recordings.rbegin(), recordings.rend(), [](const auto& one) { return !one->automatic; });
  return own != recordings.rend() && !(*own)->collected ? *own : recordings.back();
}

void JobStall::NoteProgress(int64_t now_ns) {
  if (operated_ns) longest_pause_ns = std::max(longest_pause_ns, now_ns - *operated_ns);
  operated_ns = now_ns;
  recheck_ns = 0;
  stalled = crash_seen = false;
  evidence.reset();
}

int64_t Job::StepNs() const {
  int64_t step_ns = 0;
  for (const auto& [instance, process] : processes) step_ns = std::max(step_ns, process->pace.step_ns);
  return step_ns;
}

int64_t Job::TurnNs() const {
  int lowest = kMaxRanks;
  for (const auto& [instance, process] : processes) {
    if (!process->is_launcher()) lowest = std::min(lowest, process->rank.value_or(kMaxRanks));
  }
  return lowest == 0 || lowest == kMaxRanks ? 0 : kFollowerDelayNs + lowest * kDelayPerRankNs;
}

pb::JobSummary Job::Summary(int64_t now_ns) const {
  pb::JobSummary summary;
  if (stall.stalled && alive()) summary.set_stalled_ns(now_ns - stall.operated_ns.value_or(now_ns));
  for (const auto& recording : recordings) {
    if (recording->automatic) *summary.mutable_automatic() = *recording->automatic;
  }
  if (watch.sampling && alive()) summary.set_every_ns(watch.sampling->every_ns());
  summary.set_name(name);
  summary.set_uid(uid);
  summary.set_attempt(attempt);
  summary.set_alive(alive());
  summary.set_recording(running() != nullptr);
  for (const auto& [instance, process] : processes) {
    if (process->is_launcher()) continue;
    summary.set_processes(summary.processes() + 1);
    if (process->rank) summary.add_ranks(*process->rank);
    summary.set_world_size(std::max<uint32_t>(summary.world_size(), process->world_size));
  }
  if (processes.empty() && stall.evidence) {
    for (const pb::ProcessSnapshot& process : stall.evidence->hosts(0).processes()) {
      summary.set_processes(summary.processes() + 1);
      if (process.has_rank()) summary.add_ranks(process.rank());
      summary.set_world_size(std::max(summary.world_size(), process.world_size()));
    }
  }
  std::sort(summary.mutable_ranks()->begin(), summary.mutable_ranks()->end());
  return summary;
}

pb::ProcessStatus Job::Describe(const TracedProcess& process, int64_t now_ns) const {
  pb::ProcessStatus result;
  if (process.rank) result.set_rank(*process.rank);
  result.set_pid(process.pid);
  result.set_gpu(process.gpu);
  result.set_state(process.State(now_ns));
  result.set_operations(process.operations);
  result.set_operation_bytes(process.operation_bytes);
  result.set_lost_operations(process.status.ledger_lost());
  if (const Pace& pace = process.pace; pace.period != 0) {
    result.set_steps(pace.steps());
    result.set_step_ns(pace.step_ns);
    if (pace.stepped_ns != 0) result.set_since_step_ns(now_ns - process.to_host_ns - pace.stepped_ns);
    if (process.ledger_from_start && process.status.ledger_lost() == 0) result.set_lag_steps(0);
  }
  result.set_lost_records(process.status.ledger_lost());
  result.set_problem(process.refusal.empty() ? process.status.problem() : process.refusal);
  if (!recordings.empty() && recordings.back()->members.contains(process.instance)) {
    const Member& member = recordings.back()->members.at(process.instance);
    result.set_lost_records(member.LostRecords());
    if (result.problem().empty()) result.set_problem(member.Entry().problem());
  }
  if (result.problem().empty() && result.state() == pb::PROCESS_UNRESPONSIVE) {
    result.set_problem(absl::StrCat("silent for ", FormatDuration(now_ns - process.heard_ns)));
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
  // A rank whose step consists of equal parts, as a pipeline's last stage may, counts those: at least twice as many.
  const uint64_t median = counted[(counted.size() - 1) / 2]->steps();
  for (; counted.back()->steps() > median + median / 2 + 1; counted.pop_back()) counted.back()->clear_lag_steps();
  for (pb::ProcessStatus* process : counted) process->set_lag_steps(counted.back()->steps() - process->steps());
}

void Job::Advance(int64_t now_ns, bool outlives_members) {
  const std::shared_ptr<Recording> recording = running();
  if (!recording) return;
  pb::Manifest& head = recording->head;
  const bool stopped = !recording->Wanted(now_ns);
  bool waiting = false;
  for (auto& [instance, member] : recording->members) {
    if (member.settled) continue;
    const auto found = processes.find(instance);
    if (found != processes.end()) {
      // After a restart of the daemon the deadline may be long past, and a process still needs time to reconnect.
      const bool overdue = stopped && now_ns - head.stop_ns() >= kLastBatchWaitNs &&
                           (found->second->stream != 0 || now_ns - found->second->heard_ns >= kUnresponsiveNs);
      member.absence = ReasonToGiveUp(*found->second, member, overdue);
    }
    member.settled = found == processes.end() || !member.absence.empty();
    if (member.settled) recording->SaveBy(now_ns);
    waiting |= !member.settled;
  }
  if (waiting || (outlives_members && !stopped)) return;
  recording->ran_out = !stopped && !recording->stop_asked;
  if (stopped && head.default_limit() && recording->window.counting) {
    head.add_notes(recording->window.LimitNote(head.stop_ns() - head.begin_ns()));
  } else if (stopped && head.default_limit()) {
    head.add_notes(absl::StrCat("The recording ended by itself at the daemon's limit of ",
                                FormatDuration(head.stop_ns() - head.begin_ns()),
                                "; `start --duration` records for longer."));
  }
  head.set_end_ns(std::max(head.begin_ns(), stopped ? head.stop_ns() : now_ns));
  recording->SaveBy(now_ns);
}

}  // namespace ndtrace
