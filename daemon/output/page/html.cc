#include "daemon/output/page/html.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/json.h"
#include "daemon/output/page/scope.h"
#include "daemon/output/sentences.h"

namespace ndtrace {
namespace {

constexpr size_t kPageSteps = 200;
constexpr size_t kPageRanges = 50;
constexpr size_t kPageCalls = 8;  // The most operations that are listed for one kernel.

// The JSON report, without what grows with the job and is not shown.
Json BoundedReport(const Timeline& timeline, const Report& report) {
  Json document = ReportJson(timeline, report, "");
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    Json rank = RankJson(timeline, report, index), kept;
    for (const char* key : {"rank", "host", "pod", "coords", "clock", "step", "complete", "losses"})
      kept[key] = rank[key];
    document["ranks"].push_back(std::move(kept));
  }
  for (const LinkClass& each : report.page_link_classes) {
    Json slowest = LinkJson(timeline, report.links[each.links.front()]);
    slowest["links"] = each.links.size();
    slowest["median_bus_bytes_per_s"] = LinkJson(timeline, report.links[each.median])["bus_bytes_per_s"];
    document["bandwidth"].push_back(std::move(slowest));
  }

  document["interludes"] = InterludeSentences(report);
  auto& steps = document["steps"]["list"].get_ref<Json::array_t&>();
  steps.erase(steps.begin(), steps.end() - std::min(steps.size(), kPageSteps));
  document["ranges"].clear();
  for (const MeanRange& range : report.longest_ranges) {
    if (document["ranges"].size() == kPageRanges) break;
    document["ranges"].push_back(RangeJson(range.name, report.ranges.at(range.name)));
  }
  return document;
}

// The arrays' fields are named in rows.js.
Json RankSlices(const RankTimeline& rank, const PageScope& scope, bool full, int64_t origin_ns) {
  Json passes = Json::array(), compute = Json::array(), operations = Json::array(), cut_ns;
  const auto fits = [&](size_t used, int64_t start_ns) {
    if (used >= scope.slices_per_rank) cut_ns = start_ns - origin_ns;
    return used < scope.slices_per_rank;
  };
  for (const Pass& pass : rank.passes) {
    if (!scope.Holds(pass.step)) continue;
    if (!fits(passes.size(), pass.start_ns)) break;
    passes.push_back(
        {pass.start_ns - origin_ns, pass.end_ns - pass.start_ns, pass.phase, pass.microbatch, pass.source});
  }
  for (size_t index = 0; full && index < rank.labels.size(); ++index) {
    const Span& span = rank.digest.spans[index];
    const SpanLabel& label = rank.labels[index];
    if (!scope.Holds(label.step) || span.has(Span::kUnfinished)) continue;
    if (!fits(compute.size() + operations.size(), span.start_ns)) break;
    Json slice = {span.start_ns - origin_ns, span.duration_ns, label.phase};
    if (!span.communicates()) {
      slice.insert(slice.end(), {span.busy_ns, span.idle_host_ns});
      compute.push_back(std::move(slice));
      continue;
    }
    Json calls = Json::array();
    for (size_t call = 0; call < std::min<size_t>(label.operation_count, kPageCalls); ++call) {
      const SpanOperation& operation = rank.OperationsOf(index)[call];
      const Match& match = rank.MatchesOf(index)[call];
      calls.push_back({operation.function, operation.bytes, match.group, match.peer, match.state, match.id});
    }
    slice.insert(slice.end(), {label.axis, label.matched ? label.wait_ns : -1, label.last_to_start,
                               label.operation_count, std::move(calls)});
    operations.push_back(std::move(slice));
  }
  return {{"full", full},
          {"cut_ns", cut_ns},
          {"passes", std::move(passes)},
          {"compute", std::move(compute)},
          {"operations", std::move(operations)}};
}

// Gives the matches small numbers, which JavaScript holds exactly. Returns the members of the groups that are used.
Json RenumberMatches(const Timeline& timeline, std::vector<Json>& ranks) {
  constexpr size_t kGroup = 2, kMatch = 5;
  absl::flat_hash_map<uint64_t, size_t> numbers = {{0, 0}};
  std::vector<Json> groups(timeline.groups.size());
  for (Json& rank : ranks) {
    if (rank.is_null()) continue;
    for (Json& operation : rank["operations"]) {
      for (Json& call : operation.back()) {
        call[kMatch] = numbers.try_emplace(call[kMatch].get<uint64_t>(), numbers.size()).first->second;
        const int group = call[kGroup];
        if (group < 0 || !groups[group].is_null()) continue;
        std::vector<GlobalRank> members = timeline.groups[group].members;
        const bool whole = std::erase(members, -1) == 0 && timeline.groups[group].size_known;
        groups[group] = {{"ranks", FormatNumberList(members)}, {"size", members.size()}, {"whole", whole}};
      }
    }
  }
  return groups;
}

absl::StatusOr<Json> PhaseTimeline(const Timeline& timeline, const Report& report) {
  NDT_ASSIGN_OR_RETURN(const PageScope scope, ChoosePageScope(timeline, report));
  // Times count from here, since JavaScript cannot hold nanoseconds since the epoch.
  const Rank& first = timeline.ranks.front();
  const int64_t origin_ns = scope.steps > 0 ? timeline.steps[scope.first_step].start_ns
                                            : first.head().first_start_ns() + timeline.ClockOf(first).middle_offset_ns;
  std::vector<Json> ranks(timeline.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(ranks.size(), [&](size_t index) -> absl::Status {
    if (scope.detail[index] == PageScope::kLeftOut) return absl::OkStatus();
    NDT_ASSIGN_OR_RETURN(const RankTimeline rank, timeline.Load(index));
    ranks[index] = RankSlices(rank, scope, scope.detail[index] == PageScope::kFull, origin_ns);
    return absl::OkStatus();
  }));

  Json object = {{"steps", Json::array()}, {"functions", kFunctions}, {"groups", RenumberMatches(timeline, ranks)}};
  for (int step = scope.first_step; step < scope.first_step + scope.steps; ++step) {
    const JobStep& own = timeline.steps[step];
    object["steps"].push_back({{"step", step}, {"start", own.start_ns - origin_ns}, {"end", own.end_ns - origin_ns}});
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) object["phases"].push_back(PhaseName(static_cast<Phase>(phase)));
  for (int axis = 0; axis <= kAxisCount; ++axis) object["axes"].push_back(AxisName(static_cast<Axis>(axis)));
  for (const Source source : {Source::kInferred, Source::kObserved, Source::kDeclared}) {
    object["sources"].push_back(SourceName(source));
  }
  object["ranks"] = std::move(ranks);
  return object;
}

// Returns this folder's assets as one document, with `json` as its data.
std::string PageWithData(const std::string& json) {
  constexpr char kPage[] =
#include "page.inc"
      ;
  // In JSON a '<' can only be in a string. Without one, no text can end the script element or open a comment.
  return absl::StrReplaceAll(kPage, {{"{{data}}", absl::StrReplaceAll(json, {{"<", "\\u003c"}})}});
}

}  // namespace

absl::StatusOr<std::string> RenderHtml(const Timeline& timeline, const Report& report) {
  Json document = BoundedReport(timeline, report);
  NDT_ASSIGN_OR_RETURN(document["timeline"], PhaseTimeline(timeline, report));
  return PageWithData(document.dump());
}

}  // namespace ndtrace
