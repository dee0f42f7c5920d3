#include "daemon/output/sentences.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

using Wordings = std::map<std::string_view, std::string>;

std::string WordingOr(const Wordings& wordings, std::string_view name, const std::string& general) {
  return wordings.contains(name) ? wordings.at(name) : general;
}

std::string Words(std::string_view name) { return absl::StrReplaceAll(std::string(name), {{"_", " "}}); }
std::string Numbers(const RankSet& ranks) { return NameRanks({ranks.global.begin(), ranks.global.end()}); }

std::string Sentence(std::string clause) {
  clause[0] = absl::ascii_toupper(clause[0]);
  return clause + ".";
}

// "2.9x" or, below 1.5, "12%".
std::string Excess(double ratio) { return ratio < 1.5 ? FormatShare(ratio - 1) : absl::StrFormat("%.1fx", ratio); }

// "rank 5 (host gpu17, pp=1 dp=0 tp=1)" or "ranks 4-7 (host gpu17)".
std::string NumbersAndPlace(const Timeline& timeline, const RankSet& ranks) {
  std::set<std::string> hosts, pods;
  for (const int index : ranks.indices) {
    hosts.insert(timeline.ranks[index].host);
    pods.emplace(timeline.ranks[index].setting("NDTRACE_POD"));
  }
  std::vector<std::string> details;
  if (hosts.size() == 1 && !hosts.contains("") && !hosts.contains(kUnknownHost))
    details.push_back("host " + *hosts.begin());
  if (pods.size() == 1 && !pods.contains("")) details.push_back("pod " + *pods.begin());
  if (ranks.global.size() == 1) details.push_back(timeline.mesh.Describe(ranks.global.front()));
  std::erase(details, "");
  return Numbers(ranks) + (details.empty() ? "" : " (" + absl::StrJoin(details, ", ") + ")");
}

std::string Amount(Measurement::Unit unit, double value) {
  if (unit == Measurement::kNanoseconds) return FormatDuration(value);
  if (unit == Measurement::kBytesPerSecond) return FormatBytes(value) + "/s";
  return unit == Measurement::kShare ? FormatShare(value) : absl::StrCat(value);
}

// The finding without its saving.
std::string FaultClause(const Timeline& timeline, const Finding& finding) {
  const std::string_view kind = finding.kind;
  const std::string ranks = NumbersAndPlace(timeline, finding.ranks);
  const size_t count = finding.ranks.global.size();
  const bool one = count == 1;
  const std::string on_ranks = count == 0 ? "" : " on " + ranks;
  if (kind == "lost_overlap") return "communication does not run beside compute" + on_ranks;
  if (finding.evidence.empty() || !finding.evidence.front().peers) return Words(kind) + on_ranks;

  const Measurement& first = finding.evidence.front();
  const std::string excess = Excess(first.ratio());
  if (kind == "slow_gpu") {
    if (first.name == "stage_time")
      return ranks + " computes " + excess + " slower than other stages with as much work";
    return absl::StrCat(ranks, one ? " computes " : " compute up to ", excess, " slower than ", one ? "its " : "their ",
                        timeline.mesh.size(kPp) > 1 ? "stage" : "peers");
  }
  if (kind == "data_imbalance") {
    if (count == 0) return "replicas get unequal work: in each step another one computes " + excess + " longer";
    return absl::StrCat(ranks, one ? " gets " : " get ", excess, " more work than other replicas");
  }
  if (kind == "stage_imbalance") {
    const int stage = timeline.mesh.Coordinate(finding.ranks.global.front(), kPp);
    return absl::StrCat("stage ", stage, stage == timeline.mesh.size(kPp) - 1 ? ", the last," : "", " computes ",
                        excess, " longer than the usual stage, on ", Numbers(finding.ranks));
  }
  if (kind == "slow_host") {
    return absl::StrCat("the host of ", ranks, " launches work ", FormatDuration(first.value - *first.peers),
                        " a step later than its peers");
  }
  if (kind == "slow_link") {
    return absl::StrCat("transfers ", one ? "to and from " : "among ", ranks, " take ",
                        Excess(*first.peers / first.value), " longer than their like");
  }
  return Words(kind) + on_ranks;
}

std::string MeasurementLine(const Report& report, const Finding& finding, const Measurement& measured) {
  if (measured.name == "thread_blocks" && measured.peers) {
    return std::abs(measured.ratio() - 1) < kThresholds.same_blocks_share
               ? "it launches as many thread blocks as they do"
               : "it launches " + FormatShare(measured.ratio()) + " of their thread blocks";
  }
  static const Wordings& wordings = *new Wordings{
      {"compute_time", "its kernels take $value against $peers on its peers$steps"},
      {"stage_time", "its kernels take $value against $peers on $stage$steps"},
      {"slowest_replica_time", "the slowest replica takes $value against $peers on the usual one$steps"},
      {"launch_wait", "its GPU has nothing to run for $value against $peers on its peers$steps"},
      {"best_bandwidth", "$operation reaches $value at best, against $peers on its like"},
      {"exposed_reductions",
       "gradient reductions have their own stream, yet backward kernels that were already launched wait for them"},
      {"serialised_ranks",
       "TORCH_NCCL_ENABLE_TIMING=1 with CUDA_DEVICE_MAX_CONNECTIONS=1 makes streams take turns; unset one"}};
  const auto& operation = measured.operation;
  const std::string general = absl::StrCat(Words(measured.name), operation ? " in $operation" : "", " is $value",
                                           measured.peers ? " against $peers on its peers" : "", "$steps");
  const std::string steps = absl::StrCat(", in ", measured.steps, " of ", Plural(report.steady_steps.size(), "step"));
  return absl::StrReplaceAll(
      WordingOr(wordings, measured.name, general),
      {{"$value", Amount(measured.unit, measured.value) + (measured.steps > 0 ? " a step" : "")},
       {"$peers", Amount(measured.unit, measured.peers.value_or(0))},
       {"$steps", measured.steps > 0 ? steps : ""},
       {"$stage", finding.kind == "stage_imbalance" ? "the usual stage" : "its peers"},
       {"$operation", operation ? absl::StrCat(std::string(kFunctions[operation->function]), " of ",
                                               FormatBytes(operation->bytes), " among ", Numbers(operation->ranks))
                                : ""}});
}

// What the user should look at, or nothing.
std::string Advice(const Finding& finding) {
  if (finding.kind == "slow_host") return "look at its CPU: data loading, garbage collection, logging or a busy core";
  if (finding.kind == "slow_link" && finding.ranks.global.size() > 1) {
    return "which of these ranks has the slow link cannot be told";
  }
  if (finding.kind == "lost_overlap" &&
      std::ranges::count(finding.evidence, "serialised_ranks", &Measurement::name) == 0) {
    return "look for timing events under CUDA_DEVICE_MAX_CONNECTIONS=1, or an early wait() on a collective";
  }
  return "";
}

std::string OutcomeSentence(const Timeline& timeline, const Report& report) {
  switch (report.verdict.outcome) {
    case Verdict::kFault:
      return Sentence(FindingSummary(timeline, report.findings.front()));
    case Verdict::kNoStraggler:
      return "No rank holds the others up.";
    case Verdict::kSingleRankJob:
      return "This job has one rank, so there is none to compare it with.";
    case Verdict::kOneRankCaptured:
      return "Inconclusive: the capture holds one rank, and none to compare it with.";
    case Verdict::kTooFewSteps:
      return absl::StrCat("Inconclusive: with ", Plural(report.steady_steps.size(), "whole step"),
                          " after warm-up, no rank can be shown to be slow. Record more steps.");
    case Verdict::kIncompleteRanks:
      return "Inconclusive: no rank that was recorded in full holds the others up, but not all were.";
    case Verdict::kWaitsCountAsCompute:
      return "Inconclusive: a communication kernel counts as compute, which would hide a slow rank.";
    case Verdict::kNoGpuWork:
      break;
  }
  return "Inconclusive: no GPU work was recorded.";
}

}  // namespace

std::vector<std::string> VerdictSentences(const Timeline& timeline, const Report& report) {
  constexpr std::array kCosts = {"compute", "communication that no compute hides", "the pipeline's bubble",
                                 "waiting for the host to launch work"};
  const Verdict& verdict = report.verdict;
  std::vector<std::string> sentences = {OutcomeSentence(timeline, report)};
  if (verdict.outcome == Verdict::kNoGpuWork) return sentences;
  const auto [kind, share] = verdict.largest_cost;
  std::string cost = absl::StrCat("The largest cost is ", kCosts[kind], ": ", FormatShare(share),
                                  timeline.steps.empty() ? " of the recording" : " of the step");
  if (kind == Verdict::Cost::kPipelineBubble && report.theoretical_bubble > 0) {
    cost += "; with even stages and these microbatches it would be " + FormatShare(report.theoretical_bubble);
  } else if (kind == Verdict::Cost::kExposedCommunication) {
    absl::StrAppend(&cost, ", above all ", std::string(PhaseName(verdict.most_exposed_phase)), "; ",
                    FormatShare(verdict.wait_share), " of that is waiting for peers");
  }
  sentences.push_back(cost + ".");
  if (const auto& backward = verdict.long_backward) {
    sentences.push_back(absl::StrFormat("Backward takes %.1f times as long as forward; %s of it is %s.",
                                        verdict.backward_over_forward, FormatShare(backward->share),
                                        kCosts[backward->kind]));
  }
  return sentences;
}

std::string FindingSummary(const Timeline& timeline, const Finding& finding) {
  const std::string saving = "; fixing it saves " + FormatShare(finding.saving) + " of each step";
  return FaultClause(timeline, finding) + (finding.saving >= kThresholds.min_stated_saving ? saving : "");
}

std::vector<std::string> EvidenceLines(const Report& report, const Finding& finding) {
  std::vector<std::string> lines;
  for (const Measurement& measured : finding.evidence) lines.push_back(MeasurementLine(report, finding, measured));
  if (const std::string advice = Advice(finding); !advice.empty()) lines.push_back(advice);
  if (const std::optional<double> share = finding.critical_path_share) {
    lines.push_back("followed from rank to rank, the waits lead here for " + FormatShare(*share) + " of the step");
  }
  return lines;
}

std::vector<std::string> WarningSentences(const Timeline& timeline, const Report& report) {
  const Wordings wordings = {
      {"incomplete_ranks", "Lost records or steps leave $ranks unjudged."},
      {"no_peers", "No other rank does the work of $ranks, so a slow GPU there is hard to tell from a long stage."},
      {"erratic_links",
       "Transfers among $ranks are erratic: often far slower than their like, but not steadily so. No link is blamed."},
      {"no_comparable_links", "No communicator has a like to be compared with, so a slow link would not show."},
      {"overlap_setting_unknown",
       "Backward work waits for each gradient reduction. Whether the job is set to overlap them cannot be told."}};
  std::vector<std::string> sentences = timeline.warnings;
  for (const Warning& warning : report.warnings) {
    const std::string general = Sentence(Words(warning.kind) + (warning.ranks.global.empty() ? "" : " on $ranks"));
    sentences.push_back(
        absl::StrReplaceAll(WordingOr(wordings, warning.kind, general), {{"$ranks", Numbers(warning.ranks)}}));
  }
  return sentences;
}

std::string DiffSummary(const Diff& diff) {
  if (diff.unit == Diff::kMismatched) {
    return "Inconclusive: only one capture has steps, so a step is set against a whole recording.";
  }
  const auto from_to = [](const Diff::Change& change) {
    return FormatDuration(change.before_ns) + " to " + FormatDuration(change.after_ns);
  };
  std::string summary =
      (diff.unit == Diff::kStep ? "The step went from " : "The recording went from ") + from_to(diff.step);
  if (diff.within_noise) {
    summary += ", which is within the steps' own variation.";
  } else {
    absl::StrAppend(&summary, ", ", FormatShare(diff.step_change), diff.step.growth_ns() > 0 ? " longer" : " shorter",
                    ". The largest change is in ", diff.costs.front().name, ": ", from_to(diff.costs.front()), ".");
  }
  if (diff.overlap_changed) {
    absl::StrAppend(&summary, " Overlap ", diff.overlap_after < diff.overlap_before ? "fell" : "rose", " from ",
                    FormatShare(diff.overlap_before), " to ", FormatShare(diff.overlap_after), ".");
  }
  return summary;
}

std::vector<std::string> WarningSentences(const Diff& diff) {
  std::vector<std::string> sentences;
  for (const std::string& warning : diff.warnings_before) sentences.push_back("First capture: " + warning);
  for (const std::string& warning : diff.warnings_after) sentences.push_back("Second capture: " + warning);
  return sentences;
}

}  // namespace ndtrace
