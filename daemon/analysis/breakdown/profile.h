#pragma once

// The sums and means of one rank's timeline. Detectors read these, and never the spans.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/ranks.h"
#include "daemon/analysis/breakdown/breakdown.h"

namespace ndtrace {

// Earlier digests count no copies, and their spans do not end where the host paused.
inline constexpr uint32_t kFirstMethodWithCopies = 3;

struct PhaseTotal {
  uint64_t count = 0;
  int64_t total_ns = 0;
  int64_t wait_ns = 0;
  int64_t exposed_ns = 0;  // Only communication has this.
};

struct StepProfile {
  bool present = false;
  double duration_ns = 0;
  double blocks = 0;  // Thread blocks of its compute kernels.
  double kernels = 0;
  Breakdown time;
  double host_busy_ns = 0;  // The host's time between launches, less its waits for the GPU. 0 if it is far ahead.
  // These are parts of time.idle_host.
  double late_ns = 0;       // What the rank would not have spent waiting for a peer anyway.
  double paused_ns = 0;     // Of each long gap between launches, what exceeds an ordinary one.
  double new_shape_ns = 0;  // Long gaps within passes of a size that the rank had not run before.
};

// The exposed transfer time of gradient reductions, by why no backward work ran beside it.
struct ExposedReductions {
  enum Reason : uint8_t {
    kLaunchedLast,      // They were launched when next to no backward work was left.
    kOutlastBackward,   // They were launched earlier, and were still running or queued when it ended.
    kNotBesideCompute,  // They ran while backward work was left, but that did not run with them.
    kReasonCount,
  };

  double total_ns() const { return std::reduce(ns.begin(), ns.end()); }
  Reason main_reason() const { return static_cast<Reason>(std::ranges::max_element(ns) - ns.begin()); }
  void Add(const ExposedReductions& other, double weight) {
    for (size_t reason = 0; reason < ns.size(); ++reason) ns[reason] += weight * other.ns[reason];
    count += weight * other.count;
  }

  std::array<double, kReasonCount> ns{};
  double count = 0;  // All gradient reductions, exposed or not.
};

struct PassProfile {
  double count = 0;
  double gpu_ns = 0;       // The GPU computed.
  double host_gap_ns = 0;  // The GPU waited for a launch.
  double span_ns = 0;
};

// Operations with equal keys take the same path, and their sizes are within a factor of two.
struct LinkKey {
  int group;
  GlobalRank sender;  // Both are kNoRank for a collective.
  GlobalRank receiver;
  int function;
  int log2_bytes;

  auto operator<=>(const LinkKey&) const = default;
};

struct LinkSamples {
  std::vector<float> ns_per_byte;  // Waiting is left out.
  double bytes = 0;                // The sum over the samples, as algorithm bandwidth counts bytes.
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

  // These are over the whole recording.
  std::map<std::string, RangeTotal> ranges;
  int64_t span_ns = 0;
  double overlap_ratio = 0;

  // The rest leaves warm-up out. It is for the mean step or, with no steps, for the recording.
  Breakdown time;
  PartBreakdowns parts;
  std::array<double, kPhaseCount> phase_ns{};
  std::array<double, kPhaseCount> phase_exposed_ns{};
  double duration_ns = 0;
  double launch_delay_ns = 0;  // For the mean kernel.
  // Gradient reductions that were launched on a stream of their own, with more backward work launched behind them.
  double overlappable_ns = 0;
  double overlappable_hidden_ns = 0;
  ExposedReductions reductions;

  std::vector<std::array<PassProfile, 2>> microbatches;  // Sums; forward, then backward.
  std::map<LinkKey, LinkSamples> links;                  // Each operation is sampled on one of its ranks.
};

// The numbers of the steps that are neither warm-up nor mixed with an interlude.
std::vector<int> SteadySteps(const Timeline& timeline);

// Builds a profile from a rank's timeline, whole or in consecutive pieces.
class RankProfiler {
 public:
  RankProfiler(const Timeline& timeline, size_t index);

  void Add(const RankTimeline& rank);
  RankProfile Finish() &&;

 private:
  void AddSpan(const RankTimeline& rank, size_t index);
  void AddHostDelays(const RankTimeline& rank, const RankStep& step);
  void AddReductions(const RankTimeline& rank, const RankStep& step);
  void AddRanges(const RankTimeline& rank);

  const Timeline& timeline_;
  const size_t index_;
  RankProfile profile_;  // It holds sums until Finish makes them means.
  double kernels_ = 0;
  double ordinary_gap_ns_ = 0;
  absl::flat_hash_set<uint64_t> pass_blocks_;  // The sizes of the passes so far.
  // A range may continue from the previous piece. This has its GPU start and end there, by its host-side identity.
  absl::flat_hash_map<std::tuple<int64_t, int64_t, uint32_t, uint32_t>, std::pair<int64_t, int64_t>> last_ranges_;
};

}  // namespace ndtrace
