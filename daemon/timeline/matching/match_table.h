#pragma once

// Brings together the ranks' records of each operation, in a fixed size for each operation however many ranks it has.

#include <array>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/times.h"
#include "daemon/timeline/job/warnings.h"
#include "daemon/timeline/matching/collective_key.h"

namespace ndtrace {

// What the ranks of one operation did together.
struct Match {
  enum State : uint8_t {
    kUnmatched,  // No peer's record of it was found, or the peers' records contradict each other.
    kPartial,    // Some ranks are missing, so the wait is a lower bound.
    kWhole,
  };

  int group = -1;
  GlobalRank peer = kNoRank;  // Or the root.
  State state = kUnmatched;
  uint64_t id = 0;           // Equal on all its ranks, and for a send and its receive. 0 if unmatched.
  int last_to_start = -1;    // A rank's index.
  int waited_for = -1;       // The index of the last rank that this one needed, which may be itself.
  JobTime all_started_ns{};  // When that rank started.
  int64_t lead_ns = 0;       // How long the last rank of all started after the one before it.
  bool needs_last = false;   // Whether this rank needed the last of all.
};

// For another rank's index and a shift: how many shared operations lie in this rank's step `s` and in that one's step
// `s + shift`.
using SharedStepCounts = std::map<std::pair<int, int>, uint32_t>;

class MatchTable;

struct Matching {
  std::shared_ptr<const MatchTable> match_table;
  uint64_t matched_operations = 0;
  // Matched operations in which a rank finished before the last had started, by more than the clocks' bounds.
  uint64_t impossible_operations = 0;
};

class MatchTable {
 public:
  // Checks all operations, once every rank has been added. After this the table does not change.
  static WithWarnings<Matching> Finish(std::unique_ptr<MatchTable> table, const RecordedJob& job,
                                       std::span<const RankClock> clocks);

  // Adds the operations of spans `spans.first` up to `spans.second` of `rows`, which are on job time. `step_of` gives
  // the rank's own number for a span's step, or -1, and is asked in ascending order. Thread-safe.
  void Add(const RecordedJob& job, const Rank& rank, const RankClock& clock, const Digest& rows,
           std::pair<size_t, size_t> spans, absl::FunctionRef<int(size_t)> step_of, SharedStepCounts& shared_steps);

  // By operation.
  std::vector<Match> Find(const RecordedJob& job, const Rank& rank, const Digest& digest) const;

 private:
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::min();
  static constexpr size_t kChunk = 16;  // Operations that follow each other are stored side by side.

  struct Collective {
    int64_t last_start_ns = kNone;
    int64_t second_start_ns = kNone;
    int64_t source_start_ns = kNone;
    int64_t first_dependent_end_ns = std::numeric_limits<int64_t>::max();  // With its clock's bound added.
    uint32_t bytes = 0;                                                    // The low half.
    int32_t last = -1;
    int32_t source = -1;
    int32_t first_in_step = -1;  // The first rank to be added that has it in a step.
    int32_t step = 0;            // That rank's number for the step.
    uint32_t count : 30 = 0;
    uint32_t sizes_differ : 1 = 0;
  };
  struct Chunk {
    // A rank asks for the next ones soon, and they are in no cache.
    Collective& At(uint64_t sequence) {
      __builtin_prefetch(&collectives[(sequence + 2) % kChunk]);
      __builtin_prefetch(&collectives[(sequence + 4) % kChunk]);
      return collectives[sequence % kChunk];
    }

    int group;
    bool has_source;
    bool local_sequence;
    std::array<Collective, kChunk> collectives;
  };
  struct Shard {
    std::mutex mutex;
    absl::flat_hash_map<std::pair<uint64_t, uint64_t>, Chunk*> index;
    std::deque<Chunk> chunks;
  };

  using ChunkKey = std::pair<uint64_t, uint64_t>;
  // The chunks that one rank used last, which spares most lookups in a table that is far larger than any cache.
  using RecentChunks = std::array<std::pair<ChunkKey, Chunk*>, 16>;

  static bool IsImpossible(std::span<const RankClock> clocks, const Chunk& chunk, const Collective& collective);

  const Collective* Lookup(const CollectiveKey& key, RecentChunks& recent) const;

  std::array<Shard, 64> shards_;
  std::vector<bool> misnumbered_;  // By group: its ranks' numbers do not stand for the same operations.
};

}  // namespace ndtrace
