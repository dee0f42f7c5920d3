#include "daemon/timeline/match_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/hash.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Numbers that were counted from the start of each trace are not believed if this share of them leads to nonsense.
constexpr double kMostContradictions = 0.1;

int64_t BoundOf(const Rank& rank) { return rank.clock.bound_ns.value_or(0); }

}  // namespace

uint64_t MeetingKey::id() const { return MixBits(channel, sequence) | 1; }

const MeetingKey* MeetingKeys::Of(const SpanOperation& operation) {
  const std::tuple kind(operation.communicator, operation.lane, operation.peer, operation.function);
  if (kind_ != kind) {
    kind_ = kind;
    keyed_ = Describe(operation);
  }
  key_.sequence = operation.sequence;
  return keyed_ ? &key_ : nullptr;
}

bool MeetingKeys::Describe(const SpanOperation& operation) {
  const auto found = rank_.group_of.find(operation.communicator);
  const bool known = found != rank_.group_of.end();
  key_ = {known ? found->second : -1, 0, 0, false, NeedsEveryRank(operation.function)};
  peer_ = known ? timeline_.groups[key_.group].member(operation.peer) : -1;
  if (!known || operation.lane == SpanOperation::kUnnumbered) return false;
  uint64_t function = operation.function, pair = 0;
  if (IsPointToPoint(operation.function)) {
    if (peer_ < 0 || peer_ == rank_.rank) return false;
    key_.is_source = function == pb::FUNCTION_SEND;
    key_.depends = !key_.is_source;
    function = pb::FUNCTION_SEND;
    pair = key_.is_source ? uint64_t{1} * rank_.rank << 32 | peer_ : uint64_t{1} * peer_ << 32 | rank_.rank;
  } else if (function == pb::FUNCTION_BROADCAST) {
    key_.is_source = peer_ == rank_.rank;
    key_.depends = !key_.is_source;
  } else if (function == pb::FUNCTION_REDUCE) {
    key_.depends = peer_ == rank_.rank;
  }
  key_.channel = MixBits(MixBits(MixBits(1, key_.group), function << 32 | operation.lane), pair);
  return true;
}

void MatchTable::Add(const Timeline& timeline, int index, const DigestWindow& window, std::pair<size_t, size_t> spans,
                     const StepBounds& bounds, StepVotes& votes) {
  const Rank& rank = timeline.ranks[index];
  MeetingKeys keys(timeline, rank);
  RecentChunks recent{};
  std::unique_lock<std::mutex> lock;
  auto vote = votes.end();
  size_t step = 0;
  for (const SpanOperation& operation : window.rows().operations) {
    const Span& span = window.rows().spans[operation.span];
    const size_t place = window.passed() + operation.span;
    const MeetingKey* key = keys.Of(operation);
    if (key == nullptr || span.has(Span::kUnfinished) || place < spans.first || place >= spans.second) continue;
    while (step < bounds.steps.size() && bounds.steps[step].end_span <= place) ++step;
    const bool votes_here = operation.large() && step < bounds.steps.size() && bounds.steps[step].first_span <= place;

    Shard& shard = shards_[key->channel % shards_.size()];
    // Ranks of one group are added side by side, so the lock is kept for a chunk at most.
    if (lock.mutex() != &shard.mutex || key->sequence % kChunk == 0) {
      lock = {};
      lock = std::unique_lock(shard.mutex);
    }
    auto& [recent_key, chunk] = recent[key->channel % recent.size()];
    if (const ChunkKey wanted(key->channel, key->sequence / kChunk); chunk == nullptr || recent_key != wanted) {
      Chunk*& stored = shard.index[recent_key = wanted];
      if (stored == nullptr) {
        const bool has_source = IsPointToPoint(operation.function) || operation.function == pb::FUNCTION_BROADCAST;
        stored =
            &shard.chunks.emplace_back(Chunk{key->group, has_source, operation.has(SpanOperation::kLocalSequence)});
      }
      chunk = stored;
    }
    Meeting& meeting = chunk->meetings[key->sequence % kChunk];
    const auto bytes = static_cast<uint32_t>(operation.function == pb::FUNCTION_ALL_TO_ALL ? 0 : operation.bytes);
    if (meeting.count++ > 0 && meeting.bytes != bytes) meeting.sizes_differ = 1;
    meeting.bytes = bytes;
    // Ties go by index, so that the order in which threads add ranks does not matter.
    if (std::pair(span.start_ns, index) > std::pair(meeting.last_start_ns, meeting.last)) {
      meeting.second_start_ns = std::exchange(meeting.last_start_ns, span.start_ns);
      meeting.last = index;
    } else {
      meeting.second_start_ns = std::max(meeting.second_start_ns, span.start_ns);
    }
    if (key->is_source) meeting.source_start_ns = span.start_ns, meeting.source = index;
    if (key->depends) {
      meeting.first_dependent_end_ns = std::min(meeting.first_dependent_end_ns, span.end_ns() + BoundOf(rank));
    }
    if (!votes_here) continue;
    if (meeting.voter < 0) {
      meeting.voter = index, meeting.voter_step = step;
    } else {
      const StepVotes::key_type choice(meeting.voter, meeting.voter_step - static_cast<int>(step));
      if (vote == votes.end() || vote->first != choice) vote = votes.try_emplace(choice).first;
      ++vote->second;
    }
  }
}

bool MatchTable::IsImpossible(const Timeline& timeline, const Chunk& chunk, const Meeting& meeting) {
  const int needed = chunk.has_source ? meeting.source : meeting.last;
  const int64_t start_ns = chunk.has_source ? meeting.source_start_ns : meeting.last_start_ns;
  return needed >= 0 && meeting.first_dependent_end_ns < start_ns - BoundOf(timeline.ranks[needed]);
}

void MatchTable::Finish(Timeline& timeline) {
  struct Tally {
    uint64_t matched = 0, impossible = 0, sizes_differ = 0;
    bool local_sequence = false;
  };
  std::vector<Tally> tallies(timeline.groups.size());
  for (const Shard& shard : shards_) {
    for (const Chunk& chunk : shard.chunks) {
      Tally& tally = tallies[chunk.group];
      tally.local_sequence |= chunk.local_sequence;
      for (const Meeting& meeting : chunk.meetings) {
        if (meeting.count < 2) continue;
        ++tally.matched;
        tally.sizes_differ += meeting.sizes_differ;
        tally.impossible += IsImpossible(timeline, chunk, meeting);
      }
    }
  }
  // Those spans were moved in time by the tool that wrote them, and hold the transfer alone.
  const bool times_are_real = !timeline.capture.parts.front().manifest.sampled_steps();
  uint64_t distrusted = 0, sizes_differ = 0;
  for (Tally& tally : tallies) {
    if (!times_are_real) tally.impossible = 0;
    const auto contradictions = static_cast<double>(tally.sizes_differ + tally.impossible);
    distrusted_.push_back(tally.local_sequence && timeline.options.correct_clocks &&
                          contradictions > kMostContradictions * static_cast<double>(tally.matched));
    if (distrusted_.back()) {
      ++distrusted;
      continue;
    }
    timeline.matched_operations += tally.matched - tally.sizes_differ;
    timeline.impossible_operations += tally.impossible;
    sizes_differ += tally.sizes_differ;
  }
  if (distrusted > 0) {
    timeline.warnings.push_back(absl::StrCat("On ", Plural(distrusted, "communicator"),
                                             " the ranks' operations could not be lined up, so their waits are "
                                             "unknown. The traces may begin at different steps."));
  }
  if (sizes_differ > 0) {
    timeline.warnings.push_back(
        absl::StrCat("Ranks disagree on the size of ", Plural(sizes_differ, "operation"), ", left unmatched."));
  }
  if (timeline.impossible_operations > 0) {
    timeline.warnings.push_back(absl::StrCat("In ", timeline.impossible_operations, " of ",
                                             Plural(timeline.matched_operations, "matched operation"),
                                             " a rank ends before one that it needs has started. The clocks are "
                                             "further apart than stated, and waits are not reliable."));
  }
}

const MatchTable::Meeting* MatchTable::Lookup(const MeetingKey& key, RecentChunks& recent) const {
  auto& [recent_key, chunk] = recent[key.channel % recent.size()];
  if (const ChunkKey wanted(key.channel, key.sequence / kChunk); chunk == nullptr || recent_key != wanted) {
    const auto& index = shards_[key.channel % shards_.size()].index;
    const auto found = index.find(recent_key = wanted);
    chunk = found != index.end() ? found->second : nullptr;
  }
  return chunk != nullptr ? &chunk->meetings[key.sequence % kChunk] : nullptr;
}

std::vector<Match> MatchTable::Find(const Timeline& timeline, int index, const Digest& digest) const {
  MeetingKeys keys(timeline, timeline.ranks[index]);
  RecentChunks recent{};
  std::vector<Match> matches;
  matches.reserve(digest.operations.size());
  for (const SpanOperation& operation : digest.operations) {
    const Span& span = digest.spans[operation.span];
    const MeetingKey* key = keys.Of(operation);
    Match& match = matches.emplace_back(Match{keys.group(), keys.peer()});
    if (key == nullptr || span.has(Span::kUnfinished) || distrusted_[key->group]) continue;
    const Meeting* meeting = Lookup(*key, recent);
    const Group& group = timeline.groups[key->group];
    const bool is_pair = IsPointToPoint(operation.function);
    const int size = is_pair ? 2 : group.size();
    if (meeting == nullptr || meeting->count < 2 || meeting->count > size || meeting->sizes_differ) continue;

    match.state = meeting->count == size && (is_pair || group.size_known) ? Match::kWhole : Match::kPartial;
    match.id = key->id();
    match.lead_ns = meeting->last_start_ns - meeting->second_start_ns;
    if (NeedsEveryRank(operation.function) || meeting->last_start_ns <= span.end_ns()) {
      match.needs_last = true;
      match.waited_for = meeting->last, match.all_started_ns = meeting->last_start_ns;
    } else if (meeting->source >= 0) {
      // It was over before the last rank came, so it did not need that one.
      match.waited_for = meeting->source, match.all_started_ns = meeting->source_start_ns;
    } else {
      match.waited_for = index, match.all_started_ns = span.start_ns;
    }
  }
  return matches;
}

}  // namespace ndtrace
