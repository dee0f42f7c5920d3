#include "base/text.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/output/costs.h"
#include "daemon/output/overview.h"
#include "daemon/output/render.h"
#include "daemon/output/sentences.h"
#include "daemon/output/table.h"

namespace ndtrace {
namespace {

// The terminal gets the start of each list; JSON and the page get more.
constexpr size_t kTextRanks = 16;
constexpr size_t kTextRows = 8;

std::string Time(double ns) { return ns == 0 ? "-" : FormatDuration(std::llround(ns)); }
std::string Factor(double ratio) { return absl::StrFormat("%.2fx", ratio); }
std::string Bullet(std::string_view indent, const std::string& text) {
  return std::string(indent) + Printable(text) + "\n";
}

std::vector<std::string> WithCosts(std::vector<std::string> cells, const Breakdown& time) {
  for (const CostName& cost : kCostNames) cells.push_back(Time(cost.of(time)));
  return cells;
}

TextTable CostTable(std::vector<std::string> headings) {
  for (const CostName& cost : kCostNames) headings.emplace_back(cost.name);
  return TextTable(std::move(headings));
}

std::string StepTimesText(const StepTimes& times) {
  return absl::StrCat("median ", Time(times.median_ns), ", mean ", Time(times.mean_ns), ", p99 ", Time(times.p99_ns));
}

std::string StepsOverview(const Timeline& timeline, const Report& report) {
  if (timeline.steps.empty()) return "No whole steps were found, so times are for the whole recording\n";
  const bool by_kind = report.step_kinds.size() > 1;
  std::string text = absl::StrCat(Plural(timeline.steps.size(), "step"), " (by ", timeline.step_source, ")");
  if (!by_kind) text += ", " + StepTimesText(report.steady);
  if (timeline.microbatches > 1) absl::StrAppend(&text, ", ", timeline.microbatches, " microbatches each");
  if (!timeline.schedule.name().empty()) absl::StrAppend(&text, ", schedule ", std::string(timeline.schedule.name()));
  if (!timeline.options.steps.empty()) text += "; only step " + FormatNumberList(timeline.options.steps) + " counted";
  if (report.warm_up_steps > 0) text += "; " + Plural(report.warm_up_steps, "warm-up step") + " left out below";
  text += "\n";
  for (const StepTimes& times : by_kind ? std::span(report.step_kinds) : std::span<const StepTimes>())
    text += Bullet("  ", Plural(times.steps.size(), std::string(StepKindName(times.kind)) + " step") + ": " +
                             StepTimesText(times));
  return text;
}

std::string MeshAndSteps(const Timeline& timeline, const Report& report) {
  std::string text;
  absl::StrAppend(&text, "\nMesh ", timeline.mesh.ToString(), " (", timeline.mesh.source, "), ",
                  Plural(timeline.ranks.size(), "rank"), "\n");
  for (const std::string& line : timeline.mesh.evidence) text += Bullet("  ", line);
  return text + StepsOverview(timeline, report);
}

std::string Costs(const Timeline& timeline, const Report& report) {
  TextTable table = CostTable({"<", "total"});
  const auto add = [&](const std::string& name, const Breakdown& time) {
    if (time.total() > 0) table.Add(WithCosts({name, Time(time.total())}, time));
  };
  add(timeline.steps.empty() ? "recording" : "step", report.time);
  for (const int part : {1, 2, 3, kPipelinePart, 0}) add(absl::StrCat("  ", kPartNames[part]), report.parts[part]);
  for (size_t stage = 0; stage < report.stages.size() && report.stages.size() > 1; ++stage) {
    add(absl::StrCat("stage ", stage), report.stages[stage].time);
  }
  std::string text = table.Render("Where the time goes, on the mean GPU");
  if (report.theoretical_bubble > 0) text += Bullet("  ", BubbleSentence(report));
  if (report.time.to_host_bytes + report.time.to_device_bytes >= kThresholds.min_offloaded_bytes)
    text += Bullet("  ", CopiesSentence(report));
  if (report.launch_delay_ns > 0) {
    absl::StrAppend(&text, "  The mean kernel starts ", Time(report.launch_delay_ns), " after its launch.\n");
  }
  return text;
}

std::string Communication(const Timeline& timeline, const Report& report) {
  TextTable axes({"<axis", "hidden", "transfer", "wait"});
  for (int axis = 0; axis <= kAxisCount; ++axis) {
    const Breakdown& time = report.time;
    if (time.hidden[axis] + time.transfer[axis] + time.wait[axis] == 0) continue;
    axes.Add({std::string(AxisName(static_cast<Axis>(axis))), Time(time.hidden[axis]), Time(time.transfer[axis]),
              Time(time.wait[axis])});
  }
  TextTable phases({"<phase", "time", "exposed"});
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    if (IsComputePhase(static_cast<Phase>(phase)) || report.phase_ns[phase] == 0) continue;
    phases.Add({std::string(PhaseName(static_cast<Phase>(phase))), Time(report.phase_ns[phase]),
                Time(report.phase_exposed_ns[phase])});
  }
  TextTable bandwidth({"<axis", "<function", "size", "links", "median", "slowest link", "best"});
  const auto rate = [](double bytes) { return FormatBytes(bytes) + "/s"; };
  for (const LinkClass& each : report.link_classes) {
    const Link& first = report.links[each.first];
    bandwidth.Add({std::string(AxisName(timeline.group_roles[first.key.group].axis)),
                   std::string(kFunctions[first.key.function]), FormatBytes(first.bytes),
                   absl::StrCat(each.links.size()), rate(report.links[each.median].bus_bandwidth()),
                   rate(report.links[each.links.front()].bus_bandwidth()), rate(each.best_bus_bandwidth)});
  }
  return axes.Render("Communication by axis, without the bubble; the overlap is " + FormatShare(report.overlap_ratio)) +
         phases.Render("Communication by phase") + bandwidth.Render("Bus bandwidth, without waits");
}

std::string Steps(const Timeline& timeline, const Report& report) {
  TextTable table = CostTable({"step", "duration"}), outliers({"step", "duration", "<what grew most"});
  for (size_t step = 0; step < report.steps.size(); ++step) {
    const StepReport& own = report.steps[step];
    const JobStep& job_step = timeline.steps[step];
    const std::string kind = report.step_kinds.size() > 1 ? std::string(StepKindName(job_step.kind)) + " " : "";
    const std::string number = absl::StrCat(job_step.warm_up    ? "warm-up "
                                            : job_step.steady() ? kind
                                                                : "left out ",
                                            step);
    const std::string duration = Time(job_step.duration_ns);
    if (job_step.chosen && table.rows() < kTextRows) table.Add(WithCosts({number, duration}, own.time));
    if (!own.outlier || outliers.rows() == kTextRows) continue;
    outliers.Add({number, duration, own.rank == kNoRank ? "" : absl::StrCat(GrownCost(own), " on rank ", own.rank)});
  }
  TextTable passes({"microbatch", "forward compute", "idle (host)", "backward compute", "idle (host)"});
  for (const auto& both : report.stages.front().microbatches) {
    if (passes.rows() == kTextRows) break;
    passes.Add({absl::StrCat(passes.rows()), Time(both[0].gpu_ns), Time(both[0].host_gap_ns), Time(both[1].gpu_ns),
                Time(both[1].host_gap_ns)});
  }
  return table.Render(report.steps.size() > kTextRows ? "The first steps" : "Steps") +
         outliers.Render("Outlier steps") +
         passes.Render(report.stages.size() > 1 ? "Microbatches on stage 0" : "Microbatches");
}

// With a finding, ranks and stages are left out: its saving already says what they cost.
std::string WhatIfTable(const Timeline& timeline, const Report& report) {
  const WhatIf& what_if = report.what_if;
  if (what_if.steps == 0 || timeline.ranks.size() == 1) return "";
  if (what_if.doubt) return "\n" + DoubtSentence(what_if) + "\n";
  TextTable table({"<cause", "slowdown caused by this alone", "share"});
  const auto add = [&](const auto& parts, auto name) {
    for (size_t i = 0; i < std::min<size_t>(parts.size(), 3); ++i) {
      if (i == 0 || parts[i].share >= 0.05)
        table.Add({name(parts[i].which), Factor(parts[i].slowdown), FormatShare(parts[i].share)});
    }
  };
  if (report.findings.empty()) {
    add(what_if.workers, [](GlobalRank rank) { return absl::StrCat("rank ", rank); });
    add(what_if.stages, [](int stage) { return absl::StrCat("stage ", stage); });
  }
  add(what_if.operations, [](Phase phase) { return std::string(PhaseName(phase)); });
  return table.Render(WhatIfSentence(timeline, what_if));
}

std::string Ranks(const Timeline& timeline, const Report& report) {
  std::vector<size_t> shown = report.ranks_by_suspicion;
  shown.resize(std::min(shown.size(), kTextRanks));
  std::ranges::sort(shown);
  const auto pod = [&](size_t index) { return std::string(timeline.ranks[index].setting("NDTRACE_POD")); };
  const bool in_pods = std::ranges::any_of(shown, [&](size_t index) { return !pod(index).empty(); });
  TextTable table({"rank", "<", "<host", in_pods ? "<pod" : "<", "kernels", "span", "idle", "compute", "overlap",
                   "clock error", "<lost"});
  for (const size_t index : shown) {
    const Rank& rank = timeline.ranks[index];
    const pb::DigestHead& head = rank.head();
    std::string losses;
    for (const Account& account : rank.accounts) {
      for (const auto& [cause, count] : account.losses) absl::StrAppend(&losses, count, " ", cause, " ");
    }
    if (!rank.complete) losses += losses.empty() ? "unknown" : "and maybe more";
    const auto seen = [&](const std::string& text) { return rank.complete || head.kernels() > 0 ? text : "unknown"; };
    table.Add({absl::StrCat(rank.rank), timeline.mesh.Describe(rank.rank), rank.host, pod(index),
               seen(absl::StrCat(head.kernels())), seen(Time(report.ranks[index].span_ns)), seen(Time(head.idle_ns())),
               seen(Time(head.compute_ns())), seen(FormatShare(report.ranks[index].overlap_ratio)),
               timeline.ClockOf(rank).bound_ns ? Time(*timeline.ClockOf(rank).bound_ns) : "unknown",
               losses.empty() ? "0" : losses});
  }
  return table.Render(shown.size() < timeline.ranks.size()
                          ? absl::StrCat("The ", shown.size(), " most suspect ranks, over the whole recording")
                          : "Ranks, over the whole recording");
}

std::string Kernels(const Report& report) {
  TextTable kernels({"total", "calls", "<kernel"}), ranges({"count", "host", "GPU span", "GPU busy", "<range"});
  for (const KernelReport& kernel : report.kernels) {
    if (kernels.rows() < kTextRows)
      kernels.Add({Time(kernel.total_ns), absl::StrCat(kernel.count), Demangle(kernel.name)});
  }
  for (const MeanRange& range : report.longest_ranges) {
    if (ranges.rows() == kTextRows) break;
    ranges.Add(
        {absl::StrCat(range.count), Time(range.host_ns), Time(range.gpu_span_ns), Time(range.gpu_busy_ns), range.name});
  }
  return kernels.Render("Top kernels, on all ranks") + ranges.Render("NVTX ranges, on average");
}

std::string Changes(const std::string& title, const std::vector<Diff::Change>& changes) {
  TextTable table({"change", "before", "after", "<"});
  for (const Diff::Change& change : changes) {
    const double ns = change.growth_ns();
    if (table.rows() == kTextRows || std::abs(ns) < 1) break;
    table.Add({(ns > 0 ? "+" : "-") + Time(std::abs(ns)), Time(change.before_ns), Time(change.after_ns), change.name});
  }
  return table.Render(title);
}

}  // namespace

std::string RenderText(const Timeline& timeline, const Report& report, const TextOptions& options) {
  std::string overview = RenderOverview(timeline, report, options);
  if (!options.full) return overview;
  return overview + MeshAndSteps(timeline, report) + Costs(timeline, report) + Communication(timeline, report) +
         Steps(timeline, report) + WhatIfTable(timeline, report) + Ranks(timeline, report) + Kernels(report);
}

std::string RenderText(const Diff& diff) {
  std::string text = Bullet("", DiffSummary(diff));
  for (const std::string& warning : WarningSentences(diff)) text += Bullet("  ", warning);
  TextTable times({"<", "before", "after", "change"});
  for (const Diff::Times& each : diff.kinds.empty() ? std::span(&diff.step, 1) : std::span(diff.kinds)) {
    const std::string kind = diff.kinds.empty() ? "" : std::string(StepKindName(each.kind)) + " ";
    for (const Diff::Change& change : {each.median, each.mean, each.p99}) {
      times.Add({kind + change.name, Time(change.before_ns), Time(change.after_ns),
                 absl::StrFormat("%+.1f%%", 100 * change.growth_share())});
    }
  }
  if (diff.unit == Diff::kStep) text += times.Render("Steps");
  TextTable settings({"<", "<before", "<after"});
  const auto shown = [](const std::string& value) { return value.empty() ? "(not set)" : value; };
  for (const Diff::Setting& each : diff.settings) settings.Add({each.name, shown(each.before), shown(each.after)});
  absl::StrAppend(&text, "\nThe overlap is ", FormatShare(diff.overlap_before), " before, and ",
                  FormatShare(diff.overlap_after), " after\n");
  std::vector<Diff::Change> costs = diff.costs;
  for (Diff::Change& cost : costs) cost.name = CostByKey(cost.name).name;
  return text + settings.Render("Settings") + Changes("Where the time goes, on the mean GPU", costs) +
         Changes("Phases", diff.phases) + Changes("Kernels", diff.kernels);
}

}  // namespace ndtrace
