#include "daemon/analysis/verdict.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/statistics.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// A backward pass normally takes two to three times as long as its forward pass.
constexpr double kLongBackward = 4;

struct Cost {
  std::string_view kind;
  const char* words;
  double ns;
};

Cost LargestCost(const Breakdown& time) {
  return std::max({Cost{"compute", "compute", time.compute},
                   Cost{"exposed_communication", "communication that no compute hides", time.exposed()},
                   Cost{"pipeline_bubble", "the pipeline's bubble", time.bubble},
                   Cost{"launch_bound", "waiting for the host to launch work", time.idle_host}},
                  [](const Cost& a, const Cost& b) { return a.ns < b.ns; });
}

std::string DetailOf(const Cost& cost, const Report& report) {
  if (cost.kind == "pipeline_bubble" && report.theoretical_bubble > 0) {
    return absl::StrCat("; with even stages and these microbatches it would be ",
                        FormatShare(report.theoretical_bubble));
  }
  if (cost.kind != "exposed_communication") return "";
  int largest = static_cast<int>(Phase::kUnattributed);
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    // Most of a pipeline's time is its bubble.
    if (IsPipelinePhase(static_cast<Phase>(phase)) && 2 * report.time.transfer[kPp] < cost.ns) continue;
    if (report.phase_exposed_ns[phase] > report.phase_exposed_ns[largest]) largest = phase;
  }
  return absl::StrCat(", above all ", std::string(PhaseName(static_cast<Phase>(largest))), "; ",
                      FormatShare(Share(Sum(report.time.wait), cost.ns)), " of that is waiting for peers");
}

std::string WhoIsToBlame(const Timeline& timeline, const Report& report) {
  if (!report.findings.empty()) {
    std::string sentence = report.findings.front().summary + ".";
    sentence[0] = absl::ascii_toupper(sentence[0]);
    return sentence;
  }
  if (timeline.mesh.world_size == 1) return "This job has one rank, so there is none to compare it with.";
  if (timeline.ranks.size() == 1) return "Inconclusive: the capture holds one rank, and none to compare it with.";
  if (SteadySteps(timeline).size() < kFewestStepsToBlame) {
    return absl::StrCat("Inconclusive: with ", Plural(SteadySteps(timeline).size(), "whole step"),
                        " after warm-up, no rank can be shown to be slow. Record more steps.");
  }
  const auto lost = [&](const Rank& rank) {
    const bool cut_off = !rank.complete && timeline.capture.parts[rank.part].manifest.end_ns() != 0;
    return cut_off || rank.accounts[pb::RECORD_ACTIVITY].lost() > 0;
  };
  if (!timeline.missing_ranks.empty() || std::ranges::any_of(timeline.ranks, lost)) {
    return "Inconclusive: no rank that was recorded in full holds the others up, but not all were.";
  }
  return "No rank holds the others up.";
}

}  // namespace

void WriteVerdict(const Timeline& timeline, Report& report) {
  for (Finding& finding : report.findings) {
    if (finding.saving >= 0.005) {
      absl::StrAppend(&finding.summary, "; fixing it saves ", FormatShare(finding.saving), " of each step");
    }
  }
  const Cost cost = LargestCost(report.time);
  report.largest_cost = {cost.kind, std::min(Share(cost.ns, report.duration_ns), 1.0)};
  report.verdict = {WhoIsToBlame(timeline, report)};
  if (report.duration_ns == 0) {
    report.verdict = {"Inconclusive: no GPU work was recorded."};
    return;
  }
  report.verdict.push_back(
      absl::StrCat("The largest cost is ", cost.words, ": ", FormatShare(report.largest_cost.share),
                   timeline.steps.empty() ? " of the recording" : " of the step", DetailOf(cost, report), "."));
  const Breakdown& backward = report.parts[static_cast<int>(Phase::kBackward)];
  const double ratio = Share(backward.total(), report.parts[static_cast<int>(Phase::kForward)].total());
  if (ratio >= kLongBackward) {
    const Cost within = LargestCost(backward);
    report.verdict.push_back(absl::StrFormat("Backward takes %.1f times as long as forward; %s of it is %s.", ratio,
                                             FormatShare(within.ns / backward.total()), within.words));
  }
}

}  // namespace ndtrace
