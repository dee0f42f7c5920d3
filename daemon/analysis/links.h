#pragma once

#include <span>
#include <vector>

#include "daemon/analysis/finding.h"

namespace ndtrace {

// The speed of one communicator, or one pair of its ranks, at one function and size.
struct Link {
  LinkKey key;
  int count = 0;
  double bytes = 0;       // Of the mean operation.
  double bus_factor = 1;  // Bus bandwidth over the algorithm's.
  double best_ns_per_byte = 0;
  double median_ns_per_byte = 0;
};

// Takes the samples out of the profiles.
std::vector<Link> MeasureLinks(std::span<RankProfile> profiles);

// A slow link is slow even at its best. One that is only erratic gets a caveat, and no blame.
void FindSlowLinks(std::span<const Link> links, Inquiry& inquiry);

}  // namespace ndtrace
