#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "daemon/timeline/job/job.h"

namespace ndtrace {

// The Python call sites of a rank's operations or launches, as printable text.
class CallSiteIndex {
 public:
  struct Site {
    std::string frame;  // The innermost of the user's own code, if any is.
    std::string stack;  // All frames, innermost first, a line each.
  };

  CallSiteIndex() = default;
  CallSiteIndex(const Stacks& stacks, pb::StackKind kind);
  // Those of launches are only in the segments.
  static CallSiteIndex OfLaunches(const Rank& rank, ProcessReader& reader);

  static Site Describe(const StackTable& table, uint32_t stack);
  // By a communication span, or a launch's correlation. Null if it has none.
  const Site* Find(uint32_t key) const;

 private:
  absl::flat_hash_map<uint32_t, uint32_t> stacks_;  // By key.
  absl::flat_hash_map<uint32_t, Site> sites_;       // By stack.
};

}  // namespace ndtrace
