#include "daemon/node/monitor/slowdown.h"

#include <algorithm>
#include <vector>

#include "base/statistics.h"

namespace ndtrace {

void SlowdownDetector::Observe(const StepProgress& progress) {
  // What passed for a step was a layer, or the job has changed what it does.
  if (progress.period != last_.period) *this = {};
  if (progress.period == 0 || progress.stepped_ns == 0 || last_.stepped_ns == 0 || progress.repeated < last_.repeated) {
    last_ = progress;
    return;
  }
  const auto steps = static_cast<int64_t>(progress.steps() - last_.steps());
  const int64_t took_ns = progress.stepped_ns - last_.stepped_ns;
  if (steps == 0 || took_ns < kShortestSampleNs) return;
  last_ = progress;
  if (++taken_ > kWarmUpSamples) samples_.push_back(took_ns / steps);
  if (samples_.size() > kMostUsualSamples + kRecentSamples) samples_.pop_front();
}

std::optional<int64_t> SlowdownDetector::Usual() const {
  if (samples_.size() < kFewestUsualSamples) return std::nullopt;
  const size_t count = std::max(samples_.size(), kFewestUsualSamples + kRecentSamples) - kRecentSamples;
  return Median(std::vector<int64_t>(samples_.begin(), samples_.begin() + count));
}

std::optional<int64_t> SlowdownDetector::Recent() const {
  if (samples_.size() < kRecentSamples) return std::nullopt;
  return Median(std::vector<int64_t>(samples_.end() - kRecentSamples, samples_.end()));
}

std::optional<Slowdown> SlowdownDetector::Check(double threshold) const {
  if (samples_.size() < kFewestUsualSamples + kRecentSamples) return std::nullopt;
  const auto split = samples_.end() - kRecentSamples;
  const std::vector<int64_t> usual(samples_.begin(), split), recent(split, samples_.end());
  const int64_t usual_ns = Median(usual);
  const double bar_ns = std::max<double>(usual_ns * (1 + threshold), Quantile(usual, 0.75));
  if (std::ranges::count_if(recent, [&](int64_t step_ns) { return step_ns <= bar_ns; }) > 1) return std::nullopt;
  return Slowdown{usual_ns, Median(recent)};
}

}  // namespace ndtrace
