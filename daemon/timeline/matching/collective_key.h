#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "daemon/timeline/job/job.h"

namespace ndtrace {

// Equal on all ranks of one operation, and for a send and its receive.
struct CollectiveKey {
  int group;
  uint64_t series;  // A hash of group, function, lane, sender and receiver. Each series has its own sequence numbers.
  uint64_t sequence;
  // Whether this rank is the sender, or the root of a broadcast: the one that the others cannot do without.
  bool is_source;
  // Whether this rank cannot finish before the source has started or, where there is no source, before all have.
  bool depends;

  uint64_t id() const;
};

// Makes the keys of one rank's operations. Those that follow each other are mostly alike, so it remembers the last.
class CollectiveKeyMaker {
 public:
  CollectiveKeyMaker(const RecordedJob& job, const Rank& rank) : job_(job), rank_(rank) {}

  // Null for an operation that has no number, or no other rank. Valid until the next call.
  const CollectiveKey* Of(const SpanOperation& operation);
  // Of the last operation: its group, or -1, and its peer or root.
  int group() const { return key_.group; }
  GlobalRank peer() const { return peer_; }

 private:
  bool MakeKey(const SpanOperation& operation);

  const RecordedJob& job_;
  const Rank& rank_;
  std::optional<std::tuple<uint32_t, uint32_t, int32_t, uint8_t>> kind_;
  CollectiveKey key_{};
  GlobalRank peer_ = kNoRank;
  bool keyed_ = false;
};

}  // namespace ndtrace
