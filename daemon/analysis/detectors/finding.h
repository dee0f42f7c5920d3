#pragma once

// What detectors return. It holds no sentences: daemon/output/sentences.h makes those. All names are in snake case and
// are string literals.

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ranks.h"
#include "daemon/analysis/what_if/fix.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Some of a timeline's ranks. Both lists are kept, because two processes may claim one global rank.
struct RankSet {
  RankSet() = default;
  RankSet(const Timeline& timeline, std::vector<int> positions) : indices(std::move(positions)) {
    std::ranges::sort(indices);
    for (const int index : indices) global.push_back(GlobalRank{timeline.ranks[index].rank});
  }

  bool operator==(const RankSet&) const = default;
  bool contains(const Rank& rank) const { return std::ranges::binary_search(global, GlobalRank{rank.rank}); }

  std::vector<int> indices;        // Positions in Timeline::ranks, ascending.
  std::vector<GlobalRank> global;  // Ascending.
};

// One quantity as measured on a finding's ranks, and on what they were compared with.
struct Measurement {
  enum Unit : uint8_t { kNanoseconds, kCount, kShare, kBytesPerSecond };

  double ratio() const { return *peers > 0 ? value / *peers : value > 0 ? HUGE_VAL : 1; }

  std::string_view name;
  Unit unit;
  double value = 0;
  std::optional<double> peers;
  int steps = 0;  // If not 0, the values are for one step, and the difference shows in this many steps.

  RankSet ranks;  // Where it was seen, if that is not on the finding's ranks.

  // A measurement of one kind of operation says which.
  struct Operation {
    int function;  // A pb::Function.
    double bytes;
    RankSet ranks;
  };
  std::optional<Operation> operation;

  std::string detail;  // From the capture, such as a port's name or a hardware event's text.
};

// A rank's GPU as its host's administrator knows it.
struct GpuOfRank {
  int rank_index = 0;             // In Timeline::ranks, which has the host and the UUID.
  std::optional<uint32_t> index;  // As nvidia-smi numbers it.
  std::string pci_address;
};

struct Finding {
  std::string_view kind;
  RankSet ranks;                      // Empty if the fault is the whole job's, or moves from rank to rank.
  std::vector<Measurement> evidence;  // The most telling comes first.
  std::vector<int> steps;             // Those of Timeline::steps that it shows in. Empty stands for all.
  std::string_view cause;             // Empty unless the capture shows it.
  std::vector<GpuOfRank> gpus;        // Of the ranks, if their GPUs or links are at fault.
  std::vector<StackFrame> stack;      // Where its hosts spend the time that their peers do not. Innermost first.
  StackFrame code;                    // The one of those frames that tells most, if there are any.

  // The share of a step that fixing the fault saves. A detector sets either `saving` or `without_fault`, which says how
  // each task would change. The steps are then replayed with that change to find the saving.
  double saving = 0;
  Fix without_fault;
  bool saving_known = true;  // Otherwise the replay cannot be trusted, and `saving` only orders the findings.
  // If it saves less than this and is the only finding, it is reported as a warning of the same kind.
  double least_saving = 0;
};

// Something that a detector could not judge.
struct Warning {
  std::string_view kind;
  RankSet ranks;
  std::string detail;  // From the capture.
};

struct Detections {
  std::vector<Finding> findings;
  std::vector<Warning> warnings;     // The user should act on these.
  std::vector<Warning> not_checked;  // What this job or capture cannot show.
};

}  // namespace ndtrace
