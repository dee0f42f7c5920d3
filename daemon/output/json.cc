#include <nlohmann/json.hpp>

#include "base/statistics.h"
#include "base/text.h"
#include "daemon/output/render.h"

namespace ndtrace {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kTopKernels = 10;
constexpr std::array kRecordKinds = {"activity", "launch", "operation", "range", "api_call"};

// An object with a key for each axis that is shown; null on an unknown one.
Json ByAxis(const Mesh& mesh, auto value) {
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

Json RankJson(const Timeline& timeline, const Rank& rank, const RankReport& report) {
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
    for (const auto& [cause, count] : account.losses) {
      losses[Printable(cause)] = losses.value(Printable(cause), uint64_t{0}) + count;
    }
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    const PhaseTotal& total = report.phases[phase];
    if (total.count == 0) continue;
    phases[std::string(PhaseName(static_cast<Phase>(phase)))] = {
        {"count", total.count}, {"total_ns", total.total_ns}, {"wait_ns", total.wait_ns}};
  }
  const int64_t span_ns = head.last_end_ns() - head.first_start_ns();
  return {{"rank", rank.rank},
          {"rank_source", rank.rank_source},
          {"host", Printable(rank.host)},
          {"gpu", {{"uuid", Printable(rank.gpu_uuid)}, {"name", Printable(rank.gpu_name)}}},
          {"coords", ByAxis(timeline.mesh, [&](Axis axis) { return timeline.mesh.Coordinate(rank.rank, axis); })},
          {"kernels", head.kernels()},
          {"copies", head.copies()},
          {"memsets", head.memsets()},
          {"unfinished", head.unfinished()},
          {"unattributed_kernels", head.unattributed()},
          {"span_ns", span_ns},
          {"idle_ns", head.idle_ns()},
          {"compute_ns", head.compute_ns()},
          {"communication_ns", head.communication_ns()},
          {"overlap_ratio", Share(head.hidden_ns(), head.communication_ns())},
          {"clock",
           {{"offset_ns", rank.clock.middle_offset_ns},
            {"bound_ns", rank.clock.bound_ns ? Json(*rank.clock.bound_ns) : Json()},
            {"source", rank.clock.source}}},
          {"phases", phases},
          {"top_kernels", kernels},
          {"complete", rank.complete},
          {"records", records},
          {"losses", losses}};
}

}  // namespace

std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture) {
  Json document, ranks = Json::array();
  uint64_t lost = 0;
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    ranks.push_back(RankJson(timeline, timeline.ranks[index], report.ranks[index]));
    for (const Account& account : timeline.ranks[index].accounts) lost += account.lost();
  }
  if (!capture.empty()) document["capture"] = Printable(capture);
  document["job"] = Printable(timeline.capture.parts.front().manifest.job());
  document["mesh"] = {{"axes", ByAxis(timeline.mesh, [&](Axis axis) { return timeline.mesh.size(axis); })},
                      {"source", timeline.mesh.source},
                      {"order", timeline.mesh.ToString()},
                      {"evidence", Texts(timeline.mesh.evidence)}};
  document["steps"] = {{"count", timeline.steps.size()},
                       {"median_ns", report.median_step_ns},
                       {"warm_up", std::ranges::count(timeline.steps, true, &JobStep::warm_up)},
                       {"microbatches", timeline.microbatches},
                       {"source", timeline.step_source}};
  document["quality"] = {{"lost_records", lost},
                         {"missing_ranks", timeline.missing_ranks},
                         {"matched_operations", timeline.matched_operations},
                         {"impossible_operations", timeline.impossible_operations},
                         {"warnings", Texts(timeline.warnings)}};
  document["ranks"] = std::move(ranks);
  return document.dump(2) + "\n";
}

}  // namespace ndtrace
