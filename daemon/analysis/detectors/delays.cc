#include "daemon/analysis/detectors/delays.h"

#include <numeric>
#include <set>

#include "base/statistics.h"

namespace ndtrace {
namespace {

// The run of steps in which the excess most clearly lies above `level`. No single step weighs more than any other can.
std::span<const double> StretchAbove(const StepSeries& excess, double level) {
  std::span<const double> best;
  double best_sum = 0, sum = 0;
  for (size_t first = 0, step = 0; step < excess.size(); ++step) {
    if (sum <= 0) first = step, sum = 0;
    sum += std::clamp(excess[step] - level, -level, level);
    if (sum > best_sum) best_sum = sum, best = std::span(excess).subspan(first, step + 1 - first);
  }
  return best;
}

std::set<int> StepsOf(std::span<const Delays> delays) {
  std::set<int> steps;
  for (const Delays& rank : delays) steps.insert(rank.steps.begin(), rank.steps.end());
  return steps;
}

}  // namespace

double Jitter(std::span<const StepSeries> series) {
  std::vector<double> deviations;
  for (const StepSeries& values : series) {
    const double median = Median(values);
    for (const double value : values) deviations.push_back(std::abs(value - median));
  }
  return Quantile(std::move(deviations), kThresholds.jitter_quantile);
}

size_t MinDelayedSteps(size_t ranks) {
  return kThresholds.min_steps +
         std::ranges::count_if(kThresholds.large_job_sizes, [&](size_t size) { return ranks > size; });
}

std::vector<int> StepsOfLastingExcess(const StepSeries& excess, double least, double jitter, size_t ranks) {
  const double errors = kThresholds.standard_errors + std::sqrt(std::log(static_cast<double>(ranks)));
  const auto steps_in = [&](std::span<const double> run, double standard_errors) {
    std::vector<int> steps;
    const double level = Median(StepSeries(run.begin(), run.end()));
    if (level <= 0 || level < least || level * std::sqrt(run.size()) < standard_errors * jitter) return steps;
    const double absent = std::min(level / 4, level - kThresholds.absent_jitters * jitter);
    for (const double& value : run) {
      if (value > absent) steps.push_back(&value - excess.data());
    }
    return steps;
  };
  std::vector<int> steps = steps_in(excess, errors);
  if (steps.size() >= std::min(MinDelayedSteps(ranks), excess.size())) return steps;
  steps = steps_in(StretchAbove(excess, std::max(least, jitter)), errors + kThresholds.stretch_standard_errors);
  return steps.size() >= kThresholds.min_stretch_steps ? steps : std::vector<int>();
}

double JointLossNs(const DetectorInput& input, std::span<const Delays> delays) {
  StepSeries longest_ns(input.steps.size());
  for (const Delays& rank : delays) {
    for (size_t i = 0; i < rank.steps.size(); ++i)
      longest_ns[rank.steps[i]] = std::max(longest_ns[rank.steps[i]], rank.lost_ns[i]);
  }
  return std::reduce(longest_ns.begin(), longest_ns.end());
}

std::vector<Delays> TakeFrequentSpikes(const DetectorInput& input, std::vector<Delays>& spikes, size_t ranks) {
  std::ranges::sort(spikes, std::greater(), &Delays::total_ns);
  double others_ns = 0;
  for (const Delays& rank : spikes) others_ns += rank.total_ns;
  size_t named = 0, fewest = input.steps.size();
  for (size_t count = 1; count <= std::min(spikes.size(), ranks / 2); ++count) {
    const Delays& last = spikes[count - 1];
    if (last.total_ns < kThresholds.min_share_in_spikes * input.total_ns()) break;
    others_ns -= last.total_ns;
    fewest = std::min(fewest, last.steps.size());
    // How many spikes of this rank's size one of the others has. Several ranks come out on top by chance more easily.
    const double usual = others_ns / static_cast<double>(ranks - count) / (last.total_ns / last.steps.size());
    const double needed = MinDelayedSteps(ranks) + (count > 1) + std::round(kThresholds.spikes_over_others * usual);
    const bool costly = last.total_ns * last.steps.size() >= kThresholds.share_times_spikes * input.total_ns();
    if (fewest >= needed && costly) named = count;
  }
  std::vector<Delays> frequent(spikes.begin(), spikes.begin() + named);
  spikes.erase(spikes.begin(), spikes.begin() + named);
  return frequent;
}

bool SpikesWander(const DetectorInput& input, std::span<const Delays> spikes) {
  return spikes.size() > 1 && StepsOf(spikes).size() >= kThresholds.min_wandering_steps &&
         JointLossNs(input, spikes) >= kThresholds.min_wandering_share * input.total_ns();
}

Finding FindingOfDelays(const DetectorInput& input, std::string_view kind, std::string_view measurement,
                        std::span<const Comparison> ranks, std::span<const Delays> delays, bool wander) {
  Finding finding{kind};
  const std::set<int> steps = StepsOf(delays);
  for (const int step : steps) finding.steps.push_back(input.steps[step]);
  std::vector<int> indices;
  for (const Delays& rank : delays) indices.push_back(ranks[rank.rank].index);
  if (!wander) {
    const Delays& worst = *std::ranges::max_element(delays, {}, &Delays::total_ns);
    finding.ranks = {input.timeline, indices};
    finding.evidence = {ranks[worst.rank].Measure(measurement, Measurement::kNanoseconds, worst.steps)};
    return finding;
  }
  Comparison slowest{.own = StepSeries(input.steps.size()), .peers = StepSeries(input.steps.size())};
  for (const Delays& rank : delays) {
    for (const int step : rank.steps) {
      if (ranks[rank.rank].excess(step) <= slowest.excess(step)) continue;
      slowest.own[step] = ranks[rank.rank].own[step], slowest.peers[step] = ranks[rank.rank].peers[step];
    }
  }
  finding.evidence = {slowest.Measure(measurement, Measurement::kNanoseconds, std::vector(steps.begin(), steps.end()))};
  finding.evidence.front().ranks = {input.timeline, indices};
  return finding;
}

RemainingShares::RemainingShares(const DetectorInput& input, std::span<const Comparison> ranks,
                                 std::span<const Delays> delays)
    : shares_(input.timeline.ranks.size()) {
  for (const Delays& each : delays) {
    const Comparison& rank = ranks[each.rank];
    shares_[rank.index].resize(input.timeline.steps.size(), 1);
    for (size_t i = 0; i < each.steps.size(); ++i)
      shares_[rank.index][input.steps[each.steps[i]]] = 1 - Share(each.lost_ns[i], rank.own[each.steps[i]]);
  }
}

}  // namespace ndtrace
