#pragma once

// Brings together the ranks' records of each operation, in a fixed size for each operation however many ranks it has.

#include <array>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/timeline/steps.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Equal on all ranks of one operation, and for a send and its receive.
struct MeetingKey {
  int group;
  uint64_t channel;  // A hash of what is numbered apart: group, function, lane, sender and receiver.
  uint64_t sequence;
  // Whether this rank is the sender, or the root of a broadcast: the one that the others cannot do without.
  bool is_source;
  // Whether this rank cannot finish before the source has started or, where there is no source, before all have.
  bool depends;

  uint64_t id() const;
};

// Makes the keys of one rank's operations. Those that follow each other are mostly alike, so it remembers the last.
class MeetingKeys {
 public:
  MeetingKeys(const Timeline& timeline, const Rank& rank) : timeline_(timeline), rank_(rank) {}

  // Null for an operation that has no number, or no other rank. Valid until the next call.
  const MeetingKey* Of(const SpanOperation& operation);
  // Of the last operation: its group and its peer's global rank, or -1.
  int group() const { return key_.group; }
  int peer() const { return peer_; }

 private:
  bool Describe(const SpanOperation& operation);

  const Timeline& timeline_;
  const Rank& rank_;
  std::optional<std::tuple<uint32_t, uint32_t, int32_t, uint8_t>> kind_;
  MeetingKey key_{};
  int peer_ = -1;
  bool keyed_ = false;
};

// How many shared operations say that a rank's step number `s` is another's `s + shift`, by that rank's index and
// shift.
using StepVotes = std::map<std::pair<int, int>, uint32_t>;

class MatchTable {
 public:
  // Adds the operations of one rank's spans from `spans.first` up to `spans.second`, which the window holds on job
  // time. These and the bounds count from the rank's first span. Thread-safe.
  void Add(const Timeline& timeline, int index, const DigestWindow& window, std::pair<size_t, size_t> spans,
           const StepBounds& bounds, StepVotes& votes);
  // Checks all operations, once every rank has been added, and fills the timeline's counts of them.
  void Finish(Timeline& timeline);

  // By operation.
  std::vector<Match> Find(const Timeline& timeline, int index, const Digest& digest) const;

 private:
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::min();
  static constexpr size_t kChunk = 16;  // Operations that follow each other are stored side by side.

  struct Meeting {
    int64_t last_start_ns = kNone;
    int64_t second_start_ns = kNone;
    int64_t source_start_ns = kNone;
    int64_t first_dependent_end_ns = std::numeric_limits<int64_t>::max();  // With its clock's bound added.
    uint32_t bytes = 0;                                                    // The low half.
    int32_t last = -1;
    int32_t source = -1;
    int32_t voter = -1;  // The first rank to be added that has it in a step,
    int32_t voter_step = 0;
    uint32_t count : 30 = 0;
    uint32_t sizes_differ : 1 = 0;
  };
  struct Chunk {
    int group;
    bool has_source;
    bool local_sequence;
    std::array<Meeting, kChunk> meetings;
  };
  struct Shard {
    std::mutex mutex;
    absl::flat_hash_map<std::pair<uint64_t, uint64_t>, Chunk*> index;
    std::deque<Chunk> chunks;
  };

  using ChunkKey = std::pair<uint64_t, uint64_t>;
  // The chunks that one rank used last, which spares most lookups in a table that is far larger than any cache.
  using RecentChunks = std::array<std::pair<ChunkKey, Chunk*>, 16>;

  static bool IsImpossible(const Timeline& timeline, const Chunk& chunk, const Meeting& meeting);

  const Meeting* Lookup(const MeetingKey& key, RecentChunks& recent) const;

  std::array<Shard, 64> shards_;
  std::vector<bool> distrusted_;  // By group: its ranks' numbers do not stand for the same operations.
};

}  // namespace ndtrace
