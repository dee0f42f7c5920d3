#pragma once

// All that is concluded from a timeline. Text, JSON and HTML render this and the timeline, and compute nothing more.
//
// Unless said otherwise, times are for one GPU in one step: means over the ranks and the steps after warm-up. In a
// capture with no steps they are for the whole recording.

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/analysis/finding.h"
#include "daemon/analysis/links.h"
#include "daemon/analysis/profile.h"
#include "daemon/analysis/what_if.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct StepReport {
  Breakdown time;
  bool outlier = false;
  // For an outlier, what grew most on any one rank: "compute", "host" or "transfer", and that rank's index.
  std::string_view cause;
  int rank = -1;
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

struct Report {
  std::vector<std::string> verdict;  // Sentences, the most important first.
  std::vector<Finding> findings;     // Most costly first.
  std::vector<std::string> caveats;  // What could not be judged.
  struct {
    std::string_view kind;
    double share = 0;
  } largest_cost;
  WhatIf what_if;

  int64_t median_step_ns = 0;
  double duration_ns = 0;
  Breakdown time;
  PartBreakdowns parts;
  std::array<double, kPhaseCount> phase_ns{};
  std::array<double, kPhaseCount> phase_exposed_ns{};
  double overlap_ratio = 0;
  double launch_delay_ns = 0;     // For the mean kernel.
  double theoretical_bubble = 0;  // As a share of the step, if the stages were even and transfers took no time.

  std::vector<RankProfile> ranks;
  std::vector<StepReport> steps;
  std::vector<StageReport> stages;    // One if there is no pipeline, or none is known.
  std::vector<KernelReport> kernels;  // Longest first.
  std::vector<Link> links;
  std::map<std::string, RangeTotal> ranges;  // Over all ranks and the whole recording.
};

absl::StatusOr<Report> Analyse(const Timeline& timeline);

}  // namespace ndtrace
