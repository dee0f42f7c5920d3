#include "daemon/output/page/html.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/costs.h"
#include "daemon/output/json.h"
#include "daemon/output/page/slices.h"
#include "daemon/output/sentences.h"

namespace ndtrace {
namespace {

constexpr size_t kPageSteps = 200;
constexpr size_t kPageRanges = 50;
constexpr size_t kPageChanges = 50;

// What the text report says beyond the JSON one.
void AddSentences(const Timeline& timeline, const Report& report, Json& document) {
  for (size_t i = 0; i < report.findings.size(); ++i) {
    const Finding& finding = report.findings[i];
    Json& shown = document["findings"][i];
    shown["title"] = FindingTitle(finding);
    shown["what"] = Printable(FaultSentence(timeline, finding));
    if (!finding.stack.empty()) shown["code"] = Printable(finding.code.Describe());
  }
  for (Json& outlier : document["steps"]["outliers"]) outlier["cause"] = GrownCost(report.steps[outlier["step"]]);
  document["interludes"] = InterludeSentences(report);
  if (report.theoretical_bubble > 0) document["breakdown"]["bubble"]["sentence"] = BubbleSentence(report);
  if (!report.what_if.doubt) document["what_if"]["sentence"] = WhatIfSentence(timeline, report.what_if);
}

// The JSON report, without what grows with the job and is not shown, and with the timeline.
absl::StatusOr<Json> CaptureJson(const Timeline& timeline, const Report& report) {
  Json document = ReportJson(timeline, report, "");
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    Json rank = RankJson(timeline, report, index), kept;
    for (const char* key : {"rank", "host", "pod", "coords", "clock", "step", "complete", "losses"})
      kept[key] = std::move(rank[key]);
    document["ranks"].push_back(std::move(kept));
  }
  for (const LinkClass& each : report.page_link_classes) {
    Json slowest = LinkJson(timeline, report.links[each.links.front()]);
    slowest["links"] = each.links.size();
    slowest["median_bus_bytes_per_s"] = std::llround(report.links[each.median].bus_bandwidth());
    document["bandwidth"].push_back(std::move(slowest));
  }
  auto& steps = document["steps"]["list"].get_ref<Json::array_t&>();
  steps.erase(steps.begin(), steps.end() - std::min(steps.size(), kPageSteps));
  document["ranges"].clear();
  for (const MeanRange& range : report.longest_ranges) {
    if (document["ranges"].size() == kPageRanges) break;
    document["ranges"].push_back(RangeJson(range.name, report.ranges.at(range.name)));
  }
  AddSentences(timeline, report, document);
  NDT_ASSIGN_OR_RETURN(document["timeline"], TimelineJson(timeline, report));
  return document;
}

// Returns this folder's assets as one document, with this as its data.
std::string PageWithData(Json data) {
  constexpr char kPage[] =
#include "page.inc"
      ;
  for (const CostName& cost : kCostNames)
    data["costs"].push_back({{"key", cost.key}, {"name", cost.name}, {"meaning", cost.meaning}});
  // In JSON a '<' can only be in a string. Without one, no text can end the script element or open a comment.
  return absl::StrReplaceAll(kPage, {{"{{data}}", absl::StrReplaceAll(data.dump(), {{"<", "\\u003c"}})}});
}

}  // namespace

absl::StatusOr<std::string> RenderHtml(const Timeline& timeline, const Report& report) {
  Json data;
  NDT_ASSIGN_OR_RETURN(data["captures"][0], CaptureJson(timeline, report));
  return PageWithData(std::move(data));
}

absl::StatusOr<std::string> RenderHtml(const Diff& diff, const Analysed& before, const Analysed& after) {
  Json data = {{"diff", DiffJson(diff)}};
  auto& kernels = data["diff"]["kernels"].get_ref<Json::array_t&>();
  kernels.resize(std::min(kernels.size(), kPageChanges));
  NDT_ASSIGN_OR_RETURN(data["captures"][0], CaptureJson(before.timeline, before.report));
  NDT_ASSIGN_OR_RETURN(data["captures"][1], CaptureJson(after.timeline, after.report));
  return PageWithData(std::move(data));
}

}  // namespace ndtrace
