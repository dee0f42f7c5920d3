#pragma once

#include <array>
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

// Makes the keys of one rank's operations. They are of few kinds, so it remembers the latest of those.
class CollectiveKeyMaker {
 public:
  CollectiveKeyMaker(const RecordedJob& job, const Rank& rank) : job_(job), rank_(rank) {}
  CollectiveKeyMaker(const CollectiveKeyMaker&) = delete;

  // Null for an operation that has no number, or no other rank. Valid until the next call.
  const CollectiveKey* Of(const SpanOperation& operation);
  // Of the last operation: its group, or -1, and its peer or root.
  int group() const { return last_->key.group; }
  GlobalRank peer() const { return last_->peer; }

 private:
  struct Remembered {
    std::optional<std::tuple<uint32_t, uint32_t, int32_t, uint8_t>> kind;
    CollectiveKey key{};
    GlobalRank peer = kNoRank;
    bool keyed = false;
  };

  bool MakeKey(const SpanOperation& operation, CollectiveKey& key, GlobalRank& peer) const;

  const RecordedJob& job_;
  const Rank& rank_;
  std::array<Remembered, 64> remembered_;
  Remembered* last_ = remembered_.data();
};

}  // namespace ndtrace
