#pragma once

// All that is concluded from a timeline. Text, JSON and the page render this and the timeline, and compute nothing.
//
// Unless said otherwise, times are for one GPU in one step: means over the ranks and the steady steps. In a
// capture with no steps they are for the whole recording.

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/analysis/detectors/detector.h"
#include "daemon/analysis/verdict.h"
#include "daemon/analysis/what_if/what_if.h"

namespace ndtrace {

struct StepReport {
  Breakdown time;
  bool outlier = false;
  // For an outlier, what grew most on any one rank: "compute", "host", "transfer" or "copy", and that rank.
  std::string_view cause;
  GlobalRank rank = kNoRank;
  int64_t median_ns = 0;  // Of the steps of its kind.
};

// The durations of some steady steps.
struct StepTimes {
  StepKind kind = StepKind::kTrain;
  std::vector<int> steps;  // In Timeline::steps.
  int64_t median_ns = 0;
  double mean_ns = 0;
  int64_t p99_ns = 0;       // By nearest rank, so of fewer than 100 steps it is the longest.
  double deviation_ns = 0;  // The median distance of a step from the median step.

  double total_ns() const { return mean_ns * static_cast<double>(steps.size()); }
};

// The interludes of one kind.
struct InterludeTotal {
  InterludeKind kind;
  size_t count = 0;
  double total_ns = 0;
  double share = 0;  // Of the time from the first step after warm-up to the end of the last step or interlude.
};

struct StageReport {
  int ranks = 0;
  Breakdown time;
  std::vector<std::array<PassProfile, 2>> microbatches;  // For the mean pass; forward, then backward.
};

struct KernelReport {
  std::string name;    // Mangled.
  uint64_t count = 0;  // These two are over all ranks and the whole recording.
  int64_t total_ns = 0;
  double step_ns = 0;  // An estimate, from its share of the recording.
};

// One call of an NVTX range, on average.
struct MeanRange {
  std::string name;
  uint64_t count;
  double host_ns, gpu_span_ns, gpu_busy_ns;
};

// The links of one axis, function and size. The numbers are positions in Report::links.
struct LinkClass {
  std::vector<size_t> links;  // The slowest comes first.
  size_t first = 0;           // The first that was measured gives the class its size.
  size_t median = 0;
  double best_bus_bandwidth = 0;
};

struct Report {
  Verdict verdict;
  std::vector<Finding> findings;  // The most costly comes first, but varying batches follow any fault of a rank.
  std::vector<Warning> warnings;
  std::vector<Warning> not_checked;
  WhatIf what_if;

  StepTimes steady;                   // Of all kinds.
  std::vector<StepTimes> step_kinds;  // The kind that takes the most time comes first.
  size_t warm_up_steps = 0;
  size_t steps_overlapping_interludes = 0;  // Not counting warm-up.
  std::vector<InterludeTotal> interludes;
  double duration_ns = 0;
  Breakdown time;
  PartBreakdowns parts;
  std::array<double, kPhaseCount> phase_ns{};
  std::array<double, kPhaseCount> phase_exposed_ns{};
  ExposedReductions reductions;
  bool copies_known = false;  // Otherwise the breakdowns have no time and no bytes for them.
  double overlap_ratio = 0;
  double launch_delay_ns = 0;  // For the mean kernel.
  double bubble_share = 0;
  double theoretical_bubble = 0;  // The schedule's own, with even stages and transfers that take no time; or 0.

  std::vector<RankProfile> ranks;
  std::vector<size_t> ranks_by_suspicion;  // Positions of the ranks that a finding names, then by compute time.
  std::vector<GlobalRank> incomplete_ranks;
  uint64_t lost_records = 0;
  std::vector<StepReport> steps;
  std::vector<StageReport> stages;    // One if there is no pipeline, or none is known.
  std::vector<KernelReport> kernels;  // Longest first.
  std::vector<Link> links;
  // The page cuts sizes at powers of two, orders the classes by name, and takes the upper of two middle links.
  std::vector<LinkClass> link_classes, page_link_classes;
  std::map<std::string, RangeTotal> ranges;  // Over all ranks and the whole recording.
  std::vector<MeanRange> longest_ranges;     // By their total span on the GPU.
};

absl::StatusOr<Report> Analyse(const Timeline& timeline, std::span<const Detector> detectors = RegisteredDetectors());

}  // namespace ndtrace
