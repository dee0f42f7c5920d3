#include "cli/replies.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/output/clock_time.h"
#include "daemon/output/history_render.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

using ReplyJson = nlohmann::ordered_json;
using TextRows = std::vector<std::vector<std::string>>;

constexpr char kNoStepsReason[] =
    "no sequence of NCCL operations of 2 KiB or more has repeated yet, other than one operation of varying size";

std::string StateName(pb::ProcessState state) {
  constexpr std::array<std::string_view, 7> kNames = {"watching",     "recording", "stopped", "off",
                                                      "unresponsive", "exited",    "dead"};
  return std::string(NameAt(kNames, state));
}

std::string AlignRows(const TextRows& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) absl::StrAppendFormat(&text, "%-*s  ", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  return text;
}

// Ends a reply in either form with the hosts that failed.
template <typename Reply>
std::string WithFailedHosts(const Reply& reply, bool json, ReplyJson document, const std::string& text) {
  ReplyJson& failed = document["failed_hosts"] = ReplyJson::array();
  FailedHosts by_problem;
  for (const auto& host : reply.hosts()) {
    if (host.problem().empty()) continue;
    failed.push_back({{"host", Printable(host.host())}, {"problem", Printable(host.problem())}});
    by_problem[host.problem()].push_back(host.host());
  }
  if (json) return document.dump(2) + "\n";
  return text + FormatFailedHosts(by_problem);
}

// The earliest start, the latest end once all have ended, and the latest of each open event.
template <typename Reply>
pb::JobCondition WholeCondition(const Reply& reply) {
  pb::JobCondition whole;
  bool alive = false;
  for (const auto& host : reply.hosts()) {
    const pb::JobCondition& own = host.job().condition();
    alive |= host.job().alive();
    if (own.start_wall_ns() != 0 && (whole.start_wall_ns() == 0 || own.start_wall_ns() < whole.start_wall_ns())) {
      whole.set_start_wall_ns(own.start_wall_ns());
    }
    whole.set_end_wall_ns(std::max(whole.end_wall_ns(), own.end_wall_ns()));
    if (own.stall().wall_ns() > whole.stall().wall_ns()) *whole.mutable_stall() = own.stall();
    if (own.slowdown().wall_ns() > whole.slowdown().wall_ns()) *whole.mutable_slowdown() = own.slowdown();
    if (own.straggler().wall_ns() > whole.straggler().wall_ns()) *whole.mutable_straggler() = own.straggler();
    if (own.has_check() && !whole.has_check()) *whole.mutable_check() = own.check();
  }
  if (alive) whole.clear_end_wall_ns();
  return whole;
}

// The job as its hosts describe it together.
template <typename Reply>
pb::JobSummary WholeJob(const Reply& reply) {
  pb::JobSummary job;
  for (const auto& host : reply.hosts()) {
    job.MergeFrom(host.job());
    job.clear_condition();
  }
  *job.mutable_condition() = WholeCondition(reply);
  // Each host numbers attempts by itself, and --attempt takes the first one's number.
  if (!reply.hosts().empty()) job.set_attempt(reply.hosts(0).job().attempt());
  return job;
}

std::string JobStateName(const pb::JobSummary& job, const char* idle) {
  if (job.stalled_ns() != 0) return "stalled for " + FormatDuration(job.stalled_ns());
  if (job.recording()) return "recording";
  if (job.every_ns() != 0) return "sampled every " + FormatDuration(job.every_ns());
  if (job.alive()) return idle;
  return job.condition().has_stall() ? "hung, then ended" : "ended";
}

ReplyJson ProcessJson(const std::string& host, const pb::ProcessStatus& process) {
  return {{"rank", process.has_rank() ? ReplyJson(process.rank()) : ReplyJson()},
          {"host", Printable(host)},
          {"pid", process.pid()},
          {"problem", Printable(process.problem())}};
}

std::string RankText(const pb::ProcessStatus& process) {
  return process.has_rank() ? absl::StrCat(process.rank()) : "?";
}

ReplyJson NcclJson(const pb::NcclUse& nccl) {
  const char* source = nccl.source() == pb::NCCL_SOURCE_CALLS ? "calls" : "plugin";
  return {{"version", nccl.version() > 0 ? ReplyJson(FormatNcclVersion(nccl.version())) : ReplyJson()},
          {"source", nccl.source() != pb::NCCL_SOURCE_NONE ? ReplyJson(source) : ReplyJson()},
          {"problem", nccl.problem().empty() ? ReplyJson() : ReplyJson(Printable(nccl.problem()))}};
}

ReplyJson DetachJson(const pb::Detach& detach) {
  if (detach.state() == pb::Detach::NOT_ASKED) return {};
  return {{"state", absl::AsciiStrToLower(pb::Detach::State_Name(detach.state()))},
          {"reason", detach.reason().empty() ? ReplyJson() : ReplyJson(Printable(detach.reason()))}};
}

// Empty for a process that has not been recorded.
std::string DescribeCupti(const pb::ProcessStatus& process) {
  if (process.detach().state() == pb::Detach::DONE) return "CUPTI was detached after the recording.";
  if (process.state() != pb::PROCESS_STOPPED) return "";
  if (process.detach().state() == pb::Detach::WAITING)
    return "CUPTI will be detached when the job next synchronises its GPU.";
  if (process.detach().state() == pb::Detach::SKIPPED)
    return absl::StrCat("CUPTI was not detached, since ", Printable(process.detach().reason()), ".");
  return "CUPTI stays loaded in a rank that was recorded, which slows launches a little.";
}

// Each sentence once, with the ranks that it is about unless it is the only one.
class SentencesOfRanks {
 public:
  void Add(const std::string& sentence, const pb::ProcessStatus& process) {
    if (sentence.empty()) return;
    std::vector<int>& numbers = ranks_[sentence];
    if (process.has_rank()) numbers.push_back(process.rank());
  }

  std::string Text() const {
    std::string text;
    for (const auto& [sentence, numbers] : ranks_) {
      const bool of_all = ranks_.size() == 1 || numbers.empty();
      absl::StrAppend(&text, of_all ? "" : absl::StrCat("Rank ", FormatNumberList(numbers), ": "), sentence, "\n");
    }
    return text;
  }

 private:
  std::map<std::string, std::vector<int>> ranks_;
};

// Empty for a process that has not used NCCL.
std::string DescribeNccl(const pb::NcclUse& nccl) {
  if (nccl.source() == pb::NCCL_SOURCE_NONE && nccl.problem().empty()) return "";
  const std::string name = nccl.version() > 0 ? "NCCL " + FormatNcclVersion(nccl.version()) : "NCCL";
  const std::string source = nccl.source() == pb::NCCL_SOURCE_NONE ? "No operations have come from " + name
                             : nccl.source() == pb::NCCL_SOURCE_CALLS
                                 ? "Operations come from the wrapped calls of " + name
                                 : "Operations come from the profiler plugin of " + name;
  return absl::StrCat(source, nccl.problem().empty() ? "" : "; ", Printable(nccl.problem()), ".");
}

// A process that is overdue with its step makes no more than one in the time since its last.
std::optional<double> StepRate(const pb::ProcessStatus& process) {
  if (process.step_ns() <= 0) return std::nullopt;
  const bool overdue = process.since_step_ns() > 2 * process.step_ns() + kSecond;
  return static_cast<double>(kSecond) / (overdue ? process.since_step_ns() : process.step_ns());
}

ReplyJson AutomaticJson(const std::string& host, const pb::JobSummary& job) {
  if (!job.has_automatic()) return {};
  const pb::AutomaticCapture& capture = job.automatic();
  const auto text = [](const std::string& field) { return field.empty() ? ReplyJson() : ReplyJson(Printable(field)); };
  return {{"recording", absl::StrFormat("%016x", capture.recording())},
          {"reason", Printable(capture.reason())},
          {"host", Printable(host)},
          {"report", text(capture.report())},
          {"verdict", text(capture.verdict())},
          {"problem", text(capture.problem())}};
}

// Keeps, for each automatic capture, the host that has most to say of it.
class AutomaticCaptures {
 public:
  void Add(const std::string& host, const pb::JobSummary& job) {
    if (!job.has_automatic()) return;
    auto& [best_host, best] = captures_[job.automatic().recording()];
    if (job.automatic().ByteSizeLong() > best.automatic().ByteSizeLong()) best_host = host, best = job;
  }

  ReplyJson Json() const {
    ReplyJson all = ReplyJson::array();
    for (const auto& [id, each] : captures_) all.push_back(AutomaticJson(each.first, each.second));
    return all;
  }

  std::string Text() const {
    std::string text;
    for (const auto& [id, each] : captures_) {
      const pb::AutomaticCapture& capture = each.second.automatic();
      absl::StrAppendFormat(&text, "Job %s was recorded automatically: %s.\n", Printable(each.second.name()),
                            Printable(capture.reason()));
      if (!capture.verdict().empty()) absl::StrAppend(&text, "  ", Printable(capture.verdict()), "\n");
      if (!capture.problem().empty()) absl::StrAppend(&text, "  No report: ", Printable(capture.problem()), "\n");
      absl::StrAppendFormat(&text, "  For the capture and its whole report: ndtrace-cli fetch --recording %016x\n", id);
    }
    return text;
  }

 private:
  std::map<uint64_t, std::pair<std::string, pb::JobSummary>> captures_;
};

std::string DescribeLength(const pb::StartRequest& request, int64_t limit_ns) {
  if (request.keep_ns() != 0) {
    return absl::StrCat("It keeps the last ", FormatDuration(request.keep_ns()),
                        ", which `ndtrace-cli fetch` saves, and ",
                        limit_ns == 0 ? "lasts as long as the job." : "ends after " + FormatDuration(limit_ns) + ".");
  }
  const std::string skip =
      request.skip_steps() == 0 ? "" : absl::StrCat("skips ", Plural(request.skip_steps(), "step"), ", and then ");
  const std::string length = request.steps() != 0
                                 ? Plural(request.steps(), "step")
                                 : FormatDuration(request.duration_ns() != 0 ? request.duration_ns() : limit_ns);
  std::string text = absl::StrCat("It ", skip, "ends by itself after ", length, ".");
  if (request.every_ns() != 0)
    absl::StrAppend(&text, " Another begins every ", FormatDuration(request.every_ns()), ".");
  if (request.steps() != 0 || request.skip_steps() != 0) {
    absl::StrAppend(&text, " It gives up after ", FormatDuration(limit_ns), " in which no step is found.");
  }
  return text;
}

}  // namespace

std::string FormatFailedHosts(const FailedHosts& hosts) {
  std::string text;
  for (const auto& [problem, names] : hosts) {
    absl::StrAppend(&text, names.size() == 1 ? "Host " : "Hosts ", Printable(ListSome(names)),
                    " failed: ", Printable(problem), "\n");
  }
  return text;
}

int64_t UnusualSilenceNs(const pb::StatusReply& reply) {
  int64_t quiet_ns = 0, step_ns = 0;
  for (const pb::HostStatus& host : reply.hosts()) {
    for (const pb::ProcessStatus& process : host.processes()) {
      if (process.quiet_ns() > 0 && (quiet_ns == 0 || process.quiet_ns() < quiet_ns)) quiet_ns = process.quiet_ns();
      step_ns = std::max(step_ns, process.step_ns());
    }
  }
  return quiet_ns >= kLeastHangNs && quiet_ns / 2 >= step_ns ? quiet_ns : 0;
}

std::string OnOneLine(const std::string& json) { return ReplyJson::parse(json).dump() + "\n"; }

std::string FormatJobs(const pb::JobsReply& reply, bool json) {
  AutomaticCaptures automatic;
  ReplyJson jobs = ReplyJson::array();
  TextRows rows = {{"JOB", "UID", "ATTEMPT", "HOST", "PROCESSES", "RANKS", "STARTED", "ENDED", "STATE"}};
  for (const pb::HostJobs& host : reply.hosts()) {
    for (const pb::JobSummary& job : host.jobs()) {
      automatic.Add(host.host(), job);
      const std::vector<int> ranks(job.ranks().begin(), job.ranks().end());
      jobs.push_back({{"job", Printable(job.name())},
                      {"uid", job.uid()},
                      {"attempt", job.attempt()},
                      {"host", Printable(host.host())},
                      {"processes", job.processes()},
                      {"ranks", ranks},
                      {"automatic_capture", AutomaticJson(host.host(), job)},
                      {"alive", job.alive()},
                      {"stalled_ns", job.stalled_ns()},
                      {"every_ns", job.every_ns()},
                      {"recording", job.recording()},
                      {"started", ClockTimeJson<ReplyJson>(job.condition().start_wall_ns())},
                      {"ended", ClockTimeJson<ReplyJson>(job.condition().end_wall_ns())}});
      rows.push_back({Printable(job.name()), absl::StrCat(job.uid()), absl::StrCat(job.attempt()),
                      Printable(host.host()), absl::StrCat(job.processes()),
                      ranks.empty() ? "?" : FormatNumberList(ranks), FormatClockTime(job.condition().start_wall_ns()),
                      job.alive() ? "-" : FormatClockTime(job.condition().end_wall_ns()),
                      JobStateName(job, "running")});
    }
  }
  return WithFailedHosts(
      reply, json, {{"jobs", jobs}},
      jobs.empty() ? "No jobs. A job appears at its first CUDA call if CUDA_INJECTION64_PATH names libagent.so.\n"
                   : AlignRows(rows) + automatic.Text());
}

std::string FormatStatus(const pb::StatusReply& reply, bool json) {
  const pb::JobSummary job = WholeJob(reply);
  ReplyJson ranks = ReplyJson::array();
  TextRows rows = {{"RANK", "HOST", "PID", "GPU", "STATE", "STEP", "STEPS/S", "LAG", "OPERATIONS", "LOST", "PROBLEM"}};
  bool any_without_steps = false;
  SentencesOfRanks nccl, cupti;
  AutomaticCaptures automatic;
  for (const pb::HostStatus& host : reply.hosts()) {
    automatic.Add(host.host(), host.job());
    for (const pb::ProcessStatus& process : host.processes()) {
      ReplyJson& rank = ranks.emplace_back(ProcessJson(host.host(), process));
      rank["gpu"] = Printable(process.gpu());
      rank["state"] = StateName(process.state());
      const std::optional<double> rate = StepRate(process);
      rank["steps"] = process.has_steps() ? ReplyJson(process.steps()) : ReplyJson();
      rank["steps_per_second"] = rate ? ReplyJson(*rate) : ReplyJson();
      const bool lacks_steps = process.operations() > 0 && !process.has_steps();
      any_without_steps |= lacks_steps;
      rank["steps_problem"] = lacks_steps ? ReplyJson(kNoStepsReason) : ReplyJson();
      rank["lag_steps"] = process.has_lag_steps() ? ReplyJson(process.lag_steps()) : ReplyJson();
      rank["operations"] = process.operations();
      rank["lost_records"] = process.lost_records();
      rank["nccl"] = NcclJson(process.nccl());
      rank["detach"] = DetachJson(process.detach());
      nccl.Add(DescribeNccl(process.nccl()), process);
      cupti.Add(DescribeCupti(process), process);
      rows.push_back(
          {RankText(process), Printable(host.host()), absl::StrCat(process.pid()),
           process.gpu().empty() ? "?" : Printable(process.gpu()),
           // In `hang`, and to most readers, a stopped process is a frozen one.
           StateName(process.state() == pb::PROCESS_STOPPED ? pb::PROCESS_WATCHING : process.state()),
           process.has_steps() ? absl::StrCat(process.steps()) : "?", rate ? absl::StrFormat("%.3g", *rate) : "?",
           process.has_lag_steps() ? absl::StrCat(process.lag_steps()) : "?", absl::StrCat(process.operations()),
           absl::StrCat(process.lost_records()), Printable(process.problem())});
    }
  }
  std::string text = absl::StrCat("Job ", Printable(job.name()), ", attempt ", job.attempt(), ": ",
                                  JobStateName(job, "not recording"), "\n", AlignRows(rows));
  text += nccl.Text() + RenderText(job.condition(), job.alive()) + automatic.Text();
  if (any_without_steps) absl::StrAppend(&text, "Where the step is `?`, ", kNoStepsReason, ".\n");
  if (const int64_t quiet_ns = UnusualSilenceNs(reply); quiet_ns != 0) {
    absl::StrAppend(&text, "No rank has enqueued an NCCL operation for ", FormatDuration(quiet_ns),
                    "; `ndtrace-cli hang` tells who waits for whom.\n");
  }
  text += cupti.Text();
  std::set<int> claimed;
  std::vector<int> repeated;
  for (const int rank : job.ranks()) {
    if (!claimed.insert(rank).second) repeated.push_back(rank);
  }
  if (!repeated.empty())
    absl::StrAppend(&text, "More than one process claims rank ", FormatNumberList(repeated), ".\n");
  ReplyJson document = {{"job", Printable(job.name())},
                        {"attempt", job.attempt()},
                        {"recording", job.recording()},
                        {"stalled_ns", job.stalled_ns()},
                        {"quiet_ns", UnusualSilenceNs(reply)},
                        {"every_ns", job.every_ns()},
                        {"ranks", ranks},
                        {"automatic_captures", automatic.Json()}};
  document.update(ReplyJson::parse(RenderJson(job.condition())));
  return WithFailedHosts(reply, json, document, text);
}

std::string FormatStart(const pb::StartRequest& request, const pb::StartReply& reply, bool json) {
  const pb::JobSummary job = WholeJob(reply);
  const std::string name = Printable(job.name());
  ReplyJson failed = ReplyJson::array(), limited = ReplyJson::array(), hosts = ReplyJson::array();
  std::string failures;
  uint64_t answered = 0;
  int64_t duration_ns = 0;
  for (const pb::HostStart& host : reply.hosts()) {
    answered += host.answered();
    if (host.answered() > 0) hosts.push_back(Printable(host.host()));
    duration_ns = std::max(duration_ns, host.duration_ns());
    const auto list = [&](const pb::ProcessStatus& process, ReplyJson& among) {
      among.push_back(ProcessJson(host.host(), process));
      absl::StrAppend(&failures, "  rank ", RankText(process), " (", Printable(host.host()), ", pid ", process.pid(),
                      "): ", Printable(process.problem()), "\n");
    };
    for (const pb::ProcessStatus& process : host.failed()) list(process, failed);
    for (const pb::ProcessStatus& process : host.limited()) list(process, limited);
  }
  std::string text =
      absl::StrCat(answered > 0 ? "Recording job " : "Not recording job ", name, ": ", answered, " of ",
                   Plural(std::max<uint64_t>(answered + failed.size(), job.world_size()), "rank"), " answered",
                   hosts.size() > 1 ? " on " + Plural(hosts.size(), "host") : "", ".\n", failures);
  if (answered + failed.size() < job.world_size()) {
    text += "Some ranks were not found. If they are on other hosts, see --hosts, and ndtraced's --peers.\n";
  }
  if (answered > 0) {
    absl::StrAppend(&text, DescribeLength(request, duration_ns),
                    " `ndtrace-cli stop` ends it sooner, and saves it either way.\n");
  }
  return WithFailedHosts(reply, json,
                         {{"job", name},
                          {"recording", absl::StrFormat("%016x", reply.recording())},
                          {"answered", answered},
                          {"hosts", hosts},
                          {"failed", failed},
                          {"limited", limited}},
                         text);
}

}  // namespace ndtrace
