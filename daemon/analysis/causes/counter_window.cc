#include "daemon/analysis/causes/counter_window.h"

#include <algorithm>

#include "daemon/analysis/breakdown/thresholds.h"

namespace ndtrace {
namespace {

// A total that fell was reset.
double RiseBetween(const RankCounter::Sample& before, const RankCounter::Sample& after) {
  return after.value > before.value ? static_cast<uint64_t>(after.value) - static_cast<uint64_t>(before.value) : 0;
}

}  // namespace

std::optional<JobInterval> IntervalOfStep(const Timeline& timeline, const Rank& rank, int step) {
  const StepList& steps = timeline.step_bounds[rank.index].steps;
  const int own = step - timeline.step_shifts[rank.index];
  if (own < 0 || own >= steps.size()) return std::nullopt;
  return JobInterval{steps[own].start_ns, steps[own].end_ns};
}

CounterWindow::CounterWindow(const Timeline& timeline, const Rank& rank, const HostCounters& host,
                             std::span<const int> steps)
    : rank_(&rank), counters_(CountersOfRank(timeline, rank, host)) {
  if (const auto found = host.gpus.find(rank.gpu_uuid); found != host.gpus.end()) gpu_ = found->second;
  for (const pb::HardwareEvent& event : host.events) {
    if (event.has_gpu() && event.gpu().uuid() == rank.gpu_uuid) gpu_events_.push_back(event);
  }
  for (const int step : steps) {
    const std::optional<JobInterval> own = IntervalOfStep(timeline, rank, step);
    if (!own || own->end_ns <= own->start_ns) continue;
    if (steps_ns_.empty()) origin_ns_ = static_cast<double>(own->start_ns);
    steps_ns_.emplace_back(Since(own->start_ns), Since(own->end_ns));
    total_ns_ += steps_ns_.back().second - steps_ns_.back().first;
  }
}

const RankCounter* CounterWindow::Find(const CounterKind& kind, const std::string& port) const {
  const auto found = std::ranges::find_if(
      counters_, [&](const RankCounter& each) { return each.key.name == kind.name && each.key.port == port; });
  return found != counters_.end() ? &*found : nullptr;
}

double CounterWindow::Overlap(double from_ns, double to_ns) const {
  double ns = 0;
  auto step = std::partition_point(steps_ns_.begin(), steps_ns_.end(),
                                   [&](const auto& each) { return each.second <= from_ns; });
  for (; step != steps_ns_.end() && step->first < to_ns; ++step)
    ns += std::max(std::min(step->second, to_ns) - std::max(step->first, from_ns), 0.0);
  return ns;
}

std::optional<double> CounterWindow::MeanOf(const CounterKind& kind, const std::string& port,
                                            const std::function<double(int64_t)>& value_of) const {
  double sum = 0, covered_ns = 0;
  for (const RankCounter& counter : counters_) {
    if (counter.key.name != kind.name || counter.key.port != port) continue;
    const std::vector<RankCounter::Sample>& samples = counter.samples;
    // A long recording's samples are thinned, but a gap that is longer still is one in what is known.
    std::vector<double> gaps_ns = {0};
    for (size_t i = 1; i < samples.size(); ++i) gaps_ns.push_back(Since(samples[i].time) - Since(samples[i - 1].time));
    const double reach_ns = std::max(kThresholds.sample_reach_ns, Median(gaps_ns));
    for (size_t i = 0; i < samples.size(); ++i) {
      const double before_ns = i > 0 ? std::min(gaps_ns[i] / 2, reach_ns) : reach_ns;
      const double after_ns = i + 1 < samples.size() ? std::min(gaps_ns[i + 1] / 2, reach_ns) : reach_ns;
      const double ns = Overlap(Since(samples[i].time) - before_ns, Since(samples[i].time) + after_ns);
      sum += ns * value_of(samples[i].value);
      covered_ns += ns;
    }
  }
  if (covered_ns == 0 || covered_ns < kThresholds.min_sampled_share * total_ns_) return std::nullopt;
  return sum / covered_ns;
}

std::optional<double> CounterWindow::Mean(const CounterKind& kind, const std::string& port) const {
  return MeanOf(kind, port, [](int64_t value) { return static_cast<double>(value); });
}

std::optional<double> CounterWindow::ShareWhere(const CounterKind& kind,
                                                const std::function<bool(int64_t)>& holds) const {
  return MeanOf(kind, "", [&](int64_t value) { return holds(value) ? 1.0 : 0.0; });
}

std::optional<double> CounterWindow::RisePerStep(const CounterKind& kind) const {
  double rise = 0, covered_ns = 0;
  for (const RankCounter& counter : counters_) {
    if (counter.key.name != kind.name) continue;
    const std::vector<RankCounter::Sample>& samples = counter.samples;
    covered_ns = std::max(covered_ns, Overlap(Since(samples.front().time), Since(samples.back().time)));
    for (size_t i = 1; i < samples.size(); ++i) {
      const double from_ns = Since(samples[i - 1].time), to_ns = Since(samples[i].time);
      rise += RiseBetween(samples[i - 1], samples[i]) * Share(Overlap(from_ns, to_ns), to_ns - from_ns);
    }
  }
  if (covered_ns == 0 || covered_ns < kThresholds.min_sampled_share * total_ns_) return std::nullopt;
  return rise * total_ns_ / covered_ns / static_cast<double>(steps_ns_.size());
}

std::optional<double> CounterWindow::TotalRise(const CounterKind& kind, const std::string& port) const {
  const RankCounter* counter = Find(kind, port);
  if (counter == nullptr || counter->samples.size() < 2) return std::nullopt;
  double rise = 0;
  for (size_t i = 1; i < counter->samples.size(); ++i)
    rise += RiseBetween(counter->samples[i - 1], counter->samples[i]);
  return rise;
}

std::optional<double> CounterWindow::Highest(const CounterKind& kind, const std::string& port) const {
  const RankCounter* counter = Find(kind, port);
  if (counter == nullptr) return std::nullopt;
  return std::ranges::max(counter->samples, {}, &RankCounter::Sample::value).value;
}

std::vector<std::string> CounterWindow::BusyPorts() const {
  std::map<std::string, double> sent_bytes;
  double most_bytes = 0;
  for (const RankCounter& counter : counters_) {
    if (counter.key.name != counter::kPortSent.name) continue;
    const double bytes = sent_bytes[counter.key.port] = TotalRise(counter::kPortSent, counter.key.port).value_or(0);
    most_bytes = std::max(most_bytes, bytes);
  }
  std::vector<std::string> ports;
  for (const auto& [port, bytes] : sent_bytes) {
    if (bytes > 0 && bytes >= kThresholds.busy_port_share * most_bytes) ports.push_back(port);
  }
  return ports;
}

}  // namespace ndtrace
