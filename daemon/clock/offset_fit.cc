#include "daemon/clock/offset_fit.h"

#include <cmath>
#include <limits>
#include <span>

#include "base/clock.h"
#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr size_t kMaxPieces = 126;
constexpr size_t kMaxChainedPoints = 256;
constexpr size_t kLimitsPerPiece = 8;
constexpr double kShortestPieceNs = kSecond;
constexpr size_t kFewestNear = 4;
// Even over NVLink, the kernels of one collective end a few microseconds apart.
constexpr double kNearNoiseNs = 5 * kMicrosecond;

// Relative to an origin, so that doubles keep nanoseconds.
struct OffsetSample {
  double time;
  double offset;
};
using OffsetSamples = std::span<const OffsetSample>;

std::vector<OffsetSample> Relative(const std::vector<ClockMap::Point>& points, ClockMap::Point origin, int sign) {
  std::vector<OffsetSample> samples;
  samples.reserve(points.size());
  for (const ClockMap::Point& point : points) {
    samples.push_back({static_cast<double>(point.time_ns - origin.time_ns),
                       static_cast<double>(sign * (point.offset_ns - origin.offset_ns))});
  }
  std::ranges::sort(samples, {}, &OffsetSample::time);
  return samples;
}

OffsetSamples SamplesBetween(OffsetSamples samples, double from, double to) {
  return {std::ranges::lower_bound(samples, from, {}, &OffsetSample::time),
          std::ranges::upper_bound(samples, to, {}, &OffsetSample::time)};
}

// The highest line of that rate which passes below all the samples, by its offset at time 0.
double InterceptBelow(OffsetSamples samples, double rate) {
  double lowest = kInfinity;
  for (const OffsetSample& sample : samples) lowest = std::min(lowest, sample.offset - rate * sample.time);
  return lowest;
}

// The highest that an offset can be which passes below all limits, at a rate between `slowest` and `fastest`.
class UpperEnvelope {
 public:
  UpperEnvelope(OffsetSamples limits, double slowest, double fastest)
      : limits_(limits),
        slowest_(slowest),
        fastest_(fastest),
        earlier_(limits.size() + 1, kInfinity),
        later_(earlier_) {
    for (size_t i = 0, j = limits.size(); j-- > 0; ++i) {
      earlier_[i + 1] = std::min(earlier_[i], limits[i].offset - fastest * limits[i].time);
      later_[j] = std::min(later_[j + 1], limits[j].offset - slowest * limits[j].time);
    }
  }

  double At(double time) const {
    const size_t i = std::ranges::upper_bound(limits_, time, {}, &OffsetSample::time) - limits_.begin();
    return std::min(earlier_[i] + fastest_ * time, later_[i] + slowest_ * time);
  }

  // How far it rises above the lines through `knots`, whose offsets count `sign` times.
  double MostAbove(OffsetSamples knots, int sign) const {
    double most = 0;
    for (const OffsetSample& knot : knots) most = std::max(most, At(knot.time) - sign * knot.offset);
    for (size_t i = 1; i < limits_.size(); ++i) {
      const double peak =
          std::clamp((later_[i] - earlier_[i]) / (fastest_ - slowest_), limits_[i - 1].time, limits_[i].time);
      const auto next = std::ranges::upper_bound(knots, peak, {}, &OffsetSample::time);
      if (next == knots.begin() || next == knots.end()) continue;
      const double part = (peak - next[-1].time) / (next->time - next[-1].time);
      most = std::max(most, At(peak) - sign * std::lerp(next[-1].offset, next->offset, part));
    }
    return most;
  }

 private:
  OffsetSamples limits_;
  double slowest_;
  double fastest_;
  std::vector<double> earlier_;  // From the limits before each index,
  std::vector<double> later_;    // and from the rest.
};

// Lower limits are kept negated, so that one piece of code serves both sides.
struct OffsetBounds {
  OffsetSamples upper;
  OffsetSamples lower;

  double Width(double rate) const { return InterceptBelow(upper, rate) + InterceptBelow(lower, -rate); }
};

// The rate of the line with the widest margin between the limits, or 0 if that does nearly as well.
double MaxMarginRate(const OffsetBounds& bounds) {
  double low = -kMaxDrift, high = kMaxDrift;
  while (high - low > 1e-10) {
    const double middle = (low + high) / 2;
    (bounds.Width(middle - 1e-11) < bounds.Width(middle + 1e-11) ? low : high) = middle;
  }
  return bounds.Width(0) >= 0.75 * bounds.Width(low) && bounds.Width(0) >= 0 ? 0 : low;
}

std::vector<double> Detrended(OffsetSamples samples, double rate) {
  std::vector<double> offsets;
  for (const OffsetSample& sample : samples) offsets.push_back(sample.offset - rate * sample.time);
  return offsets;
}

// How far `share` of the values lie from their median, at most.
double Scatter(std::vector<double> values, double share) {
  const double median = Median(values);
  for (double& value : values) value = std::abs(value - median);
  return Quantile(std::move(values), share);
}

// The median rate between samples that lie half the series apart, or 0 if their scatter could explain it.
double TrendOf(OffsetSamples near) {
  std::vector<double> rates;
  for (size_t i = 0, j = near.size() / 2; j < near.size(); ++i, ++j) {
    if (near[j].time > near[i].time) {
      rates.push_back((near[j].offset - near[i].offset) / (near[j].time - near[i].time));
    }
  }
  const double rate = std::clamp(Median(std::move(rates)), -kMaxDrift, kMaxDrift);
  const double change = std::abs(rate) * (near.back().time - near.front().time);
  return change > 4 * Scatter(Detrended(near, rate), 0.5) + kNearNoiseNs ? rate : 0;
}

// The tightest limit of each of a few intervals.
std::vector<OffsetSample> TightestLimits(OffsetSamples limits, double rate) {
  constexpr size_t kStretches = 16;
  const size_t length = (limits.size() + kStretches - 1) / kStretches;
  std::vector<OffsetSample> tightest;
  for (size_t i = 0; i < limits.size(); i += length) {
    tightest.push_back(std::ranges::min(limits.subspan(i, std::min(length, limits.size() - i)), {},
                                        [&](const OffsetSample& limit) { return limit.offset - rate * limit.time; }));
  }
  return tightest;
}

// Rates that the offset has been proved to reach: at some time at least the first, and at some at most the second.
std::pair<double, double> ProvenRates(const OffsetBounds& bounds, double rate) {
  double at_least = -kMaxDrift, at_most = kMaxDrift;
  const std::vector<OffsetSample> lowers = TightestLimits(bounds.lower, -rate);
  for (const OffsetSample& upper : TightestLimits(bounds.upper, rate)) {
    for (const OffsetSample& lower : lowers) {
      if (lower.time == upper.time) continue;
      const double between = (-lower.offset - upper.offset) / (lower.time - upper.time);
      if (lower.time > upper.time) at_least = std::max(at_least, between);
      if (lower.time < upper.time) at_most = std::min(at_most, between);
    }
  }
  return {at_least, at_most};
}

struct Estimate {
  std::vector<OffsetSample> knots;
  double rate = 0;
  double noise = 0;
};

// One knot in each piece of the evidence, continued to `from` and `to` at the overall rate.
Estimate EstimateOffsets(const OffsetBounds& bounds, OffsetSamples near, double from, double to) {
  Estimate estimate{.rate = MaxMarginRate(bounds)};
  const double trend = near.size() >= kFewestNear ? TrendOf(near) : 0;
  const double first = std::min(bounds.upper.front().time, bounds.lower.front().time);
  const double last = std::max(bounds.upper.back().time, bounds.lower.back().time);
  const size_t pieces =
      std::clamp<size_t>(std::min(static_cast<size_t>((last - first) / kShortestPieceNs),
                                  std::min(bounds.upper.size(), bounds.lower.size()) / kLimitsPerPiece),
                         1, kMaxPieces);
  std::vector<double> noises;
  double begin = first;
  for (size_t i = 1; i <= pieces; ++i) {
    const double end = std::lerp(first, last, static_cast<double>(i) / static_cast<double>(pieces));
    const OffsetBounds piece{SamplesBetween(bounds.upper, begin, end), SamplesBetween(bounds.lower, begin, end)};
    if (piece.upper.empty() || piece.lower.empty()) continue;
    const std::vector<double> levels = Detrended(SamplesBetween(near, begin, end), trend);
    const bool simultaneous = levels.size() >= kFewestNear && 8 * Scatter(levels, 0.5) < piece.Width(trend);
    const double rate = simultaneous ? trend : estimate.rate;
    const double most = InterceptBelow(piece.upper, rate), least = -InterceptBelow(piece.lower, -rate);
    const double level = simultaneous ? std::clamp(Median(levels), least, most) : (most + least) / 2;
    noises.push_back(simultaneous ? std::max(kNearNoiseNs, 2 * Scatter(levels, 0.9)) : std::abs(most - least) / 2);
    const double time = std::round((piece.upper.front().time + piece.upper.back().time) / 2);
    if (estimate.knots.empty() && from < time) estimate.knots.push_back({from, level + rate * from});
    if (estimate.knots.empty() || time > estimate.knots.back().time) {
      estimate.knots.push_back({time, level + rate * time});
    }
    if (simultaneous) estimate.rate = trend;
    begin = end;
  }
  const OffsetSample latest = estimate.knots.back();
  if (to > latest.time) estimate.knots.push_back({to, latest.offset + estimate.rate * (to - latest.time)});
  estimate.noise = Quantile(std::move(noises), 0.9);
  return estimate;
}

}  // namespace

std::optional<OffsetFit> FitOffset(const OffsetEvidence& evidence, Period period) {
  if (evidence.at_most.empty() || evidence.at_least.empty()) return std::nullopt;
  const ClockMap::Point origin = evidence.at_most.front();
  const std::vector<OffsetSample> upper = Relative(evidence.at_most, origin, 1);
  const std::vector<OffsetSample> lower = Relative(evidence.at_least, origin, -1);
  const OffsetBounds bounds{upper, lower};
  const auto from = static_cast<double>(period.from_ns - origin.time_ns);
  const auto to = static_cast<double>(period.to_ns - origin.time_ns);
  const Estimate estimate = EstimateOffsets(bounds, Relative(evidence.near, origin, 1), from, to);
  const auto [at_least, at_most] = ProvenRates(bounds, estimate.rate);

  // An allowance that only just fits would give falsely tight bounds, so half of it has to fit.
  const auto fits = [&, low = at_least, high = at_most](double wander) {
    if (low - wander >= high + wander || low > 2 * kMaxDrift || high < -2 * kMaxDrift) return false;
    const UpperEnvelope envelope(upper, low - wander, high + wander);
    return std::ranges::all_of(lower,
                               [&](const OffsetSample& limit) { return envelope.At(limit.time) >= -limit.offset; });
  };
  double wander = kWander;
  while (!fits(wander / 2)) {
    wander *= 4;
    if (wander > 4 * kMaxDrift) return std::nullopt;
  }

  std::vector<ClockMap::Point> points;
  for (const OffsetSample& knot : estimate.knots) {
    points.push_back({origin.time_ns + std::llround(knot.time), origin.offset_ns + std::llround(knot.offset)});
  }
  const double slowest = at_least - wander, fastest = at_most + wander;
  return OffsetFit{.map = ClockMap(std::move(points)),
                   .period = period,
                   .below_ns = std::llround(UpperEnvelope(lower, -fastest, -slowest).MostAbove(estimate.knots, -1)) + 2,
                   .above_ns = std::llround(UpperEnvelope(upper, slowest, fastest).MostAbove(estimate.knots, 1)) + 2,
                   .noise_ns = std::llround(estimate.noise)};
}

OffsetFit OffsetFit::Inverse() const {
  // An error of time on one clock is a slightly different one on the other.
  const auto widened = [](int64_t ns) { return ns + std::llround(static_cast<double>(ns) * 4 * kMaxDrift); };
  return {map.Inverse(), period ? std::optional(period->On(map)) : std::nullopt, widened(above_ns), widened(below_ns),
          noise_ns};
}

OffsetFit OffsetFit::Then(const OffsetFit& next) const {
  OffsetFit both{map.Then(next.map), period, below_ns + next.below_ns, above_ns + next.above_ns,
                 noise_ns + next.noise_ns};
  int64_t extra_ns = 0;
  if (next.period && period) {
    const Period needed = period->On(map);
    const int64_t beyond_ns =
        std::max<int64_t>({next.period->from_ns - needed.from_ns, needed.to_ns - next.period->to_ns, 0}) + bound_ns();
    extra_ns = std::llround(static_cast<double>(beyond_ns) * 2 * kMaxDrift);
  } else if (next.period) {
    both.period = next.period->On(map.Inverse());
  }
  if (const std::vector<ClockMap::Point>& points = both.map.points(); points.size() > kMaxChainedPoints) {
    std::vector<ClockMap::Point> kept;
    for (size_t i = 0; i < kMaxChainedPoints; ++i) {
      kept.push_back(points[i * (points.size() - 1) / (kMaxChainedPoints - 1)]);
    }
    ClockMap thinned(std::move(kept));
    int64_t change_ns = 0;
    for (const ClockMap::Point& point : points) {
      change_ns = std::max(change_ns, std::abs(thinned.OffsetAt(point.time_ns) - point.offset_ns));
    }
    extra_ns += change_ns;
    both.map = std::move(thinned);
  }
  both.below_ns += extra_ns;
  both.above_ns += extra_ns;
  return both;
}

}  // namespace ndtrace
