#pragma once

#include <span>
#include <vector>

#include "daemon/analysis/breakdown/profile.h"

namespace ndtrace {

// The measured speed of one communicator, or of one sender and receiver in it, for one function and size.
struct Link {
  LinkKey key;
  int samples = 0;
  double bytes = 0;       // The size of the mean operation.
  double bus_factor = 1;  // Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
  double best_ns_per_byte = 0;
  double median_ns_per_byte = 0;

  // These are in bytes a second.
  double algorithm_bandwidth() const { return 1e9 / median_ns_per_byte; }
  double bus_bandwidth() const { return 1e9 * bus_factor / median_ns_per_byte; }
  double best_bus_bandwidth() const { return 1e9 * bus_factor / best_ns_per_byte; }
};

// Moves the samples out of the profiles and merges them.
std::vector<Link> MeasureLinks(std::span<RankProfile> profiles);

// The link's global ranks, with -1 for an unknown member.
std::vector<int> RanksOf(const Timeline& timeline, const Link& link);

}  // namespace ndtrace
