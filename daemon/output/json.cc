#include "daemon/output/json.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/parallel.h"
#include "base/text.h"
#include "daemon/output/costs.h"
#include "daemon/output/next_action.h"
#include "daemon/output/render.h"
#include "daemon/output/sentences.h"
#include "daemon/output/stacks_render.h"

namespace ndtrace {
namespace {

constexpr int kTopKernels = 10;
constexpr size_t kJobKernels = 50;
constexpr std::array kRecordKinds = {"activity", "launch", "operation", "range", "api_call", "stack"};
constexpr std::array kCostKinds = {"compute", "exposed_communication", "pipeline_bubble", "launch_bound",
                                   "idle",    "exposed_copies"};
constexpr std::array kReductionReasons = {"launched_last", "outlast_backward", "not_beside_compute"};

// An object with a key for each axis that is shown; null on an unknown one.
Json MeshAxes(const Mesh& mesh, auto value) {
  Json object = Json::object();
  for (const Axis axis : {kPp, kDp, kCp, kTp, kEp}) {
    if (mesh.shown(axis)) object[std::string(AxisName(axis))] = mesh.known(axis) ? Json(value(axis)) : Json();
  }
  return object;
}

Json Texts(const std::vector<std::string>& texts) {
  Json list = Json::array();
  for (const std::string& text : texts) list.push_back(Printable(text));
  return list;
}

int64_t Ns(double ns) { return std::llround(ns); }
Json RankOrNull(GlobalRank rank) { return rank == kNoRank ? Json() : Json(rank); }
Json NameOrNull(std::string_view name) { return name.empty() ? Json() : Json(name); }
std::string PhaseKey(int phase) { return std::string(PhaseName(static_cast<Phase>(phase))); }

Json TimeJson(const Report& report, const Breakdown& time, bool by_axis = false) {
  const auto of_copies = [&](double amount) { return report.copies_known ? Json(std::llround(amount)) : Json(); };
  Json object = {{"compute_ns", Ns(time.compute)},
                 {"transfer_ns", Ns(time.all_transfer())},
                 {"wait_ns", Ns(time.all_wait())},
                 {"bubble_ns", Ns(time.bubble)},
                 {"idle_host_ns", Ns(time.idle_host)},
                 {"idle_stream_ns", Ns(time.idle_stream)},
                 {"hidden_ns", Ns(time.all_hidden())},
                 {"copy_ns", of_copies(time.copy)},
                 {"to_host_bytes", of_copies(time.to_host_bytes)},
                 {"to_device_bytes", of_copies(time.to_device_bytes)}};
  for (int axis = 0; by_axis && axis <= kAxisCount; ++axis) {
    object["axes"][std::string(AxisName(static_cast<Axis>(axis)))] = {{"transfer_ns", Ns(time.transfer[axis])},
                                                                      {"wait_ns", Ns(time.wait[axis])},
                                                                      {"hidden_ns", Ns(time.hidden[axis])}};
  }
  return object;
}

Json BreakdownJson(const Report& report) {
  Json object = {{"duration_ns", Ns(report.duration_ns)},
                 {"time", TimeJson(report, report.time, /*by_axis=*/true)},
                 {"overlap_ratio", report.overlap_ratio},
                 {"launch_delay_ns", Ns(report.launch_delay_ns)},
                 {"bubble", {{"measured", report.bubble_share}, {"theoretical", report.theoretical_bubble}}},
                 {"phases", Json::object()}};
  Json& reductions = object["gradient_reductions"] = {{"count", report.reductions.count}};
  for (size_t reason = 0; reason < kReductionReasons.size(); ++reason)
    reductions["exposed_ns"][kReductionReasons[reason]] = Ns(report.reductions.ns[reason]);
  for (size_t part = 0; part < report.parts.size(); ++part) {
    object["parts"][kPartNames[part]] = TimeJson(report, report.parts[part], /*by_axis=*/true);
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    if (report.phase_ns[phase] == 0) continue;
    object["phases"][PhaseKey(phase)] = {{"total_ns", Ns(report.phase_ns[phase])},
                                         {"exposed_ns", Ns(report.phase_exposed_ns[phase])}};
  }
  const auto pass_json = [](const PassProfile& pass) -> Json {
    // The last two are the first two under their older names.
    return {{"compute_ns", Ns(pass.gpu_ns)},
            {"idle_host_ns", Ns(pass.host_gap_ns)},
            {"span_ns", Ns(pass.span_ns)},
            {"gpu_ns", Ns(pass.gpu_ns)},
            {"host_gap_ns", Ns(pass.host_gap_ns)}};
  };
  for (const StageReport& stage : report.stages) {
    Json microbatches = Json::array();
    for (const auto& both : stage.microbatches) {
      microbatches.push_back({{"forward", pass_json(both[0])}, {"backward", pass_json(both[1])}});
    }
    object["stages"].push_back({{"ranks", stage.ranks},
                                {"time", TimeJson(report, stage.time, /*by_axis=*/true)},
                                {"microbatches", microbatches}});
  }
  return object;
}

Json StepsJson(const Timeline& timeline, const Report& report) {
  Json list = Json::array(), outliers = Json::array();
  for (size_t step = 0; step < report.steps.size(); ++step) {
    const StepReport& own = report.steps[step];
    list.push_back({{"duration_ns", timeline.steps[step].duration_ns},
                    {"kind", StepKindName(timeline.steps[step].kind)},
                    {"warm_up", timeline.steps[step].warm_up},
                    {"overlaps_interlude", timeline.steps[step].overlaps_interlude},
                    {"time", TimeJson(report, own.time)}});
    if (!timeline.options.steps.empty()) list.back()["chosen"] = timeline.steps[step].chosen;
    if (!own.outlier) continue;
    outliers.push_back({{"step", step}, {"cause", own.cause}, {"rank", RankOrNull(own.rank)}});
  }
  Json kinds = Json::object();
  for (const StepTimes& times : report.step_kinds) {
    kinds[std::string(StepKindName(times.kind))] = {{"count", times.steps.size()},
                                                    {"median_ns", times.median_ns},
                                                    {"mean_ns", Ns(times.mean_ns)},
                                                    {"p99_ns", times.p99_ns}};
  }
  const auto known = [&](int64_t ns) { return report.steady.steps.empty() ? Json() : Json(ns); };
  return {{"count", timeline.steps.size()},
          {"median_ns", known(report.steady.median_ns)},
          {"mean_ns", known(Ns(report.steady.mean_ns))},
          {"p99_ns", known(report.steady.p99_ns)},
          {"kinds", kinds},
          {"schedule", NameOrNull(timeline.schedule.name())},
          {"warm_up", report.warm_up_steps},
          {"microbatches", timeline.microbatches > 0 ? Json(timeline.microbatches) : Json()},
          {"source", timeline.step_source},
          {"outliers", outliers},
          {"list", list}};
}

Json WhatIfJson(const WhatIf& what_if) {
  const auto parts = [](const auto& each, const char* key, auto name) {
    Json list = Json::array();
    for (const auto& part : each)
      list.push_back({{key, name(part.which)}, {"slowdown", part.slowdown}, {"share", part.share}});
    return list;
  };
  // With nothing replayed, these are unknown.
  const auto known = [&](auto value) { return what_if.steps > 0 ? Json(value) : Json(); };
  const auto trusted = [&](auto value) { return what_if.doubt ? Json() : Json(value); };
  return {{"reason", what_if.doubt ? Json(DoubtSentence(what_if)) : Json()},
          {"slowdown", trusted(what_if.slowdown)},
          {"replayed_steps", what_if.steps},
          {"replayed_ranks", what_if.ranks},
          {"measured_ns", known(Ns(what_if.measured_ns))},
          {"replayed_ns", known(Ns(what_if.replayed_ns))},
          {"ideal_ns", trusted(Ns(what_if.ideal_ns))},
          {"replay_error", known(what_if.error)},
          {"workers", parts(what_if.workers, "rank", std::identity())},
          {"stages", parts(what_if.stages, "stage", std::identity())},
          {"operations", parts(what_if.operations, "phase", PhaseName)}};
}

Json GpusJson(const Timeline& timeline, const Finding& finding) {
  Json list = Json::array();
  for (const GpuOfRank& gpu : finding.gpus) {
    const Rank& rank = timeline.ranks[gpu.rank_index];
    list.push_back({{"rank", rank.rank},
                    {"host", Printable(rank.host)},
                    {"index", gpu.index ? Json(*gpu.index) : Json()},
                    {"uuid", NameOrNull(Printable(rank.gpu_uuid))},
                    {"pci_address", NameOrNull(Printable(gpu.pci_address))}});
  }
  return list;
}

Json ChangesJson(const std::vector<Diff::Change>& changes) {
  Json list = Json::array();
  for (const Diff::Change& change : changes) {
    list.push_back(
        {{"name", Printable(change.name)}, {"before_ns", Ns(change.before_ns)}, {"after_ns", Ns(change.after_ns)}});
  }
  return list;
}

Json DiffTimesJson(const Diff::Times& times) {
  Json object = {{"before_ns", Ns(times.median.before_ns)},
                 {"after_ns", Ns(times.median.after_ns)},
                 {"within_noise", times.outcome == Diff::Times::kWithinNoise}};
  for (const Diff::Change& change : {times.median, times.mean, times.p99})
    object[change.name] = {{"before_ns", Ns(change.before_ns)}, {"after_ns", Ns(change.after_ns)}};
  return object;
}

Json DiffFindingsJson(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings)
    list.push_back({{"kind", finding.kind},
                    {"ranks", finding.ranks.global},
                    {"saving", finding.saving_known ? Json(finding.saving) : Json()}});
  return list;
}

// As an item `depth` levels down in a document that is indented by two.
std::string Indented(const Json& value, size_t depth) {
  return absl::StrReplaceAll(value.dump(2), {{"\n", "\n" + std::string(2 * depth, ' ')}});
}

// Writes a list in the top level of a document, without holding all of it.
void WriteList(size_t size, absl::FunctionRef<Json(size_t)> item, TextSink write) {
  constexpr size_t kItemsAtOnce = 1024;
  for (size_t first = 0; first < size; first += kItemsAtOnce) {
    std::vector<std::string> texts(std::min(kItemsAtOnce, size - first));
    ParallelFor(texts.size(), [&](size_t i) {
      texts[i] = (first + i == 0 ? "[\n    " : ",\n    ") + Indented(item(first + i), 2);
      return absl::OkStatus();
    }).IgnoreError();
    for (const std::string& text : texts) write(text);
  }
  write(size == 0 ? "[]" : "\n  ]");
}

}  // namespace

Json LinkJson(const Timeline& timeline, const Link& link) {
  return {{"communicator", absl::StrFormat("%016x", timeline.groups[link.key.group].hash)},
          {"axis", AxisName(timeline.group_roles[link.key.group].axis)},
          {"ranks", FormatNumberList(RanksOf(timeline, link))},
          {"function", kFunctions[link.key.function]},
          {"sender", RankOrNull(link.key.sender)},
          {"bytes", Ns(link.bytes)},
          {"samples", link.samples},
          {"algorithm_bytes_per_s", Ns(link.algorithm_bandwidth())},
          {"bus_bytes_per_s", Ns(link.bus_bandwidth())},
          {"best_bus_bytes_per_s", Ns(link.best_bus_bandwidth())}};
}

Json RankJson(const Timeline& timeline, const Report& report, size_t index) {
  const Rank& rank = timeline.ranks[index];
  const RankProfile& profile = report.ranks[index];
  const pb::DigestHead& head = rank.head();
  Json kernels = Json::array(), records, losses = Json::object(), phases = Json::object();
  for (const pb::KernelTotal& total : head.kernel_totals()) {
    if (kernels.size() == kTopKernels) break;
    kernels.push_back({{"name", Printable(Demangle(rank.name(total.name())))},
                       {"count", total.count()},
                       {"total_ns", total.total_ns()}});
  }
  for (size_t kind = 0; kind < kRecordKinds.size(); ++kind) {
    const Account& account = rank.accounts[kind];
    records[kRecordKinds[kind]] = {
        {"produced", account.produced}, {"stored", account.stored}, {"lost", account.lost()}};
    if (account.aged_out > 0) records[kRecordKinds[kind]]["aged_out"] = account.aged_out;
    for (const auto& [cause, count] : account.losses) {
      losses[Printable(cause)] = losses.value(Printable(cause), uint64_t{0}) + count;
    }
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    const PhaseTotal& total = profile.phases[phase];
    if (total.count == 0) continue;
    phases[PhaseKey(phase)] = {{"count", total.count},
                               {"total_ns", total.total_ns},
                               {"wait_ns", total.wait_ns},
                               {"exposed_ns", total.exposed_ns}};
  }
  return {{"rank", rank.rank},
          {"rank_source", rank.rank_source},
          {"host", Printable(rank.host)},
          {"pod", Printable(rank.setting("NDTRACE_POD"))},
          {"gpu", {{"uuid", Printable(rank.gpu_uuid)}, {"name", Printable(rank.gpu_name)}}},
          {"coords", MeshAxes(timeline.mesh, [&](Axis axis) { return timeline.mesh.Coordinate(rank.rank, axis); })},
          {"kernels", head.kernels()},
          {"copies", head.copies()},
          {"memsets", head.memsets()},
          {"memsets_recorded", !rank.process().omits_memsets()},
          {"unfinished", head.unfinished()},
          {"unattributed_kernels", head.unattributed()},
          {"span_ns", profile.span_ns},
          {"idle_ns", head.idle_ns()},
          {"compute_ns", head.compute_ns()},
          {"communication_ns", head.communication_ns()},
          {"overlap_ratio", profile.overlap_ratio},
          {"clock",
           {{"offset_ns", timeline.ClockOf(rank).middle_offset_ns},
            {"bound_ns", timeline.ClockOf(rank).bound_ns ? Json(*timeline.ClockOf(rank).bound_ns) : Json()},
            {"source", timeline.ClockOf(rank).source}}},
          {"step", TimeJson(report, profile.time)},
          {"launch_delay_ns", Ns(profile.launch_delay_ns)},
          {"phases", phases},
          {"top_kernels", kernels},
          {"complete", rank.complete},
          {"records", records},
          {"losses", losses}};
}

Json RangeJson(const std::string& name, const RangeTotal& total) {
  return {{"name", Printable(name)},
          {"count", total.count},
          {"host_ns", total.host_ns},
          {"gpu_span_ns", total.gpu_span_ns},
          {"gpu_busy_ns", total.gpu_busy_ns}};
}

Json ReportJson(const Timeline& timeline, const Report& report, const std::string& capture) {
  Json document;
  if (!capture.empty()) document["capture"] = Printable(capture);
  document["job"] = Printable(timeline.capture.parts.front().manifest.job());
  document["verdict"] = Texts(VerdictSentences(timeline, report));
  document["findings"] = Json::array();
  for (const Finding& finding : report.findings) {
    document["findings"].push_back({{"kind", finding.kind},
                                    {"ranks", finding.ranks.global},
                                    {"summary", Printable(FindingSummary(timeline, finding))},
                                    {"stack", StackJson(finding.stack)},
                                    {"saving", finding.saving_known ? Json(finding.saving) : Json()},
                                    {"evidence", Texts(EvidenceLines(timeline, report, finding))},
                                    {"gpus", GpusJson(timeline, finding)},
                                    {"steps", finding.steps.empty() ? Json() : Json(finding.steps)},
                                    {"cause", NameOrNull(finding.cause)},
                                    {"next", NextAction(finding)}});
  }
  const Verdict::Cost& cost = report.verdict.largest_cost;
  document["largest_cost"] = {{"kind", kCostKinds[cost.kind]}, {"share", cost.share}};
  document["mesh"] = {{"axes", MeshAxes(timeline.mesh, [&](Axis axis) { return timeline.mesh.size(axis); })},
                      {"source", timeline.mesh.source},
                      {"order", timeline.mesh.ToString()},
                      {"evidence", Texts(timeline.mesh.evidence)}};
  document["steps"] = StepsJson(timeline, report);
  document["interludes"] = Json::array();
  for (const Interlude& interlude : timeline.interludes) {
    document["interludes"].push_back({{"kind", InterludeKindName(interlude.kind)},
                                      {"after_step", interlude.after_step},
                                      {"duration_ns", interlude.end_ns - interlude.start_ns}});
  }
  document["breakdown"] = BreakdownJson(report);
  document["what_if"] = WhatIfJson(report.what_if);
  document["top_kernels"] = document["ranges"] = Json::array();
  for (const KernelReport& kernel : std::span(report.kernels).first(std::min(report.kernels.size(), kJobKernels))) {
    document["top_kernels"].push_back(
        {{"name", Printable(Demangle(kernel.name))}, {"count", kernel.count}, {"total_ns", kernel.total_ns}});
  }
  for (const auto& [name, total] : report.ranges) document["ranges"].push_back(RangeJson(name, total));
  document["bandwidth"] = Json::array();
  std::vector<std::string> inferred;
  std::ranges::transform(timeline.inferred_kernels, std::back_inserter(inferred), Demangle);
  document["quality"] = {{"lost_records", report.lost_records},
                         {"incomplete_ranks", report.incomplete_ranks},
                         {"missing_ranks", timeline.missing_ranks},
                         {"missing_hosts", Texts(timeline.capture.missing_hosts)},
                         {"matched_operations", timeline.matched_operations},
                         {"impossible_operations", timeline.impossible_operations},
                         {"inferred_communication_kernels", Texts(inferred)},
                         {"warnings", Texts(WarningSentences(timeline, report))},
                         {"not_checked", Texts(NotCheckedSentences(report))}};
  document["ranks"] = Json::array();
  return document;
}

void WriteJson(const Timeline& timeline, const Report& report, const std::string& capture, TextSink write) {
  const Json document = ReportJson(timeline, report, capture);
  const char* before = "{";
  for (const auto& [key, value] : document.items()) {
    write(absl::StrCat(std::exchange(before, ","), "\n  \"", key, "\": "));
    if (key == "bandwidth") {
      WriteList(
          report.links.size(), [&](size_t i) { return LinkJson(timeline, report.links[i]); }, write);
    } else if (key == "ranks") {
      WriteList(
          timeline.ranks.size(), [&](size_t i) { return RankJson(timeline, report, i); }, write);
    } else {
      write(Indented(value, 1));
    }
  }
  write("\n}\n");
}

std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture) {
  std::string text;
  WriteJson(timeline, report, capture, [&](std::string_view piece) { text += piece; });
  return text;
}

Json DiffJson(const Diff& diff) {
  Json costs = ChangesJson(diff.costs);
  for (Json& cost : costs) {
    const CostName& names = CostByKey(cost["name"].get<std::string>());
    cost["key"] = names.key;
    cost["name"] = names.name_in_diff;
  }
  Json settings = Json::array();
  for (const Diff::Setting& each : diff.settings) {
    settings.push_back(
        {{"name", Printable(each.name)}, {"before", Printable(each.before)}, {"after", Printable(each.after)}});
  }
  Json kinds = Json::object();
  for (const Diff::Times& times : diff.kinds) kinds[std::string(StepKindName(times.kind))] = DiffTimesJson(times);
  return {{"summary", DiffSummary(diff)},
          {"step", DiffTimesJson(diff.step)},
          {"step_kinds", kinds},
          {"findings", {{"new", DiffFindingsJson(diff.findings_new)}, {"gone", DiffFindingsJson(diff.findings_gone)}}},
          {"overlap_ratio", {{"before", diff.overlap_before}, {"after", diff.overlap_after}}},
          {"settings", settings},
          {"costs", costs},
          {"phases", ChangesJson(diff.phases)},
          {"kernels", ChangesJson(diff.kernels)},
          {"warnings", Texts(WarningSentences(diff))}};
}

std::string RenderJson(const Diff& diff) { return DiffJson(diff).dump(2) + "\n"; }

}  // namespace ndtrace
