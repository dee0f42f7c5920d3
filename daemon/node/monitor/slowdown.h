#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>

#include "base/clock.h"
#include "daemon/digest/step_counter.h"

namespace ndtrace {

struct Slowdown {
  int64_t usual_ns = 0;  // Median step times.
  int64_t recent_ns = 0;
};

// Tells when one process's steps have become slower than its own earlier ones, and stay so. Not thread-safe.
//
// A sample is the mean time of one or more whole steps. A pause is one sample however long it lasts, so it cannot move
// the quantiles that are compared.
class SlowdownDetector {
 public:
  static constexpr int64_t kShortestSampleNs = 200 * kMillisecond;
  static constexpr size_t kWarmUpSamples = 3;
  static constexpr size_t kFewestUsualSamples = 12;
  static constexpr size_t kMostUsualSamples = 256;
  static constexpr size_t kRecentSamples = 12;

  void Observe(const StepProgress& progress);
  // Leaves out the steps until the next Observe.
  void Pause() { last_.stepped_ns = 0; }

  // The usual step time. It is unknown until there are enough samples to notice a slowdown that begins now.
  std::optional<int64_t> Usual() const;

  // The median of the recent samples, once there are enough.
  std::optional<int64_t> Recent() const;

  // A slowdown is when all recent samples but one exceed both the usual median by this share and its upper quartile.
  std::optional<Slowdown> Check(double threshold) const;

 private:
  StepProgress last_;
  size_t taken_ = 0;
  std::deque<int64_t> samples_;
};

}  // namespace ndtrace
