#include "daemon/timeline/rank_clocks.h"

#include "daemon/timeline/ranks.h"

namespace ndtrace {

absl::Status SetRankClocks(Timeline& timeline) {
  const Rank& reference = timeline.ranks.front();
  const Part& home = timeline.capture.parts[reference.part];
  std::vector<int> unbounded;
  for (Rank& rank : timeline.ranks) {
    const Part& part = timeline.capture.parts[rank.part];
    int64_t offset_ns =
        part.Entry(rank.files.instance).to_host_ns() - home.Entry(reference.files.instance).to_host_ns();
    if (!timeline.options.correct_clocks) {
      rank.clock = {ClockMap(), std::nullopt, "uncorrected"};
    } else if (&rank == &reference) {
      rank.clock = {ClockMap(), 0, "same host"};
    } else if (!part.manifest.clock_id().empty() && part.manifest.clock_id() == home.manifest.clock_id()) {
      rank.clock = {ClockMap(offset_ns), rank.head().clock_uncertainty_ns() + reference.head().clock_uncertainty_ns(),
                    "same host"};
    } else {
      offset_ns += part.manifest.host_to_wall_ns() - home.manifest.host_to_wall_ns();
      rank.clock = {ClockMap(offset_ns), std::nullopt, "wall clock"};
      unbounded.push_back(rank.rank);
    }
  }
  if (!unbounded.empty()) {
    timeline.warnings.push_back("The times of " + NameRanks(unbounded) + " rest on wall clocks, of unknown error.");
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
