#include "base/status.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/replies.h"
#include "daemon/analysis/hang/hang.h"

namespace ndtrace {
namespace {

// For the headings and notes around the ranks.
constexpr int kReservedLines = 11;
constexpr int64_t kWatchPatienceNs = 60 * kSecond;
constexpr int64_t kHangRenewalNs = 10 * kSecond;

// What `hang` last said of the ranks. A snapshot costs far more than a status, so `--watch` uses each for a while.
struct HangProblems {
  std::map<int, std::string> by_rank;
  int64_t renew_at_ns = 0;
};

std::map<int, std::string> AskHangProblems(const Client& client, const pb::JobSelector& job) {
  const absl::StatusOr<pb::JobSnapshot> snapshot = client.Snapshot(job);
  const absl::StatusOr<Hang> hang = snapshot.ok() ? AnalyseHang(*snapshot) : snapshot.status();
  std::map<int, std::string> problems;
  if (!hang.ok() || hang->state != "hung") return problems;
  for (const GlobalRank rank : hang->victims) problems[rank] = "waits for another rank";
  for (const HangFinding& finding : hang->findings) {
    for (const GlobalRank rank : finding.candidates) problems[rank] = "may hold the others up: " + finding.cause;
    for (const GlobalRank rank : finding.ranks) problems[rank] = "holds the others up: " + finding.cause;
  }
  return problems;
}

absl::StatusOr<pb::StatusReply> AskStatus(const ControlOptions& options, HangProblems& problems) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.runtime_dir));
  NDT_ASSIGN_OR_RETURN(pb::StatusReply reply, client.Status(options.job));
  // A snapshot makes CUPTI give up the times of running kernels, so a recorded job is left alone until it has stalled.
  const auto is_spared = [](const pb::HostStatus& host) {
    return host.job().recording() && host.job().stalled_ns() == 0;
  };
  if (UnusualSilenceNs(reply) == 0 || std::ranges::any_of(reply.hosts(), is_spared)) {
    problems = {};
  } else if (MonotonicNs() >= problems.renew_at_ns) {
    problems = {AskHangProblems(client, options.job), MonotonicNs() + kHangRenewalNs};
  }
  for (pb::HostStatus& host : *reply.mutable_hosts()) {
    for (pb::ProcessStatus& process : *host.mutable_processes()) {
      const auto found = process.has_rank() ? problems.by_rank.find(process.rank()) : problems.by_rank.end();
      if (found == problems.by_rank.end() || process.state() >= pb::PROCESS_EXITED) continue;
      process.set_problem(absl::StrCat(found->second, process.problem().empty() ? "" : "; ", process.problem()));
    }
  }
  return reply;
}

// Keeps the ranks that are in trouble, and then those that lag most. Gives how many it removed.
size_t KeepWorstRanks(pb::StatusReply& reply, size_t count) {
  std::vector<const pb::ProcessStatus*> all;
  for (const pb::HostStatus& host : reply.hosts()) {
    for (const pb::ProcessStatus& process : host.processes()) all.push_back(&process);
  }
  if (all.size() <= count) return 0;
  std::ranges::stable_sort(all, std::greater(), [](const pb::ProcessStatus* process) {
    return std::pair(process->state() > pb::PROCESS_STOPPED && process->state() != pb::PROCESS_EXITED,
                     process->lag_steps());
  });
  const std::set<const pb::ProcessStatus*> kept(all.begin(), all.begin() + count);
  for (pb::HostStatus& host : *reply.mutable_hosts()) {
    google::protobuf::RepeatedPtrField<pb::ProcessStatus> shown;
    for (const pb::ProcessStatus& process : host.processes()) {
      if (kept.contains(&process)) *shown.Add() = process;
    }
    host.mutable_processes()->Swap(&shown);
  }
  return all.size() - count;
}

std::string WatchFrame(pb::StatusReply reply, bool json) {
  if (json) return OnOneLine(FormatStatus(reply, true));
  winsize screen{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) != 0) return FormatStatus(reply, false) + "\n";
  const size_t hidden = screen.ws_row == 0 ? 0 : KeepWorstRanks(reply, std::max(screen.ws_row - kReservedLines, 1));
  // Home and clear; long lines are cut instead of wrapped.
  return absl::StrCat("\033[H\033[J\033[?7l", FormatStatus(reply, false), "\033[?7h",
                      hidden == 0 ? "" : absl::StrCat("Not shown: ", Plural(hidden, "rank"), " that lag no more.\n"));
}

absl::Status WatchStatus(StatusOptions options, absl::StatusOr<pb::StatusReply> reply, HangProblems problems) {
  // It stays with this job when another appears.
  options.control.job.set_name(reply->hosts(0).job().name());
  options.control.job.set_uid(reply->hosts(0).job().uid());
  for (int64_t answered_ns = 0;; reply = AskStatus(options.control, problems)) {
    if (reply.ok()) {
      answered_ns = MonotonicNs();
      if (!(std::cout << WatchFrame(*reply, options.control.json) << std::flush)) {
        return absl::UnavailableError("cannot write the output");
      }
      const auto may_live = [](const pb::HostStatus& host) { return host.job().alive(); };
      if (std::ranges::none_of(reply->hosts(), may_live)) return absl::OkStatus();
    } else {
      // A restarted daemon knows the job again once its agents have reconnected.
      if (MonotonicNs() - answered_ns > kWatchPatienceNs + options.interval_ns) return reply.status();
      std::cerr << "Trying again: " << Printable(absl::StrCat(reply.status().message())) << "\n";
    }
    std::this_thread::sleep_for(std::chrono::nanoseconds(options.interval_ns));
  }
}

}  // namespace

absl::Status RunStatus(const StatusOptions& options) {
  HangProblems problems;
  NDT_ASSIGN_OR_RETURN(const pb::StatusReply reply, AskStatus(options.control, problems));
  if (options.watch && !reply.hosts().empty()) return WatchStatus(options, reply, problems);
  std::cout << FormatStatus(reply, options.control.json);
  return absl::OkStatus();
}

}  // namespace ndtrace
