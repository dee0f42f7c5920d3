#pragma once

// One rank's timeline, summed up. Ranks are profiled one at a time, and all later analysis reads only profiles.

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "daemon/analysis/breakdown.h"

namespace ndtrace {

struct PhaseTotal {
  uint64_t count = 0;
  int64_t total_ns = 0;
  int64_t wait_ns = 0;
  int64_t exposed_ns = 0;  // Of communication.
};

struct StepProfile {
  bool present = false;
  double duration_ns = 0;
  double blocks = 0;  // Thread blocks of its compute kernels.
  double kernels = 0;
  Breakdown time;
};

struct PassProfile {
  double count = 0;
  double gpu_ns = 0;       // Compute.
  double host_gap_ns = 0;  // Idle until the host launched.
  double span_ns = 0;
};

// Operations that can be compared with each other. Sizes are within a factor of two.
struct LinkKey {
  int group;
  int sender;  // With the receiver, for point-to-point transfers; else -1.
  int receiver;
  int function;
  int log2_bytes;

  auto operator<=>(const LinkKey&) const = default;
};

struct LinkSamples {
  std::vector<float> ns_per_byte;  // The transfer alone.
  double bytes = 0;                // Of all samples together, as the algorithm's bandwidth counts them.
  double bus_bytes = 0;
};

struct RangeTotal {
  uint64_t count = 0;
  int64_t host_ns = 0;
  int64_t gpu_span_ns = 0;
  int64_t gpu_busy_ns = 0;
};

struct RankProfile {
  std::vector<StepProfile> steps;              // By Timeline::steps.
  std::array<PhaseTotal, kPhaseCount> phases;  // Over all steps, or with none over the recording.
  std::map<std::string, RangeTotal> ranges;    // Over the recording.

  // The rest leaves warm-up out. These are for the mean step or, with no steps, for the recording:
  Breakdown time;
  PartBreakdowns parts;
  std::array<double, kPhaseCount> phase_ns{};
  std::array<double, kPhaseCount> phase_exposed_ns{};
  double duration_ns = 0;
  double launch_delay_ns = 0;  // For the mean kernel.
  // Gradient reductions that were launched on a stream of their own, with more backward work launched behind them.
  double overlappable_ns = 0;
  double overlappable_hidden_ns = 0;

  std::vector<std::array<PassProfile, 2>> microbatches;  // Sums; forward, then backward.
  std::map<LinkKey, LinkSamples> links;                  // Each operation is sampled on one of its ranks.
};

// The numbers of the steps after warm-up.
std::vector<int> SteadySteps(const Timeline& timeline);

// Whether the capture is of separate steps whose spans hold no waits, and whose gaps therefore are the waits.
inline bool IsSampled(const Timeline& timeline) { return timeline.capture.parts.front().manifest.sampled_steps(); }

// Takes a rank's stretches in order.
class RankProfiler {
 public:
  RankProfiler(const Timeline& timeline, size_t index) : timeline_(timeline), index_(index) {
    profile_.steps.resize(timeline.steps.size());
  }

  void Add(const RankTimeline& rank);
  RankProfile Finish() &&;

 private:
  void AddSpan(const RankTimeline& rank, size_t index);
  void AddRanges(const RankTimeline& rank);

  const Timeline& timeline_;
  const size_t index_;
  const bool sampled_ = IsSampled(timeline_);
  RankProfile profile_;  // With sums in place of means.
  double kernels_ = 0;
  // The GPU's start and end under each range of the stretch before, by its beginning, duration, thread and name.
  absl::flat_hash_map<std::tuple<int64_t, int64_t, uint32_t, uint32_t>, std::pair<int64_t, int64_t>> last_ranges_;
};

}  // namespace ndtrace
