#include "daemon/output/history_render.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/statistics.h"
#include "base/text.h"
#include "daemon/output/clock_time.h"
#include "daemon/output/table.h"
#include "daemon/timeline/job/warnings.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

using HistoryJson = nlohmann::ordered_json;

constexpr int kChartCells = 48;
constexpr int kStoriesShown = 20;
constexpr size_t kHealthRows = 32;
constexpr int kHostsWithEventsShown = 8;
constexpr std::array<std::string_view, 7> kEventKindNames = {"unknown", "stall",    "slowdown", "straggler",
                                                             "finding", "hardware", "recovery"};
constexpr std::array<std::string_view, 5> kOutcomeNames = {"unknown", "running", "finished", "crashed", "killed"};

std::string EventKindName(pb::Event::Kind kind) { return std::string(NameAt(kEventKindNames, kind)); }
std::string OutcomeName(const pb::JobRecord& job) { return std::string(NameAt(kOutcomeNames, job.outcome())); }
bool HungFirst(const pb::JobRecord& job) { return !job.running() && job.condition().has_stall(); }

HistoryJson TextUnlessEmpty(const std::string& text) {
  return text.empty() ? HistoryJson() : HistoryJson(Printable(text));
}
HistoryJson WallJson(int64_t wall_ns) { return ClockTimeJson<HistoryJson>(wall_ns); }

HistoryJson PlaceJson(const pb::RankPlace& place) {
  return {{"rank", place.has_rank() ? HistoryJson(place.rank()) : HistoryJson()},
          {"host", TextUnlessEmpty(place.host())},
          {"gpu", TextUnlessEmpty(place.gpu())}};
}

template <typename Items, typename Convert>
HistoryJson ListJson(const Items& items, Convert convert) {
  HistoryJson list = HistoryJson::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

HistoryJson JobEventJson(const pb::Event& event) {
  HistoryJson json = {{"kind", EventKindName(event.kind())},
                      {"id", absl::StrFormat("%016x", event.id())},
                      {"time", WallJson(event.wall_ns())},
                      {"noticed_by", Printable(event.host())},
                      {"summary", Printable(event.summary())},
                      {"cause", TextUnlessEmpty(event.cause())},
                      {"inferred", event.kind() == pb::Event::STRAGGLER},
                      {"culprits", ListJson(event.culprits(), PlaceJson)}};
  if (event.omitted_culprits() != 0) json["omitted_culprits"] = event.omitted_culprits();
  if (event.kind() == pb::Event::RECOVERY) json["recovered_from"] = EventKindName(event.recovered());
  if (event.step_ns() != 0) json["step_ns"] = event.step_ns();
  if (event.usual_step_ns() != 0) json["usual_step_ns"] = event.usual_step_ns();
  if (!event.report().empty()) json["report"] = Printable(event.report());
  if (event.xid() != 0) json["xid"] = event.xid();
  return json;
}

std::string DescribePlace(const pb::RankPlace& place) {
  return absl::StrCat(place.has_rank() ? absl::StrCat("rank ", place.rank()) : "a process",
                      place.host().empty() ? "" : " on " + place.host());
}

std::string DescribeJobEvent(const pb::Event& event) {
  std::string text = event.summary();
  if ((event.kind() == pb::Event::STALL || event.kind() == pb::Event::FINDING) && !event.culprits().empty()) {
    std::vector<std::string> places;
    for (const pb::RankPlace& place : event.culprits()) places.push_back(DescribePlace(place));
    if (event.omitted_culprits() != 0) places.push_back(absl::StrCat(event.omitted_culprits(), " more"));
    text = absl::StrCat(places.size() == 1 ? "Culprit: " : "Culprits: ", absl::StrJoin(places, ", "), ". ", text);
  }
  if (!event.report().empty()) absl::StrAppend(&text, " The report is ", event.host(), ":", event.report());
  return Printable(text);
}

struct StepPoint {
  int64_t end_ns = 0;  // Since the job's start.
  uint64_t steps = 0;
  int64_t step_ns = 0;
};

// The series' lists are equally long.
std::vector<StepPoint> StepPointsOf(const pb::JobRecord& job) {
  std::vector<StepPoint> points;
  uint64_t end_ms = 0;
  for (int i = 0; i < job.steps().steps_size(); ++i) {
    end_ms += job.steps().end_ms(i);
    points.push_back({static_cast<int64_t>(std::min<uint64_t>(end_ms, kMaxTime / 4 / kMillisecond)) * kMillisecond,
                      job.steps().steps(i),
                      static_cast<int64_t>(std::min<uint64_t>(job.steps().step_us(i), kMaxDuration)) * kMicrosecond});
  }
  return points;
}

// Each cell has the median of the points that lie in its share of the job's life, on a scale from 0, or is blank.
std::string StepChart(const pb::JobRecord& job) {
  constexpr std::array<const char*, 8> kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const double cell_ns = static_cast<double>(job.seen_wall_ns() - job.condition().start_wall_ns()) / kChartCells;
  const auto cell_of = [&](double ns) {
    return static_cast<int>(std::clamp(Share(ns, cell_ns), 0.0, kChartCells - 1.0));
  };
  std::array<std::vector<int64_t>, kChartCells> cells;
  for (const StepPoint& point : StepPointsOf(job)) {
    const double end_ns = point.end_ns,
                 length_ns = static_cast<double>(point.steps) * static_cast<double>(point.step_ns);
    for (int cell = cell_of(end_ns - length_ns); cell <= cell_of(end_ns); ++cell) cells[cell].push_back(point.step_ns);
  }
  int64_t least_ns = kMaxTime, most_ns = 0;
  for (const std::vector<int64_t>& cell : cells) {
    if (!cell.empty()) least_ns = std::min(least_ns, Median(cell));
    most_ns = std::max(most_ns, Median(cell));
  }
  if (most_ns == 0) return "";
  std::string bars;
  for (const std::vector<int64_t>& cell : cells) {
    bars += cell.empty() ? " " : kBars[std::lround(Share(Median(cell), most_ns) * (kBars.size() - 1))];
  }
  return absl::StrCat("|", bars, "| ", FormatDuration(least_ns), " to ", FormatDuration(most_ns));
}

std::string OutcomeText(const pb::JobRecord& job) {
  if (job.running()) return job.condition().has_stall() ? "stalled" : "running";
  const std::string name = job.outcome() == pb::JobRecord::UNKNOWN ? "end unknown" : OutcomeName(job);
  return HungFirst(job) ? "hung, then " + name : name;
}

// Null unless some rank died.
const pb::RankEnd* FirstToEnd(const pb::JobRecord& job) {
  if (!job.has_first_death()) return nullptr;
  const bool exited = job.has_first_exit() && job.first_exit().wall_ns() < job.first_death().wall_ns();
  return exited ? &job.first_exit() : &job.first_death();
}

std::string DescribeEnd(const pb::JobRecord& job) {
  const pb::RankEnd* first = FirstToEnd(job);
  const std::string order = first == nullptr ? ""
                                             : absl::StrCat(" The first to end was ", DescribePlace(first->place()),
                                                            ", which ", first == &job.first_exit() ? "exited" : "died",
                                                            " at ", FormatClockTime(first->wall_ns()), ".");
  switch (job.outcome()) {
    case pb::JobRecord::FINISHED:
      return "Every rank exited by itself. Exit codes are not seen.";
    case pb::JobRecord::KILLED:
      return "The ranks died together, as of a signal." + order;
    case pb::JobRecord::CRASHED:
      return "Some ranks died, and others ended at another time." + order;
    default:
      return "How it ended is unknown: a daemon was down, or a host gave no record." + order;
  }
}

std::string Story(const pb::JobRecord& job) {
  const std::vector<std::string> hosts(job.hosts().begin(), job.hosts().end());
  std::string text =
      Printable(absl::StrCat("Job '", job.name(), "' of uid ", job.uid(), ", attempt ", job.attempt(), ", ",
                             Plural(job.ranks_size(), "rank"), " on ", ListSome(hosts), ": ", OutcomeText(job), "."));
  const auto line = [&](int64_t wall_ns, const std::string& what, const std::string& words) {
    absl::StrAppendFormat(&text, "\n  %s  %-9s  %s", FormatClockTime(wall_ns), what, words);
    text.erase(text.find_last_not_of(' ') + 1);
  };
  const std::string chart = StepChart(job);
  absl::StrAppend(&text, "\n  Step time ", chart.empty() ? "is unknown: too few steps were seen." : chart);
  line(job.condition().start_wall_ns(), "started",
       job.began_earlier() ? "It was running already when first seen." : "");
  for (const pb::Event& event : job.events())
    line(event.wall_ns(), EventKindName(event.kind()), DescribeJobEvent(event));
  if (!job.running()) {
    line(job.seen_wall_ns(), job.outcome() == pb::JobRecord::UNKNOWN ? "last seen" : OutcomeName(job),
         Printable(DescribeEnd(job)));
  }
  if (job.omitted_events() != 0) absl::StrAppend(&text, "\n  Not kept: ", Plural(job.omitted_events(), "event"), ".");
  std::vector<GlobalRank> missing;
  for (const int rank : job.missing_ranks()) missing.push_back(GlobalRank{rank});
  if (!missing.empty()) absl::StrAppend(&text, "\n  There is no record of ", NameRanks(missing), "; see --hosts.");
  return text + "\n";
}

HistoryJson JobJson(const pb::JobRecord& job) {
  const int64_t start_ns = job.condition().start_wall_ns();
  const auto point_json = [&](const StepPoint& point) -> HistoryJson {
    return {{"time", WallJson(start_ns + point.end_ns)}, {"steps", point.steps}, {"step_ns", point.step_ns}};
  };
  const pb::RankEnd* first = FirstToEnd(job);
  return {{"job", Printable(job.name())},
          {"uid", job.uid()},
          {"attempt", job.attempt()},
          {"hosts", ListJson(job.hosts(), Printable)},
          {"ranks", job.ranks_size()},
          {"missing_ranks", std::vector<int>(job.missing_ranks().begin(), job.missing_ranks().end())},
          {"started", WallJson(start_ns)},
          {"ended", WallJson(job.condition().end_wall_ns())},
          {"last_seen", WallJson(job.seen_wall_ns())},
          {"outcome", OutcomeName(job)},
          {"hung_first", HungFirst(job)},
          {"first_to_end", first != nullptr ? PlaceJson(first->place()) : HistoryJson()},
          {"events", ListJson(job.events(), JobEventJson)},
          {"omitted_events", job.omitted_events()},
          {"step_times", ListJson(StepPointsOf(job), point_json)}};
}

// Hosts with the same thing to say share a line.
template <typename Reply>
std::string HostNotes(const Reply& reply) {
  std::map<std::string, std::vector<std::string>> hosts;
  for (const auto& host : reply.hosts()) {
    if (!host.problem().empty()) hosts[" could not answer: " + host.problem()].push_back(host.host());
    for (const std::string& warning : host.warnings()) hosts[": " + warning].push_back(host.host());
  }
  std::string text = hosts.empty() ? "" : "\n";
  for (const auto& [note, names] : hosts) {
    absl::StrAppend(&text, names.size() == 1 ? "Host " : "Hosts ", Printable(ListSome(names) + note), "\n");
  }
  return text;
}

template <typename Reply>
std::string WithHostNotes(const Reply& reply, HistoryJson document) {
  HistoryJson failed = HistoryJson::array(), warnings = HistoryJson::array();
  for (const auto& host : reply.hosts()) {
    const std::string name = Printable(host.host());
    if (!host.problem().empty()) failed.push_back({{"host", name}, {"problem", Printable(host.problem())}});
    for (const std::string& each : host.warnings()) warnings.push_back({{"host", name}, {"warning", Printable(each)}});
  }
  document["failed_hosts"] = failed;
  document["warnings"] = warnings;
  return document.dump(2) + "\n";
}

template <typename Reply>
std::string CountAnswers(const Reply& reply) {
  const auto answered = std::ranges::count_if(reply.hosts(), [](const auto& host) { return host.problem().empty(); });
  return answered == reply.hosts_size() ? Plural(answered, "host")
                                        : absl::StrCat(answered, " of ", reply.hosts_size(), " hosts");
}

HistoryJson CountsJson(const char* key, const std::string& name, const pb::HealthCounts& counts) {
  return {{key, Printable(name)},
          {"jobs", counts.jobs()},
          {"culprit", counts.culprit()},
          {"users", counts.users()},
          {"stalls", counts.stalls()},
          {"findings", counts.findings()},
          {"stragglers", counts.stragglers()},
          {"hardware_events", counts.hardware_events()}};
}

bool IsClean(const pb::HealthCounts& counts) { return counts.culprit() == 0 && counts.hardware_events() == 0; }

}  // namespace

std::string RenderText(const pb::HistoryReply& history, bool in_full) {
  if (history.jobs().empty()) {
    return absl::StrCat("No job was found on ", CountAnswers(history), "; see --since and --hosts.\n",
                        HostNotes(history));
  }
  in_full |= history.jobs_size() == 1;
  TextTable table({"<started", "<ended", "<job", "uid", "attempt", "hosts", "<outcome", "events"});
  std::vector<const pb::JobRecord*> told;
  for (const pb::JobRecord& job : history.jobs()) {
    table.Add({FormatClockTime(job.condition().start_wall_ns()),
               job.running() ? "" : FormatClockTime(job.condition().end_wall_ns()), job.name(), absl::StrCat(job.uid()),
               absl::StrCat(job.attempt()), absl::StrCat(job.hosts_size()), OutcomeText(job),
               absl::StrCat(job.events_size() + job.omitted_events())});
    if (in_full || !job.events().empty()) told.push_back(&job);
  }
  if (!in_full && told.size() > kStoriesShown) told.erase(told.begin(), told.end() - kStoriesShown);
  std::vector<std::string> parts;
  if (!in_full)
    parts.push_back(table.Render("Jobs on " + CountAnswers(history) + "; --job tells more of one").substr(1));
  for (const pb::JobRecord* job : told) parts.push_back(Story(*job));
  return absl::StrJoin(parts, "\n") + HostNotes(history);
}

std::string RenderJson(const pb::HistoryReply& history) {
  return WithHostNotes(history, {{"jobs", ListJson(history.jobs(), JobJson)}});
}

std::string RenderText(const pb::HealthReply& health) {
  TextTable table({"<host", "<GPU", "culprit in", "users", "stalls", "findings", "straggler (inferred)", "hardware"});
  std::string events;
  size_t hidden = 0, hosts_with_events = 0;
  for (const pb::HostHealth& host : health.hosts()) {
    if (!host.problem().empty()) continue;
    if (IsClean(host.whole()) && table.rows() >= kHealthRows) {
      ++hidden;
      continue;
    }
    const auto add = [&](const std::string& gpu, const pb::HealthCounts& counts) {
      table.Add({host.host(), gpu, absl::StrCat(counts.culprit(), " of ", Plural(counts.jobs(), "job")),
                 absl::StrCat(counts.users()), absl::StrCat(counts.stalls()), absl::StrCat(counts.findings()),
                 absl::StrCat(counts.stragglers()), absl::StrCat(counts.hardware_events())});
    };
    add("all", host.whole());
    for (const pb::HealthCounts& gpu : host.gpus()) {
      if (!IsClean(gpu)) add(gpu.gpu(), gpu);
    }
    if (host.hardware().empty() || ++hosts_with_events > kHostsWithEventsShown) continue;
    for (const pb::Event& event : host.hardware()) {
      absl::StrAppend(&events, "  ", FormatClockTime(event.wall_ns()), "  ", DescribeJobEvent(event), "\n");
    }
  }
  std::string text = table.Render("All users' jobs on " + CountAnswers(health) + ", the worst first").erase(0, 1);
  absl::StrAppend(&text, "Not listed: ", hidden > 0 ? Plural(hidden, "host") + " and " : "",
                  "GPUs that were never the culprit and had no hardware event.\n",
                  "A slow GPU or link counts only if an automatic capture or a hardware event showed it.\n");
  if (!events.empty()) absl::StrAppend(&text, "\nThe latest hardware events\n", events);
  return text + HostNotes(health);
}

std::string RenderJson(const pb::HealthReply& health) {
  HistoryJson hosts = HistoryJson::array();
  for (const pb::HostHealth& host : health.hosts()) {
    if (!host.problem().empty()) continue;
    HistoryJson& json = hosts.emplace_back(CountsJson("host", host.host(), host.whole()));
    json["gpus"] = ListJson(host.gpus(), [](const pb::HealthCounts& gpu) { return CountsJson("gpu", gpu.gpu(), gpu); });
    json["latest_hardware_events"] = ListJson(host.hardware(), JobEventJson);
  }
  return WithHostNotes(health, {{"hosts", hosts}});
}

std::string RenderEventJson(const pb::Event& event, const pb::JobRecord* job) {
  HistoryJson json = JobEventJson(event);
  json["job"] = job != nullptr ? HistoryJson(Printable(job->name())) : HistoryJson();
  json["uid"] = job != nullptr ? HistoryJson(job->uid()) : HistoryJson();
  json["attempt"] = job != nullptr ? HistoryJson(job->attempt()) : HistoryJson();
  return json.dump() + "\n";
}

std::string RenderText(const pb::JobCondition& condition, bool alive) {
  std::string text;
  if (condition.start_wall_ns() != 0) {
    const int64_t end_ns = condition.end_wall_ns();
    text = absl::StrCat("Started ", FormatClockTime(condition.start_wall_ns()),
                        end_ns == 0 ? "" : ", and ended " + FormatClockTime(end_ns), ".\n");
  }
  const auto add = [&](const char* what, const pb::Event& event) {
    absl::StrAppend(&text, what, ", noticed ", FormatClockTime(event.wall_ns()), ": ", DescribeJobEvent(event), "\n");
  };
  if (condition.has_slowdown()) add("Slowdown", condition.slowdown());
  if (condition.has_straggler()) add("Straggler", condition.straggler());
  if (condition.has_stall()) add("Stall", condition.stall());
  if (!alive || condition.has_straggler() || condition.has_stall()) return text;
  return text + (condition.has_check()
                     ? Printable(condition.check().summary()) + "\n"
                     : "Whether a rank is a straggler cannot be told: the ranks' latest steps have not "
                       "been compared.\n");
}

std::string RenderJson(const pb::JobCondition& condition) {
  const auto open = [](bool is_open, const pb::Event& event) { return is_open ? JobEventJson(event) : HistoryJson(); };
  const pb::StragglerCheck& check = condition.check();
  const char* result = condition.has_straggler() || check.result() == pb::StragglerCheck::FOUND ? "found"
                       : check.result() == pb::StragglerCheck::NONE                             ? "none"
                                                                                                : "unknown";
  const bool found = condition.has_straggler();
  const HistoryJson straggler = {
      {"result", result},
      {"inferred", true},
      {"ranks", ListJson(found ? condition.straggler().culprits() : check.ranks(), PlaceJson)},
      {"summary", TextUnlessEmpty(found ? condition.straggler().summary() : check.summary())}};
  return HistoryJson({{"started", WallJson(condition.start_wall_ns())},
                      {"ended", WallJson(condition.end_wall_ns())},
                      {"stall", open(condition.has_stall(), condition.stall())},
                      {"slowdown", open(condition.has_slowdown(), condition.slowdown())},
                      {"straggler", straggler}})
      .dump();
}

}  // namespace ndtrace
