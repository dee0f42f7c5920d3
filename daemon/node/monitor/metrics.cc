#include "daemon/node/monitor/metrics.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "daemon/clock/probe_log.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxLabelBytes = 200;

// Gathers the samples of each metric, which the format wants together.
class Exposition {
 public:
  // A name that ends in _total is a counter's.
  void Add(const std::string& name, const char* help, const std::string& labels, double value) {
    std::string& text = metrics_[name];
    if (text.empty()) {
      text = absl::StrCat("# HELP ndtrace_", name, " ", help, "\n# TYPE ndtrace_", name,
                          name.ends_with("_total") ? " counter\n" : " gauge\n");
    }
    absl::StrAppendFormat(&text, "ndtrace_%s%s %.15g\n", name, labels.empty() ? "" : "{" + labels + "}", value);
  }

  std::string Text() const {
    std::string all;
    for (const auto& [name, text] : metrics_) all += text;
    return all;
  }

 private:
  std::map<std::string, std::string> metrics_;
};

double InSeconds(int64_t ns) { return static_cast<double>(ns) / kSecond; }

std::string Label(const char* name, const std::string& value) {
  const std::string printable = Printable(value.substr(0, kMaxLabelBytes));
  return absl::StrCat(name, "=\"", absl::StrReplaceAll(printable, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

// Prometheus has a label `job` of its own.
std::string LabelsOf(const pb::JobSummary& job) {
  return absl::StrCat(Label("job_name", job.name()), ",uid=\"", job.uid(), "\"");
}

// Several culprits are one series, so that they make one alert.
void ExposeCulprits(const pb::Event& event, const char* kind, const std::string& labels, Exposition& out) {
  std::vector<int> ranks;
  std::set<std::string> hosts;
  for (const pb::RankPlace& culprit : event.culprits()) {
    if (culprit.has_rank()) ranks.push_back(culprit.rank());
    hosts.insert(culprit.host().empty() ? "?" : culprit.host());
  }
  if (hosts.empty()) return;
  out.Add("job_culprit", "1 while the job has a stall, or a straggler that is inferred, with its ranks and hosts.",
          absl::StrJoin({labels, Label("kind", kind), Label("rank", ranks.empty() ? "?" : FormatNumberList(ranks)),
                         Label("host", absl::StrJoin(hosts, ",")),
                         Label("inferred", event.kind() == pb::Event::STRAGGLER ? "true" : "false")},
                        ","),
          1);
}

bool HasEnded(const pb::ProcessStatus& process) {
  return process.state() == pb::PROCESS_EXITED || process.state() == pb::PROCESS_DEAD;
}

// One process for each rank, as a rank's helpers inherit its number. Those without one are left to the job's metrics.
std::map<GlobalRank, const pb::ProcessStatus*> ProcessesByRank(const pb::HostStatus& status) {
  const auto priority = [](const pb::ProcessStatus& process) {
    return std::tuple(process.operations() > 0, !HasEnded(process), process.operations());
  };
  std::map<GlobalRank, const pb::ProcessStatus*> ranks;
  for (const pb::ProcessStatus& process : status.processes()) {
    if (!process.has_rank()) continue;
    const pb::ProcessStatus*& chosen = ranks[GlobalRank{process.rank()}];
    if (chosen == nullptr || priority(process) > priority(*chosen)) chosen = &process;
  }
  return ranks;
}

void ExposeRank(const pb::ProcessStatus& process, const std::string& labels, Exposition& out) {
  out.Add("rank_up", "1 if the rank's agent is working and answering.", labels, process.state() <= pb::PROCESS_STOPPED);
  out.Add("rank_operations_total", "NCCL operations enqueued.", labels, process.operations());
  out.Add("rank_operation_bytes_total", "The sizes of those operations.", labels, process.operation_bytes());
  out.Add("rank_lost_operations_total", "Operations missing from the ledger.", labels, process.lost_operations());
  out.Add("rank_lost_records", "Records lost in the latest recording; before the first, from the ledger.", labels,
          process.lost_records());
  if (process.has_steps()) {
    out.Add("rank_steps", "Steps inferred from the ledger. It may be counted again and fall.", labels, process.steps());
  }
  if (process.step_ns() != 0) {
    out.Add("rank_step_seconds", "A moving average of the inferred step time.", labels, InSeconds(process.step_ns()));
  }
  if (process.has_lag_steps()) {
    out.Add("rank_lag_steps", "Steps behind the job's leading rank on this host.", labels, process.lag_steps());
  }
}

void ExposeJob(const JobMetrics& metrics, const std::string& labels, Exposition& out) {
  const pb::JobSummary& job = metrics.status.job();
  int64_t step_ns = 0;
  uint64_t troubled = 0;
  for (const pb::ProcessStatus& process : metrics.status.processes()) {
    if (!HasEnded(process)) step_ns = std::max(step_ns, process.step_ns());
    troubled += process.state() == pb::PROCESS_UNRESPONSIVE ||
                (process.state() == pb::PROCESS_DEAD && process.operations() > 0);
  }
  out.Add("job_processes", "The job's processes on this host.", labels, job.processes());
  out.Add("job_silent_processes", "Those that are unresponsive, or died after using NCCL.", labels, troubled);
  out.Add("job_recording", "1 while the job is being recorded.", labels, job.recording());
  out.Add("job_stalled_seconds", "How long the job has been stalled; 0 if it is not.", labels,
          InSeconds(job.stalled_ns()));
  ExposeCulprits(job.condition().stall(), "stall", labels, out);
  ExposeCulprits(job.condition().straggler(), "straggler", labels, out);
  out.Add("job_automatic_captures_total", "Automatic captures of the job.", labels, metrics.automatic_captures);
  if (step_ns != 0) {
    out.Add("job_step_seconds", "The longest step time of its processes on this host.", labels, InSeconds(step_ns));
  }
  if (metrics.usual_step_ns) {
    out.Add("job_usual_step_seconds", "What automatic capture compares step time with, once it knows.", labels,
            InSeconds(*metrics.usual_step_ns));
  }
  const auto& exchanges = metrics.probes.exchanges();
  if (exchanges.empty()) return;
  if (const auto fit = FitProbes(metrics.probes, {exchanges.begin()->sent_ns(), exchanges.rbegin()->sent_ns()})) {
    out.Add("job_clock_bound_seconds", "While recording, the most by which this host's clock may be misaligned.",
            labels, InSeconds(fit->bound_ns()));
  }
}

void ExposeDaemon(const NodeMetrics& metrics, const std::filesystem::path& state_dir, Exposition& out) {
  out.Add("build_info", "The daemon's version.", "version=\"" NDTRACE_VERSION "\"", 1);
  out.Add("jobs", "Live jobs.", "", metrics.jobs.size());
  out.Add("unsaved_recordings", "Recordings whose manifest cannot be written.", "", metrics.unsaved_recordings);
  for (const bool kept : {true, false}) {
    out.Add("automatic_reports_total", "Automatic captures that this daemon coordinated, by what became of the report.",
            kept ? "result=\"kept\"" : "result=\"failed\"", kept ? metrics.reports_kept : metrics.reports_failed);
  }
  const HistoryMetrics& history = metrics.history;
  out.Add("history_writable", "0 while the history cannot be written.", "", history.writable);
  out.Add("history_losses_total", "Updates that the history dropped, and damaged databases.", "", history.losses);
  for (const bool succeeded : {true, false}) {
    out.Add("event_commands_total", "Events for the command of --on-event, by what became of it.",
            Label("result", succeeded ? "succeeded" : "failed"),
            succeeded ? history.commands_succeeded : history.commands_failed);
  }
  for (const auto& [key, count] : history.hardware_events) {
    out.Add("hardware_events_total", "Events of this host's GPUs and network ports.",
            absl::StrCat(Label("kind", key.first), ",", Label("gpu", key.second)), count);
  }
  std::error_code error;
  if (const std::filesystem::space_info space = std::filesystem::space(state_dir, error); !error) {
    out.Add("state_free_bytes", "Free space for recordings.", "", space.available);
  }
  if (uint64_t size = 0, resident = 0; std::ifstream("/proc/self/statm") >> size >> resident) {
    out.Add("resident_memory_bytes", "The daemon's memory.", "", resident * sysconf(_SC_PAGESIZE));
  }
  if (timespec used{}; clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0) {
    out.Add("cpu_seconds_total", "The daemon's CPU time.", "", used.tv_sec + InSeconds(used.tv_nsec));
  }
}

}  // namespace

NodeMetrics CollectMetrics(const JobTable& jobs, CaptureScheduler& captures) {
  NodeMetrics metrics{.reports_kept = captures.reports_kept(), .reports_failed = captures.reports_failed()};
  for (const auto& job : jobs.List()) {
    JobMetrics each{.usual_step_ns = captures.UsualStepNs(job)};
    const LockedJob locked(*job);
    for (const Recording& recording : locked->recordings) {
      metrics.unsaved_recordings += recording.save_failed;
      each.automatic_captures += recording.automatic.has_value();
    }
    if (!locked->alive() || locked->is_launcher()) continue;
    each.status = StatusOf(jobs.options(), *locked);
    if (locked->is_recording()) each.probes = locked->running()->head.probes();
    metrics.jobs.push_back(std::move(each));
  }
  return metrics;
}

std::string RenderMetrics(NodeMetrics metrics, const std::filesystem::path& state_dir) {
  Exposition out;
  ExposeDaemon(metrics, state_dir, out);
  std::set<std::string> jobs;
  size_t ranks = 0, omitted_ranks = 0;
  for (JobMetrics& job : metrics.jobs) {
    const std::string labels = LabelsOf(job.status.job());
    // Two live attempts of a job would be one series.
    const bool shown = jobs.size() < kMaxMetricJobs && jobs.insert(labels).second;
    if (shown) ExposeJob(job, labels, out);
    SetLags({&job.status});
    for (const auto& [rank, process] : ProcessesByRank(job.status)) {
      const bool fits = shown && ranks < kMaxMetricRanks;
      ++(fits ? ranks : omitted_ranks);
      if (fits) ExposeRank(*process, absl::StrCat(labels, ",rank=\"", rank, "\""), out);
    }
  }
  out.Add("omitted_jobs", "Live jobs that have no metrics.", "", metrics.jobs.size() - jobs.size());
  out.Add("omitted_ranks", "Ranks that have no metrics.", "", omitted_ranks);
  return out.Text();
}

}  // namespace ndtrace
