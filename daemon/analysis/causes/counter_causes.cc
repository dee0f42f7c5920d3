#include "daemon/analysis/causes/counter_causes.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/text.h"
#include "daemon/analysis/causes/shared_gpu.h"

namespace ndtrace {
namespace {

// Of a finding's ranks, and again of the others. More would not change a median.
constexpr size_t kMaxComparedRanks = 32;
constexpr size_t kMaxEventWarnings = 8;
constexpr size_t kMaxUnreadShown = 4;

// What is kept of each part, so that a large capture's counters are never in memory together.
struct PartSurvey {
  bool has_counters = false;
  std::set<std::string> unread;
  std::vector<Warning> events;
};

struct Survey {
  std::vector<PartSurvey> parts;
  std::vector<GpuOfRank> gpus;  // These two go by rank.
  std::vector<SharedGpu> shared;
};

void SurveyPart(const CauseInput& input, size_t part, std::span<const int> indices, bool several_hosts,
                Survey& survey) {
  const Timeline& timeline = input.timeline;
  PartSurvey& result = survey.parts[part];
  const absl::StatusOr<HostCounters> host = ReadCounters(timeline.capture.parts[part].folder);
  if (!host.ok()) {
    if (!absl::IsNotFound(host.status())) result.unread.emplace("some hosts' counters (their file is damaged)");
    return;
  }
  result.has_counters = true;
  result.unread = host->unread;
  std::vector<std::string> busy_ports;
  for (const int index : indices) {
    const CounterWindow rank(timeline, timeline.ranks[index], *host, input.steps);
    if (rank.gpu()) survey.gpus[index] = {index, rank.gpu()->index(), rank.gpu()->pci_address()};
    survey.shared[index] = MeasureSharedGpu(input, rank);
    if (several_hosts && index == indices.front()) busy_ports = rank.BusyPorts();
  }
  std::set<std::string> said;
  for (const pb::HardwareEvent& event : host->events) {
    std::vector<int> affected;
    std::ranges::copy_if(indices, std::back_inserter(affected), [&](int index) {
      return event.has_gpu() ? timeline.ranks[index].gpu_uuid == event.gpu().uuid()
                             : std::ranges::count(busy_ports, event.port()) > 0;
    });
    if (affected.empty() || !said.insert(absl::StrCat(NameDevice(event), event.kind(), event.xid())).second) continue;
    const std::string text =
        absl::StrCat(timeline.ranks[affected[0]].host, ", ", NameDevice(event), ": ", event.text());
    result.events.push_back({"hardware_event", {timeline, affected}, text});
  }
}

Survey SurveyParts(const CauseInput& input) {
  const Timeline& timeline = input.timeline;
  Survey survey{.parts = std::vector<PartSurvey>(timeline.capture.parts.size()),
                .shared = std::vector<SharedGpu>(timeline.ranks.size())};
  std::vector<std::vector<int>> ranks_of_part(survey.parts.size());
  std::map<std::string_view, size_t> part_of_gpu;
  std::set<std::string_view> split_gpus;
  bool several_hosts = false;
  for (const Rank& rank : timeline.ranks) {
    survey.gpus.push_back({rank.index});
    ranks_of_part[rank.part].push_back(rank.index);
    several_hosts |= rank.host != timeline.ranks.front().host;
    if (part_of_gpu.try_emplace(rank.gpu_uuid, rank.part).first->second != rank.part) split_gpus.insert(rank.gpu_uuid);
  }
  ParallelFor(survey.parts.size(), [&](size_t part) {
    if (!ranks_of_part[part].empty()) SurveyPart(input, part, ranks_of_part[part], several_hosts, survey);
    return absl::OkStatus();
  }).IgnoreError();
  // Where each rank has a daemon of its own, as under `run`, that daemon takes the job's other ranks for strangers.
  for (const Rank& rank : timeline.ranks) {
    if (split_gpus.contains(rank.gpu_uuid)) survey.shared[rank.index] = {};
  }
  return survey;
}

std::vector<CounterWindow> ReadWindows(const Timeline& timeline, std::span<const int> indices,
                                       std::span<const int> steps) {
  std::vector<CounterWindow> windows;
  std::optional<size_t> part;
  HostCounters host;
  const size_t count = std::min(indices.size(), kMaxComparedRanks);
  for (size_t i = 0; i < count; ++i) {
    const Rank& rank = timeline.ranks[indices[i * indices.size() / count]];
    if (std::exchange(part, rank.part) != rank.part)
      host = ReadCounters(timeline.capture.parts[rank.part].folder).value_or(HostCounters());
    windows.emplace_back(timeline, rank, host, steps);
  }
  return windows;
}

// The ranks that the finding does not name. For a GPU or a host, those of its ranks' stages if there are any.
std::vector<int> RanksToCompare(const Timeline& timeline, const Finding& finding) {
  std::set<int> stages;
  for (const int index : finding.ranks.indices) stages.insert(timeline.stages[index]);
  std::vector<int> all, alike;
  for (const Rank& rank : timeline.ranks) {
    if (finding.ranks.contains(rank)) continue;
    all.push_back(rank.index);
    if (stages.contains(timeline.stages[rank.index])) alike.push_back(rank.index);
  }
  return alike.empty() || finding.kind == "slow_link" ? all : alike;
}

void FindCause(const CauseInput& input, Finding& finding) {
  const bool is_link = finding.kind == "slow_link";
  const auto find = is_link ? FindLinkCause : finding.kind == "slow_gpu" ? FindGpuCause : FindHostCause;
  const std::vector<CounterWindow> ranks = ReadWindows(input.timeline, finding.ranks.indices, input.StepsOf(finding));
  const std::vector<CounterWindow> others =
      ReadWindows(input.timeline, RanksToCompare(input.timeline, finding), input.StepsOf(finding));
  std::vector<const CounterWindow*> peers;
  for (const CounterWindow& other : others) peers.push_back(&other);
  std::map<std::string_view, std::pair<std::vector<int>, std::vector<Measurement>>> by_cause;
  for (const CounterWindow& rank : ranks) {
    std::optional<Cause> cause = find({input, finding, rank, peers});
    if (!cause) continue;
    auto& [indices, evidence] = by_cause[cause->name];
    indices.push_back(rank.rank().index);
    if (evidence.empty()) evidence = std::move(cause->evidence);
  }
  if (by_cause.empty()) return;
  auto& [name, shown] =
      *std::ranges::max_element(by_cause, {}, [](const auto& each) { return each.second.first.size(); });
  // One bad link slows all the ranks that it joins, but one bad GPU or core does not explain the other ranks.
  if (!is_link && 2 * shown.first.size() <= ranks.size()) return;
  finding.cause = name;
  for (Measurement& measured : shown.second) {
    if (finding.ranks.indices.size() > 1) measured.ranks = {input.timeline, {shown.first.front()}};
    finding.evidence.push_back(std::move(measured));
  }
}

bool CountersCanExplain(const Finding& finding) {
  return (finding.kind == "slow_gpu" || finding.kind == "slow_host" || finding.kind == "slow_link") &&
         finding.cause.empty() && !finding.ranks.indices.empty() && !finding.evidence.empty();
}

void AddEventsAndGaps(const Survey& survey, bool lacks_counters, Detections& found) {
  std::set<std::string> unread;
  if (lacks_counters)
    unread.emplace("the hardware's and the hosts' counters (the capture has none for the slow ranks)");
  size_t events = 0;
  for (const PartSurvey& part : survey.parts) {
    unread.insert(part.unread.begin(), part.unread.end());
    for (const Warning& event : part.events) {
      if (++events <= kMaxEventWarnings) found.warnings.push_back(event);
    }
  }
  if (events > kMaxEventWarnings)
    found.warnings.push_back({"more_hardware_events", {}, absl::StrCat(events - kMaxEventWarnings)});
  if (!unread.empty())
    found.not_checked.push_back({"unread_counters", {}, ListSome({unread.begin(), unread.end()}, kMaxUnreadShown)});
}

}  // namespace

void AddCounterCauses(const CauseInput& input, Detections& found) {
  const Survey survey = SurveyParts(input);
  const auto has_counters = [&](int index) { return survey.parts[input.timeline.ranks[index].part].has_counters; };
  bool lacks_counters = false;
  for (Finding& finding : found.findings) {
    if (!CountersCanExplain(finding)) continue;
    const bool any = std::ranges::any_of(finding.ranks.indices, has_counters);
    lacks_counters |= !any;
    if (any) FindCause(input, finding);
  }
  ReportSharedGpus(input, survey.shared, found);
  for (Finding& finding : found.findings) {
    if (finding.kind != "slow_gpu" && finding.kind != "slow_link") continue;
    for (const int index : finding.ranks.indices) finding.gpus.push_back(survey.gpus[index]);
  }
  AddEventsAndGaps(survey, lacks_counters, found);
}

}  // namespace ndtrace
