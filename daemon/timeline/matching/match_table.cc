#include "daemon/timeline/matching/match_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Numbers that were counted from the start of each trace are not believed if this share of them leads to nonsense.
constexpr double kMostContradictions = 0.1;
constexpr int64_t kShortestBlockedSendNs = kMillisecond;
constexpr int kMostBufferedSends = 16;

}  // namespace

void MatchTable::Add(const RecordedJob& job, const Rank& rank, const RankClock& clock, const Digest& rows,
                     std::pair<size_t, size_t> spans, absl::FunctionRef<int(size_t)> step_of,
                     SharedStepCounts& shared_steps) {
  const int index = rank.index;
  CollectiveKeyMaker keys(job, rank);
  RecentChunks recent{};
  std::unique_lock<std::mutex> lock;
  auto shared = shared_steps.end();
  for (const SpanOperation& operation : rows.operations) {
    if (operation.span < spans.first || operation.span >= spans.second) continue;
    const Span& span = rows.spans[operation.span];
    const CollectiveKey* key = keys.Of(operation);
    if (key == nullptr || span.has(Span::kUnfinished)) continue;
    const int step = operation.large() ? step_of(operation.span) : -1;

    Shard& shard = shards_[key->series % shards_.size()];
    // Ranks of one group are added side by side, so the lock is kept for a chunk at most.
    if (lock.mutex() != &shard.mutex || key->sequence % kChunk == 0) {
      lock = {};
      lock = std::unique_lock(shard.mutex);
    }
    auto& [recent_key, chunk] = recent[key->series % recent.size()];
    if (const ChunkKey wanted(key->series, key->sequence / kChunk); chunk == nullptr || recent_key != wanted) {
      Chunk*& stored = shard.index[recent_key = wanted];
      if (stored == nullptr) {
        const bool has_source = IsPointToPoint(operation.function) || operation.function == pb::FUNCTION_BROADCAST;
        stored =
            &shard.chunks.emplace_back(Chunk{key->group, has_source, operation.has(SpanOperation::kLocalSequence)});
      }
      chunk = stored;
    }
    Collective& collective = chunk->At(key->sequence);
    const auto bytes = static_cast<uint32_t>(operation.function == pb::FUNCTION_ALL_TO_ALL ? 0 : operation.bytes);
    if (collective.count++ > 0 && collective.bytes != bytes) collective.sizes_differ = 1;
    collective.bytes = bytes;
    // Ties go by index, so that the order in which threads add ranks does not matter.
    if (std::pair(span.start_ns, index) > std::pair(collective.last_start_ns, collective.last)) {
      collective.second_start_ns = std::exchange(collective.last_start_ns, span.start_ns);
      collective.last = index;
    } else {
      collective.second_start_ns = std::max(collective.second_start_ns, span.start_ns);
    }
    if (key->is_source) collective.source_start_ns = span.start_ns, collective.source = index;
    if (key->depends) {
      collective.first_dependent_end_ns =
          std::min(collective.first_dependent_end_ns, span.end_ns() + clock.bound_ns.value_or(0));
    }
    if (step < 0) continue;
    if (collective.first_in_step < 0) {
      collective.first_in_step = index, collective.step = step;
    } else {
      const std::pair shift(collective.first_in_step, collective.step - step);
      if (shared == shared_steps.end() || shared->first != shift) shared = shared_steps.try_emplace(shift).first;
      ++shared->second;
    }
  }
}

bool MatchTable::IsImpossible(std::span<const RankClock> clocks, const Chunk& chunk, const Collective& collective) {
  const int needed = chunk.has_source ? collective.source : collective.last;
  const int64_t start_ns = chunk.has_source ? collective.source_start_ns : collective.last_start_ns;
  return needed >= 0 && collective.first_dependent_end_ns < start_ns - clocks[needed].bound_ns.value_or(0);
}

WithWarnings<Matching> MatchTable::Finish(std::unique_ptr<MatchTable> table, const RecordedJob& job,
                                          std::span<const RankClock> clocks) {
  struct Tally {
    uint64_t matched = 0, impossible = 0, sizes_differ = 0;
    bool local_sequence = false;
  };
  std::vector<Tally> tallies(job.groups.size());
  for (const Shard& shard : table->shards_) {
    for (const Chunk& chunk : shard.chunks) {
      Tally& tally = tallies[chunk.group];
      tally.local_sequence |= chunk.local_sequence;
      for (const Collective& collective : chunk.collectives) {
        if (collective.count < 2) continue;
        ++tally.matched;
        tally.sizes_differ += collective.sizes_differ;
        tally.impossible += IsImpossible(clocks, chunk, collective);
      }
    }
  }
  Matching matching;
  uint64_t misnumbered = 0, sizes_differ = 0;
  for (Tally& tally : tallies) {
    if (!job.capabilities.continuous_time) tally.impossible = 0;
    const auto contradictions = static_cast<double>(tally.sizes_differ + tally.impossible);
    table->misnumbered_.push_back(tally.local_sequence && job.options.correct_clocks &&
                                  contradictions > kMostContradictions * static_cast<double>(tally.matched));
    if (table->misnumbered_.back()) {
      ++misnumbered;
      continue;
    }
    matching.matched_operations += tally.matched - tally.sizes_differ;
    matching.impossible_operations += tally.impossible;
    sizes_differ += tally.sizes_differ;
  }
  std::vector<std::string> warnings;
  if (misnumbered > 0) {
    warnings.push_back(absl::StrCat("On ", Plural(misnumbered, "communicator"),
                                    " the ranks' operations could not be lined up, so their waits are "
                                    "unknown. The traces may begin at different steps."));
  }
  if (sizes_differ > 0) {
    warnings.push_back(
        absl::StrCat("Ranks disagree on the size of ", Plural(sizes_differ, "operation"), ", left unmatched."));
  }
  if (matching.impossible_operations > 0) {
    warnings.push_back(absl::StrCat("In ", matching.impossible_operations, " of ",
                                    Plural(matching.matched_operations, "matched operation"),
                                    " a rank ends before one that it needs has started. The clocks are "
                                    "further apart than stated, and waits are not reliable."));
  }
  matching.match_table = std::move(table);
  return {std::move(matching), std::move(warnings)};
}

const MatchTable::Collective* MatchTable::Lookup(const CollectiveKey& key, RecentChunks& recent) const {
  auto& [recent_key, chunk] = recent[key.series % recent.size()];
  if (const ChunkKey wanted(key.series, key.sequence / kChunk); chunk == nullptr || recent_key != wanted) {
    const auto& index = shards_[key.series % shards_.size()].index;
    const auto found = index.find(recent_key = wanted);
    chunk = found != index.end() ? found->second : nullptr;
  }
  return chunk != nullptr ? &chunk->At(key.sequence) : nullptr;
}

// A send ends before its receive starts if NCCL's buffers can hold it. When they are full, it stands still until an
// earlier receive empties them, and then ends at once.
static auto FindReceiveThatMadeRoom(CollectiveKey key, const SpanOperation& operation, const Span& span, auto look_up)
    -> decltype(look_up(key)) {
  if (operation.function != pb::FUNCTION_SEND || span.duration_ns < kShortestBlockedSendNs) return nullptr;
  for (int back = 0; back < kMostBufferedSends && key.sequence-- > 0; ++back) {
    const auto* earlier = look_up(key);
    if (earlier == nullptr || earlier->last_start_ns < span.start_ns + span.duration_ns / 2) break;
    if (earlier->last_start_ns <= span.end_ns()) return earlier;
  }
  return nullptr;
}

std::vector<Match> MatchTable::Find(const RecordedJob& job, const Rank& rank, const Digest& digest) const {
  CollectiveKeyMaker keys(job, rank);
  RecentChunks recent{};
  const auto look_up = [&](const CollectiveKey& key) { return Lookup(key, recent); };
  std::vector<Match> matches;
  matches.reserve(digest.operations.size());
  for (const SpanOperation& operation : digest.operations) {
    const Span& span = digest.spans[operation.span];
    const CollectiveKey* key = keys.Of(operation);
    Match& match = matches.emplace_back();
    match.group = keys.group(), match.peer = keys.peer();
    if (key == nullptr || span.has(Span::kUnfinished) || misnumbered_[key->group]) continue;
    const Collective* collective = look_up(*key);
    const Group& group = job.groups[key->group];
    const bool is_pair = IsPointToPoint(operation.function);
    const int size = is_pair ? 2 : group.size();
    if (collective == nullptr || collective->count < 2 || collective->count > size || collective->sizes_differ)
      continue;

    match.state = collective->count == size && (is_pair || group.size_known) ? Match::kWhole : Match::kPartial;
    match.id = key->id();
    match.last_to_start = collective->last;
    match.lead_ns = collective->last_start_ns - collective->second_start_ns;
    // A receive needs its send, even where the clocks' error has it end before that began.
    if (NeedsEveryRank(operation.function) || operation.function == pb::FUNCTION_RECV ||
        collective->last_start_ns <= span.end_ns()) {
      match.needs_last = true;
      match.waited_for = collective->last, match.all_started_ns = JobTime{collective->last_start_ns};
    } else if (const Collective* earlier = FindReceiveThatMadeRoom(*key, operation, span, look_up)) {
      match.waited_for = earlier->last, match.all_started_ns = JobTime{earlier->last_start_ns};
    } else if (collective->source >= 0) {
      // It was over before the last rank came, so it did not need that one.
      match.waited_for = collective->source, match.all_started_ns = JobTime{collective->source_start_ns};
    } else {
      match.waited_for = rank.index, match.all_started_ns = JobTime{span.start_ns};
    }
  }
  return matches;
}

}  // namespace ndtrace
