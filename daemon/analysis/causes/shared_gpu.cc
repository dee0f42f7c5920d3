#include "daemon/analysis/causes/shared_gpu.h"

#include "base/text.h"

namespace ndtrace {
namespace {

// Whether the samples from the last before the step to the first after it all exceed `level`, or all do not.
std::optional<bool> IsAboveThroughout(const RankCounter& counter, JobInterval step, int64_t level) {
  const std::vector<RankCounter::Sample>& samples = counter.samples;
  auto first = std::ranges::upper_bound(samples, step.start_ns, {}, &RankCounter::Sample::time);
  auto last = std::ranges::lower_bound(samples, step.end_ns, {}, &RankCounter::Sample::time);
  if (first == samples.begin() || last == samples.end() || last < first) return std::nullopt;
  const auto above = std::count_if(first - 1, last + 1, [&](const auto& sample) { return sample.value > level; });
  return above == 0 || above == last - first + 2 ? std::optional(above > 0) : std::nullopt;
}

}  // namespace

SharedGpu MeasureSharedGpu(const CauseInput& input, const CounterWindow& rank) {
  if (rank.Highest(counter::kOtherProcesses).value_or(0) <= 0) return {};
  const std::optional<double> percent = rank.Mean(counter::kOtherUtilization);
  SharedGpu shared{.utilization = percent.value_or(0) / 100};
  const RankCounter* processes = rank.Find(counter::kOtherProcesses);
  const RankCounter* use = rank.Find(counter::kOtherUtilization);
  // Where the driver tells their utilization, a process that only holds memory counts as absent.
  const bool by_use = use != nullptr && use->samples.size() == processes->samples.size();
  const int64_t level = by_use ? std::llround(100 * kThresholds.min_other_utilization) : 0;

  std::vector<int> steps;
  std::array<std::vector<double>, 2> compute_ns, blocks;  // Without another process, and with one.
  for (const int step : input.steps) {
    const StepProfile& profile = input.profiles[rank.rank().index].steps[step];
    const std::optional<JobInterval> own = IntervalOfStep(input.timeline, rank.rank(), step);
    const bool alike =
        input.timeline.steps[step].kind == input.timeline.steps[input.steps[input.steps.size() / 2]].kind;
    if (!own || !profile.present || !alike) continue;
    const std::optional<bool> with = IsAboveThroughout(by_use ? *use : *processes, *own, level);
    if (!with) continue;
    compute_ns[*with].push_back(profile.time.compute);
    blocks[*with].push_back(profile.blocks);
    if (*with) steps.push_back(step);
  }
  if (std::min(compute_ns[0].size(), compute_ns[1].size()) < kThresholds.min_stretch_steps) return shared;
  shared.compute = {"own_compute_time", Measurement::kNanoseconds, Median(compute_ns[1]), Median(compute_ns[0]),
                    static_cast<int>(steps.size())};
  const double excess = shared.compute.ratio() - 1, more_work = Share(Median(blocks[1]), Median(blocks[0])) - 1;
  if (*shared.compute.peers > 0 && excess >= kThresholds.slow_step_ratio - 1 &&
      more_work < kThresholds.most_of_excess * excess &&
      shared.compute.value > Quantile(compute_ns[0], kThresholds.bad_step_quantile)) {
    shared.slowed_steps = std::move(steps);
  }
  return shared;
}

void ReportSharedGpus(const CauseInput& input, std::span<const SharedGpu> ranks, Detections& found) {
  std::vector<bool> explained(ranks.size());
  for (const Finding& finding : found.findings) {
    if (finding.kind != "slow_gpu" || finding.cause.empty()) continue;
    for (const int index : finding.ranks.indices) explained[index] = true;
  }
  std::vector<int> slowed, shared;
  std::map<int, SharedGpu> by_index;
  double most_utilization = 0;
  for (int index = 0; index < ranks.size(); ++index) {
    if (explained[index]) continue;
    if (!ranks[index].slowed_steps.empty()) {
      slowed.push_back(index);
      by_index[index] = ranks[index];
    } else if (ranks[index].utilization >= kThresholds.min_other_utilization) {
      shared.push_back(index);
      most_utilization = std::max(most_utilization, ranks[index].utilization);
    }
  }
  if (!shared.empty())
    found.warnings.push_back({"shared_gpu", {input.timeline, shared}, FormatShare(most_utilization)});
  if (slowed.empty()) return;
  // Ranks that take turns with another process differ from each other by chance, which would be the same fault again.
  std::erase_if(found.findings, [&](const Finding& finding) {
    return finding.kind == "slow_gpu" && finding.cause.empty() && !finding.ranks.indices.empty() &&
           std::ranges::includes(slowed, finding.ranks.indices);
  });
  const SharedGpu& worst = ranks[std::ranges::max(slowed, {}, [&](int index) { return ranks[index].compute.ratio(); })];
  Finding& finding = found.findings.emplace_back(Finding{.kind = "slow_gpu", .ranks = {input.timeline, slowed}});
  finding.evidence = {worst.compute, {"shared_steps", Measurement::kCount}};
  finding.steps = worst.slowed_steps;
  finding.cause = "shared_gpu";
  finding.without_fault = [by_index = std::move(by_index)](const GpuTask& task) {
    const auto own = by_index.find(task.index);
    const bool is_slowed = own != by_index.end() && IsComputePhase(task.phase) &&
                           std::ranges::binary_search(own->second.slowed_steps, task.step);
    return TimeFactors{.gpu = is_slowed ? 1 / own->second.compute.ratio() : 1};
  };
}

}  // namespace ndtrace
