#pragma once

// What each communicator is used for, judged by its name or traffic alone.

#include <span>
#include <string>
#include <vector>

#include "daemon/timeline/job/job.h"
#include "daemon/timeline/mesh/traffic.h"

namespace ndtrace {

struct GroupUse {
  enum Kind : uint8_t { kNone, kTensor, kData, kContext, kExpert, kEvenAllToAll, kUnclear };

  Kind kind = kNone;         // Of its collectives and exchanges.
  bool pipeline = false;     // It carries a pipeline's transfers, and perhaps other things too.
  bool gathers = false;      // It has all-gathers in the forward pass.
  bool named = false;        // The framework's name for it gives the kind.
  bool unexplained = false;  // It has large operations that fit no kind.
  int stride = 0;            // Between its members' global ranks; 0 if uneven or unknown.
  std::string reason;        // "carries 8 large reductions a step before any backward work"
};

// By group.
std::vector<GroupUse> FindGroupUses(const RecordedJob& job, std::span<const RankTraffic> traffic);

}  // namespace ndtrace
