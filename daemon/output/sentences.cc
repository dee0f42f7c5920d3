#include "daemon/output/sentences.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "daemon/output/cause_evidence.h"
#include "daemon/output/costs.h"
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

std::string FromTo(const Diff::Change& change) {
  return FormatDuration(change.before_ns) + " to " + FormatDuration(change.after_ns);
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

// "steps 3,8,13", cut short if they are many.
std::string StepNumbers(const std::vector<int>& steps) {
  constexpr size_t kLongestList = 40;
  std::string list = FormatNumberList(steps);
  if (list.size() > kLongestList)
    list = absl::StrCat(list.substr(0, list.rfind(',', kLongestList)), ",... (", steps.size(), " in all)");
  return (steps.size() == 1 ? "step " : "steps ") + list;
}

// " in steps 3,8,13" or " from step 12 on"; nothing for a finding that shows in all steps.
std::string When(const Timeline& timeline, const Finding& finding) {
  if (finding.steps.empty()) return "";
  const std::vector<int> steady = SteadySteps(timeline);
  const StepKind kind = timeline.steps[finding.steps.front()].kind;
  std::vector<int> of_kind;
  std::ranges::copy_if(steady, std::back_inserter(of_kind),
                       [&](int step) { return timeline.steps[step].kind == kind; });
  if (finding.steps == of_kind) return absl::StrCat(" in ", std::string(StepKindName(kind)), " steps");
  const bool to_the_end = std::ranges::equal(std::ranges::lower_bound(steady, finding.steps.front()), steady.end(),
                                             finding.steps.begin(), finding.steps.end());
  return to_the_end ? absl::StrCat(" from step ", finding.steps.front(), " on") : " in " + StepNumbers(finding.steps);
}

// For a fault that moves from rank to rank. Empty if it has no wording.
std::string WanderingClause(const Finding& finding) {
  const Measurement& first = finding.evidence.front();
  if (finding.kind == "slow_host")
    return "hosts pause in turn: each time, one rank launches its kernels " +
           FormatDuration(first.value - *first.peers) + " late";
  if (finding.kind == "slow_gpu")
    return "GPUs slow down in turn: each time, one rank computes " + Excess(first.ratio()) + " slower";
  if (finding.kind != "data_imbalance") return "";
  return absl::StrCat(
      finding.cause == "expert_routing" ? "experts get unequal numbers of tokens" : "batches differ in cost",
      ": in each step, the busiest rank computes ", Excess(first.ratio()), " longer than its peers");
}

// The finding without its steps and its saving.
std::string FaultClause(const Timeline& timeline, const Finding& finding) {
  const std::string_view kind = finding.kind;
  const std::string ranks = NumbersAndPlace(timeline, finding.ranks);
  const size_t count = finding.ranks.global.size();
  const bool one = count == 1;
  const std::string on_ranks = count == 0 ? "" : " on " + ranks;
  if (kind == "lost_overlap") return "communication does not run beside compute" + on_ranks;
  if (finding.evidence.empty() || !finding.evidence.front().peers) return Words(kind) + on_ranks;
  if (count == 0) return WanderingClause(finding).empty() ? Words(kind) : WanderingClause(finding);

  const Measurement& first = finding.evidence.front();
  const std::string excess = Excess(first.ratio());
  if (kind == "slow_gpu") {
    if (first.name == "stage_time")
      return ranks + " computes " + excess + " slower than other stages with as much work";
    if (first.name == "own_compute_time") {
      return absl::StrCat(ranks, one ? " computes " : " compute up to ", excess, " slower than ",
                          one ? "it otherwise does" : "they otherwise do");
    }
    return absl::StrCat(ranks, one ? " computes " : " compute up to ", excess, " slower than ", one ? "its " : "their ",
                        timeline.mesh.size(kPp) > 1 ? "stage" : "peers");
  }
  if (kind == "data_imbalance") {
    if (finding.cause == "expert_routing")
      return absl::StrCat("the experts on ", ranks, " get more tokens, which take ", excess, " longer");
    return absl::StrCat(ranks, one ? " gets " : " get ", excess, " more work than ", one ? "its" : "their", " peers");
  }
  if (kind == "stage_imbalance") {
    const int stage = timeline.mesh.Coordinate(finding.ranks.global.front(), kPp);
    return absl::StrCat("stage ", stage, stage == timeline.mesh.size(kPp) - 1 ? ", the last," : "", " computes ",
                        excess, " longer than the usual stage, on ", Numbers(finding.ranks));
  }
  if (kind == "slow_host") {
    return absl::StrCat(ranks, one ? " launches its kernels " : " launch their kernels up to ",
                        FormatDuration(first.value - *first.peers), " later than ", one ? "its" : "their", " peers",
                        finding.steps.empty() ? " in each step" : "");
  }
  if (kind == "slow_link") {
    return absl::StrCat("transfers ", one ? "to and from " : "among ", ranks, " take ",
                        Excess(*first.peers / first.value), " longer than on comparable links");
  }
  return Words(kind) + on_ranks;
}

std::string MeasurementLine(const Report& report, const Finding& finding, const Measurement& measured) {
  if (std::optional<std::string> line = CounterLine(measured)) return *std::move(line);
  if (measured.name == "thread_blocks" && measured.peers) {
    return std::abs(measured.ratio() - 1) < kThresholds.same_blocks_share
               ? "it launches as many thread blocks as they do"
               : "it launches " + FormatShare(measured.ratio()) + " of their thread blocks";
  }
  static const Wordings& wordings = *new Wordings{
      {"compute_time", "$its kernels take $value against $peers on its peers$steps"},
      {"same_work_time", "$its kernels take $value, where its peers would take $peers for as many thread blocks$steps"},
      {"own_compute_time", "$its kernels take $value against $peers at its usual pace$steps"},
      {"stage_time", "its kernels take $value against $peers on $stage$steps"},
      {"launch_wait", "$its idle (host) time is $value, against $peers on its peers$steps"},
      {"new_shape_pauses",
       "hosts also pause for $value a step when a batch has a new shape, as when a library compiles or tunes kernels"},
      {"best_bandwidth", "$operation reaches $value at best, against $peers on comparable links"},
      {"exposed_reductions",
       "gradient reductions have their own stream, yet backward kernels that were already launched wait for them"},
      {"serialised_ranks", "TORCH_NCCL_ENABLE_TIMING=1 with CUDA_DEVICE_MAX_CONNECTIONS=1 makes streams take turns"}};
  const auto& operation = measured.operation;
  const std::string general = absl::StrCat(Words(measured.name), operation ? " in $operation" : "", " is $value",
                                           measured.peers ? " against $peers on its peers" : "", "$steps");
  const std::string steps =
      absl::StrCat(", in ", measured.steps, " of ", Plural(report.steady.steps.size(), "step"),
                   measured.ranks.global.empty() ? "" : "; it is one of " + Numbers(measured.ranks));
  return absl::StrReplaceAll(
      WordingOr(wordings, measured.name, general),
      {{"$its", finding.ranks.global.empty() ? "the slowest rank's" : "its"},
       {"$value", Amount(measured.unit, measured.value) + (measured.steps > 0 ? " a step" : "")},
       {"$peers", Amount(measured.unit, measured.peers.value_or(0))},
       {"$steps", measured.steps > 0 ? steps : ""},
       {"$stage", finding.kind == "stage_imbalance" ? "the usual stage" : "its peers"},
       {"$operation", operation ? absl::StrCat(std::string(kFunctions[operation->function]), " of ",
                                               FormatBytes(operation->bytes), " among ", Numbers(operation->ranks))
                                : ""}});
}

// What a detector could not check: in a few words, and in a sentence.
std::pair<std::string, std::string> NotChecked(const Warning& gap) {
  static const auto& wordings = *new std::map<std::string_view, std::pair<std::string, std::string>>{
      {"no_peers",
       {"GPUs that have no peer",
        "The GPUs of $ranks were not checked against peers: no other rank does the same work, so a slow GPU there is "
        "hard to tell from a long stage."}},
      {"operations_without_kernel",
       {"operations that have no kernel",
        "Some operations of $ranks were not checked: one-sided operations and copy-engine collectives have no kernel "
        "to "
        "time."}},
      {"no_stacks",
       {"Python stacks", "The slow host's code was not checked: there are no Python stacks of $ranks$detail."}},
      // Counters explain findings and reveal none, so an all-clear does not depend on them.
      {"unread_counters", {"", "Some causes were not checked, for lack of $detail."}},
      {"no_memsets", {"", "Memsets were not recorded, so their time counts as idle. `--level full` records them."}},
      {"no_launches", {"hosts", "Hosts were not checked: the capture does not say when work was launched."}},
      {"no_timed_links", {"links", "Links were not checked: no large operation could be timed on all its ranks."}},
      {"one_communicator", {"links", "Links were not checked: there is only one communicator with large transfers."}},
      {"no_comparable_links",
       {"links", "Links were not checked: no two sets of ranks make transfers of the same kind and size."}},
      {"unsteady_links",
       {"some links", "Some links among $ranks were not checked: their transfer times vary too much to be compared."}},
      {"overlap_setting_unknown",
       {"overlap",
        "Overlap was not checked: backward work waits for each gradient reduction, and the capture does not say "
        "whether the job is set to overlap them."}}};
  auto [subject, sentence] = wordings.contains(gap.kind)
                                 ? wordings.at(gap.kind)
                                 : std::pair(Words(gap.kind), Sentence("not checked: " + Words(gap.kind)));
  return {subject, absl::StrReplaceAll(sentence, {{"$ranks", Numbers(gap.ranks)}, {"$detail", gap.detail}})};
}

std::string NotCheckedClause(const Report& report) {
  std::vector<std::string> subjects;
  for (const Warning& gap : report.not_checked) subjects.push_back(NotChecked(gap).first);
  std::erase(subjects, "");
  return subjects.empty() ? "" : " (not checked: " + absl::StrJoin(subjects, ", ") + ")";
}

std::string LongStepsClause(const Timeline& timeline, const Report& report) {
  const std::vector<int>& steps = report.verdict.long_steps;
  const StepReport& longest = report.steps[steps.front()];
  std::string clause =
      absl::StrCat("step ", steps.front(), " took ", FormatDuration(timeline.steps[steps.front()].duration_ns),
                   " against a median of ", FormatDuration(longest.median_ns));
  if (longest.rank != kNoRank)
    absl::StrAppend(&clause, ", mostly through ", GrownCost(longest), " on rank ", longest.rank);
  if (steps.size() == 1) return clause;
  return absl::StrCat(clause, "; ", StepNumbers({steps.begin() + 1, steps.end()}), steps.size() == 2 ? " is" : " are",
                      " long too");
}

std::string OutcomeSentence(const Timeline& timeline, const Report& report) {
  switch (report.verdict.outcome) {
    case Verdict::kFault:
      return Sentence(FindingSummary(timeline, report.findings.front()));
    case Verdict::kNoStraggler:
      return "No rank holds the others up" + NotCheckedClause(report) + ".";
    case Verdict::kLongSteps:
      return "No rank is slow repeatedly" + NotCheckedClause(report) + ", but " + LongStepsClause(timeline, report) +
             ".";
    case Verdict::kSingleRankJob:
      return "This job has one rank, so there is none to compare it with.";
    case Verdict::kOneRankCaptured:
      return "Inconclusive: the capture holds one rank, and none to compare it with.";
    case Verdict::kTooFewSteps:
      return absl::StrCat("Inconclusive: with ",
                          Plural(report.step_kinds.empty() ? 0 : report.step_kinds.front().steps.size(), "whole step"),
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

constexpr std::array kCostWords = {"compute",
                                   "exposed communication",
                                   "the pipeline's bubble",
                                   "idle (host), as the GPU waits for the host to launch kernels",
                                   "idle (stream), as the GPU runs nothing although no launch is known to be late",
                                   "copy, with no kernel beside it"};

// The theory counts compute alone. Where the rest takes time too, or fills the bubble, the measured share is smaller.
std::string BubbleClause(const Report& report) {
  if (report.bubble_share <= report.theoretical_bubble)
    return "that is no more than this schedule must have with so few microbatches";
  return "the schedule itself accounts for " + FormatShare(report.theoretical_bubble) +
         ", and uneven stages or slow transfers for the rest";
}

std::string LargestCostSentence(const Timeline& timeline, const Report& report) {
  const Verdict& verdict = report.verdict;
  const auto [kind, share] = verdict.largest_cost;
  std::string cost = absl::StrCat("The largest cost is ", kCostWords[kind], ": ", FormatShare(share),
                                  timeline.steps.empty()   ? " of the recording"
                                  : verdict.outliers_aside ? " of an ordinary step"
                                                           : " of the step");
  if (kind == Verdict::Cost::kPipelineBubble && report.theoretical_bubble > 0 && !verdict.outliers_aside) {
    cost += "; " + BubbleClause(report);
  } else if (kind == Verdict::Cost::kExposedCommunication && !verdict.outliers_aside) {
    absl::StrAppend(&cost, ", with the most in ", std::string(PhaseName(verdict.most_exposed_phase)), "; ",
                    FormatShare(verdict.wait_share), " of it is waiting for peers");
  }
  return cost + ".";
}

std::string ReductionsSentence(const Report& report) {
  constexpr std::array kReasons = {
      "they are launched only at the end of the backward pass, as with buckets that are too large or with overlap "
      "turned off",
      "they outlast the backward pass",
      "they do not run beside the backward pass, although they are launched during it"};
  return absl::StrCat("Exposed transfers of gradients take ", FormatShare(report.verdict.reductions_share),
                      " of the step, mainly because ", kReasons[report.reductions.main_reason()], ".");
}

std::string FindingName(const Finding& finding) {
  return std::string(finding.kind) + (finding.ranks.global.empty() ? "" : " on " + Numbers(finding.ranks));
}

std::string TimesSentence(const std::string& what, const Diff::Times& times) {
  const auto change = [](const Diff::Change& each) {
    return absl::StrCat(FromTo(each), ", ", FormatShare(std::abs(each.growth_share())),
                        each.growth_ns() > 0 ? " longer" : " shorter");
  };
  if (times.outcome == Diff::Times::kShifted) return "The " + what + " went from " + change(times.median) + ".";
  if (times.outcome == Diff::Times::kWithinNoise)
    return "The " + what + " went from " + FromTo(times.median) + ", which is within the steps' own variation.";
  return absl::StrCat("The mean ", what, " went from ", change(times.mean), ", through ",
                      times.outcome == Diff::Times::kTail ? "long steps" : "one long step", ": the median went from ",
                      FromTo(times.median), ", and p99 from ", FromTo(times.p99), ".");
}

}  // namespace

std::vector<std::string> VerdictSentences(const Timeline& timeline, const Report& report) {
  const Verdict& verdict = report.verdict;
  std::vector<std::string> sentences = {OutcomeSentence(timeline, report)};
  if (verdict.outcome == Verdict::kNoGpuWork) return sentences;
  sentences.push_back(LargestCostSentence(timeline, report));
  if (verdict.outcome != Verdict::kLongSteps && !verdict.long_steps.empty())
    sentences.push_back(Sentence(LongStepsClause(timeline, report)));
  if (verdict.cpu_optimizer_share > 0) {
    sentences.push_back("The optimizer runs on the CPU, and the GPU waits for it for " +
                        FormatShare(verdict.cpu_optimizer_share) + " of the step.");
  }
  if (verdict.copies_share > 0 || verdict.cpu_optimizer_share > 0) sentences.push_back(CopiesSentence(report));
  if (verdict.reductions_share > 0) sentences.push_back(ReductionsSentence(report));
  if (const auto& backward = verdict.long_backward) {
    sentences.push_back(absl::StrFormat("Backward takes %.1f times as long as forward; %s of it is %s.",
                                        verdict.backward_over_forward, FormatShare(backward->share),
                                        kCostWords[backward->kind]));
  }
  return sentences;
}

std::string CopiesSentence(const Report& report) {
  return absl::StrCat("Copies move ", FormatBytes(report.time.to_host_bytes), " to the host and ",
                      FormatBytes(report.time.to_device_bytes), " to the GPU", report.steps.empty() ? "" : " in a step",
                      " on each rank, and are exposed for ", FormatDuration(report.time.copy), ".");
}

std::string FindingSummary(const Timeline& timeline, const Finding& finding) {
  const std::string saving = "; fixing it saves " + FormatShare(finding.saving) + " of the mean step";
  const std::string where = finding.stack.empty() ? "" : ", in " + finding.code.Describe();
  return FaultClause(timeline, finding) + When(timeline, finding) + where +
         (finding.saving_known && finding.saving >= kThresholds.min_stated_saving ? saving : "");
}

std::string FindingTitle(const Finding& finding) {
  if (!finding.saving_known) return FindingName(finding) + ": what it costs is unknown";
  return FindingName(finding) + ": fixing it saves " +
         (finding.saving >= kThresholds.min_stated_saving ? FormatShare(finding.saving)
                                                          : "under " + FormatShare(kThresholds.min_stated_saving)) +
         " of the mean step";
}

std::string FaultSentence(const Timeline& timeline, const Finding& finding) {
  return FaultClause(timeline, finding) + When(timeline, finding);
}

std::string BubbleSentence(const Report& report) {
  return "The bubble is " + FormatShare(report.bubble_share) + " of the step; " + BubbleClause(report) + ".";
}

std::string WhatIfSentence(const Timeline& timeline, const WhatIf& what_if) {
  return absl::StrFormat(
      "With even work and usual transfers a step would take %s, so the slowdown is %.2fx. This rests on a replay of "
      "%s%s, "
      "which is %s off the measurement.",
      FormatDuration(std::llround(what_if.ideal_ns)), what_if.slowdown, Plural(what_if.steps, "step"),
      what_if.ranks < std::ssize(timeline.ranks) ? " on " + Plural(what_if.ranks, "rank") : "",
      FormatShare(what_if.error));
}

std::string GrownCost(const StepReport& outlier) {
  return std::string(outlier.cause == "host" ? CostByKey("idle_host_ns").name : outlier.cause);
}

std::vector<std::string> EvidenceLines(const Timeline& timeline, const Report& report, const Finding& finding) {
  std::vector<std::string> lines;
  for (const Measurement& measured : finding.evidence) lines.push_back(MeasurementLine(report, finding, measured));
  const Wordings causes = {
      {"shared_gpu", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE gives it fewer multiprocessors than its peers have"},
      {"other_gpu_model", "its GPU is another model than its peers'"},
      {"data_dependent_kernels",
       "the extra time is in kernels that depend on their data, such as lookups or attention; its other kernels are as "
       "fast as its peers'"}};
  const bool in_counters = !finding.evidence.empty() && CounterLine(finding.evidence.back());
  if (causes.contains(finding.cause) && !in_counters) lines.push_back(causes.at(finding.cause));
  std::ranges::move(GpuLines(timeline, finding), std::back_inserter(lines));
  return lines;
}

std::vector<std::string> InterludeSentences(const Report& report) {
  constexpr std::array kNouns = {"evaluation", "checkpoint", "other interlude"};
  std::vector<std::string> sentences;
  for (const InterludeTotal& total : report.interludes) {
    sentences.push_back(absl::StrCat(Plural(total.count, kNouns[static_cast<int>(total.kind)]), " between steps took ",
                                     FormatDuration(total.total_ns), ", ", FormatShare(total.share),
                                     " of the time after warm-up."));
  }
  if (const size_t count = report.steps_overlapping_interludes; count > 0) {
    sentences.push_back(Plural(count, "step") + " began while other ranks were still in an interlude, and " +
                        (count == 1 ? "is" : "are") + " left out.");
  }
  return sentences;
}

std::vector<std::string> WarningSentences(const Timeline& timeline, const Report& report) {
  const Wordings wordings = {
      {"incomplete_ranks", "Lost records or steps leave $ranks unchecked."},
      {"shared_gpu", "Processes outside the job use the GPUs of $ranks, for up to $detail of the time."},
      {"slow_host", "Kernels are launched a little late on $ranks. In the replay, fixing that saves under " +
                        FormatShare(kThresholds.slow_host_share_of_step[0]) + " of the mean step."},
      {"hardware_event", "Host $detail. It concerns $ranks."},
      {"more_hardware_events", "Further hardware events: $detail. `ndtrace-cli health` lists them by host."}};
  std::vector<std::string> sentences = timeline.warnings;
  for (const Warning& warning : report.warnings) {
    const std::string general = Sentence(Words(warning.kind) + (warning.ranks.global.empty() ? "" : " on $ranks"));
    sentences.push_back(absl::StrReplaceAll(WordingOr(wordings, warning.kind, general),
                                            {{"$ranks", Numbers(warning.ranks)}, {"$detail", warning.detail}}));
  }
  return sentences;
}

std::vector<std::string> NotCheckedSentences(const Report& report) {
  std::vector<std::string> sentences;
  for (const Warning& gap : report.not_checked) sentences.push_back(NotChecked(gap).second);
  return sentences;
}

std::string DoubtSentence(const WhatIf& what_if) {
  const std::string lead = "Savings and the ideal step are unknown: ";
  if (what_if.doubt == WhatIf::Doubt::kNoSteps) return lead + "there is no steady step to replay.";
  if (what_if.doubt == WhatIf::Doubt::kUnmatchedCommunication) {
    return lead + "too much communication is not matched across ranks, so its waits cannot be told from its transfers.";
  }
  return lead + "the replay is " + FormatShare(what_if.error) +
         " off the measured steps, so the GPUs waited for something that the capture does not show.";
}

std::string DiffSummary(const Diff& diff) {
  if (diff.unit == Diff::kMismatched) {
    return "Inconclusive: only one capture has steps, so a step is set against a whole recording.";
  }
  std::vector<std::string> sentences;
  for (const Diff::Times& times : diff.kinds)
    sentences.push_back(TimesSentence(std::string(StepKindName(times.kind)) + " step", times));
  if (sentences.empty()) sentences.push_back(TimesSentence(diff.unit == Diff::kStep ? "step" : "recording", diff.step));
  if (diff.step.outcome != Diff::Times::kWithinNoise)
    sentences.push_back("The largest change is in " + std::string(CostByKey(diff.costs.front().name).name) + ": " +
                        FromTo(diff.costs.front()) + ".");
  if (diff.overlap_changed) {
    sentences.push_back(absl::StrCat("Overlap ", diff.overlap_after < diff.overlap_before ? "fell" : "rose", " from ",
                                     FormatShare(diff.overlap_before), " to ", FormatShare(diff.overlap_after), "."));
  }
  for (const Finding& finding : diff.findings_new) sentences.push_back("New finding: " + FindingName(finding) + ".");
  for (const Finding& finding : diff.findings_gone) sentences.push_back("Gone: " + FindingName(finding) + ".");
  return absl::StrJoin(sentences, " ");
}

std::vector<std::string> WarningSentences(const Diff& diff) {
  std::vector<std::string> sentences;
  for (const std::string& warning : diff.warnings_before) sentences.push_back("First capture: " + warning);
  for (const std::string& warning : diff.warnings_after) sentences.push_back("Second capture: " + warning);
  return sentences;
}

}  // namespace ndtrace
