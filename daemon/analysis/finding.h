#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "daemon/analysis/profile.h"
#include "daemon/analysis/replay.h"

namespace ndtrace {

struct Finding {
  std::string kind;
  std::vector<int> ranks;  // Global. None if it lies with the whole job, or moves from rank to rank.
  std::string summary;
  std::vector<std::string> evidence;
  double saving = 0;  // The share of a step that fixing it saves.

  // A task's times once it is fixed, from which `saving` is then worked out. If empty, `saving` is set already.
  std::function<TaskTimes(uint32_t rank, const Task&)> fixed;
};

// What the detectors read, and where they say what they could not judge.
struct Inquiry {
  const Timeline& timeline;
  std::span<const RankProfile> profiles;
  std::vector<int> steps;  // After warm-up.
  double step_ns;

  std::vector<Finding> findings;
  std::vector<std::string> caveats;

  // "rank 5 (host gpu17, pp=1 dp=0 tp=1)" or "ranks 4-7 (host gpu17)", from indices.
  std::string Name(std::span<const int> indices) const;
  std::vector<int> GlobalRanks(std::span<const int> indices) const;
};

// "2.9x" or, below 1.5, "12%".
std::string FormatExcess(double ratio);

void FindStragglers(Inquiry& inquiry);  // slow_gpu, slow_host, data_imbalance and stage_imbalance.
void FindLostOverlap(Inquiry& inquiry);

}  // namespace ndtrace
