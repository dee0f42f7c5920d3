#include "daemon/store/device_clock.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/clock.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// NTP slews a clock by at most 500 ppm.
constexpr double kMaxSlew = 1e-3;
constexpr size_t kRateNeighbours = 3;

double Rate(const pb::ClockSample& a, const pb::ClockSample& b) {
  return static_cast<double>(b.monotonic_ns() - a.monotonic_ns()) / static_cast<double>(b.cupti() - a.cupti());
}

// Whether the clock ran evenly from sample i - 1 to sample i: at one tick a nanosecond, or at a rate that another
// interval nearby shows too.
bool RunsEvenly(const std::vector<pb::ClockSample>& samples, size_t i) {
  const pb::ClockSample& from = samples[i - 1];
  const pb::ClockSample& to = samples[i];
  if (to.cupti() <= from.cupti()) return false;
  const double elapsed_ns = to.monotonic_ns() - from.monotonic_ns();
  const double slack_ns =
      elapsed_ns * kMaxSlew + 2.0 * from.uncertainty_ns() + 2.0 * to.uncertainty_ns() + kMicrosecond;
  const auto fits = [&](double rate) { return std::abs((to.cupti() - from.cupti()) * rate - elapsed_ns) <= slack_ns; };
  if (fits(1) || samples.size() == 2) return true;
  for (size_t j = std::max(i, kRateNeighbours + 1) - kRateNeighbours; j <= i + kRateNeighbours && j < samples.size();
       ++j) {
    if (j != i && samples[j].cupti() > samples[j - 1].cupti() && fits(Rate(samples[j - 1], samples[j]))) return true;
  }
  return false;
}

}  // namespace

DeviceClock::DeviceClock(std::vector<pb::ClockSample> samples) {
  std::erase_if(samples, [](const pb::ClockSample& s) {
    return std::min({s.cupti(), s.monotonic_ns(), s.uncertainty_ns()}) < 0 ||
           std::max({s.cupti(), s.monotonic_ns(), s.uncertainty_ns()}) > kMaxTime;
  });
  if (samples.empty()) return;
  std::ranges::sort(samples, {}, &pb::ClockSample::uncertainty_ns);
  uncertainty_ns_ = samples[samples.size() / 2].uncertainty_ns();
  std::ranges::sort(samples, {}, &pb::ClockSample::monotonic_ns);
  // An interval this short fits any rate, and gives none that a long one could be checked against.
  size_t kept = 1;
  for (size_t i = 1; i < samples.size(); ++i) {
    if (samples[i].monotonic_ns() - samples[kept - 1].monotonic_ns() >= kMillisecond) samples[kept++] = samples[i];
  }
  samples.resize(kept);

  for (size_t i = 0; i < samples.size(); ++i) {
    if (i == 0 || !RunsEvenly(samples, i)) runs_.emplace_back();
    runs_.back().points.push_back({samples[i].cupti(), samples[i].monotonic_ns()});
  }
  for (Run& run : runs_) {
    const Point& first = run.points.front();
    const Point& last = run.points.back();
    if (last.cupti == first.cupti) continue;
    run.ns_per_tick = static_cast<double>(last.monotonic_ns - first.monotonic_ns) / (last.cupti - first.cupti);
    // The wall clock and the monotonic clock are slewed alike, so one offset serves a run that is in nanoseconds.
    // Lines through the samples would only add their reading noise to every duration.
    const auto offset = [](const Point& p) { return p.monotonic_ns - p.cupti; };
    if (std::abs(offset(last) - offset(first)) <= 2 * uncertainty_ns_ + kMicrosecond / 4) {
      std::vector<int64_t> offsets(run.points.size());
      std::ranges::transform(run.points, offsets.begin(), offset);
      std::ranges::nth_element(offsets, offsets.begin() + offsets.size() / 2);
      for (Point& point : run.points) point.monotonic_ns = point.cupti + offsets[offsets.size() / 2];
      run.points.erase(run.points.begin() + 1, run.points.end() - 1);
      run.ns_per_tick = 1;
    }
  }
}

int64_t DeviceClock::Run::Map(int64_t cupti) const {
  const auto next = std::ranges::upper_bound(points, cupti, {}, &Point::cupti);
  const Point& from = next == points.begin() ? *next : next[-1];
  double rate = ns_per_tick;
  if (next != points.begin() && next != points.end()) {
    rate = static_cast<double>(next->monotonic_ns - from.monotonic_ns) / (next->cupti - from.cupti);
  }
  const double elapsed_ns = std::clamp<double>((cupti - from.cupti) * rate, -kMaxTime, kMaxTime);
  return std::clamp<int64_t>(from.monotonic_ns + std::llround(elapsed_ns), 0, kMaxTime);
}

int64_t DeviceClock::Scale(int64_t ticks, int64_t at_ns) const {
  if (runs_.empty()) return ticks;
  size_t run = runs_.size() - 1;
  while (run > 0 && runs_[run - 1].points.back().monotonic_ns >= at_ns) --run;
  if (runs_[run].ns_per_tick == 1) return ticks;
  return std::llround(std::min<double>(ticks * runs_[run].ns_per_tick, kMaxDuration));
}

int64_t DeviceClock::ToMonotonic(int64_t cupti, int64_t seen_ns) const {
  if (runs_.empty()) return cupti;
  if (runs_.size() == 1 && runs_[0].ns_per_tick == 1 && runs_[0].points.size() <= 2) {
    return std::clamp<int64_t>(cupti - runs_[0].points[0].cupti + runs_[0].points[0].monotonic_ns, 0, kMaxTime);
  }
  if (runs_.size() == 1) return runs_[0].Map(cupti);
  // Take the run that puts the reading nearest to its own period and before `seen_ns`; the latest of equals.
  int64_t best = 0;
  int64_t least_miss = std::numeric_limits<int64_t>::max();
  for (size_t i = 0; i < runs_.size(); ++i) {
    const int64_t time = runs_[i].Map(cupti);
    const int64_t from = i == 0 ? runs_[0].points[0].monotonic_ns : runs_[i - 1].points.back().monotonic_ns;
    const int64_t to = i + 1 == runs_.size() ? seen_ns : std::min(seen_ns, runs_[i + 1].points[0].monotonic_ns);
    const int64_t miss = std::max<int64_t>({from - time, time - to, 0});
    if (miss <= least_miss) {
      least_miss = miss;
      best = time;
    }
  }
  return best;
}

}  // namespace ndtrace
