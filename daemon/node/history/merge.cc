#include "daemon/node/history/merge.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/clock.h"
#include "base/limits.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr int64_t kOverlapSlackNs = 5 * kSecond;
// A scheduler's signal reaches all ranks within this time.
constexpr int64_t kOneKillNs = 2 * kSecond;
constexpr size_t kAttemptsTried = 64;

struct MergedAttempt {
  pb::JobRecord record;
  std::set<int> ranks;
  std::set<std::string> hosts;
  std::set<uint64_t> events;
  int lowest_rank = kMaxRanks + 1;
  int lowest_stepping_rank = kMaxRanks + 1;
  bool all_ended = true;
};

bool Belongs(const pb::JobRecord& part, const MergedAttempt& attempt) {
  const auto is_taken = [&](const pb::RankPlace& place) {
    return place.has_rank() && attempt.ranks.contains(place.rank());
  };
  return part.world_size() == attempt.record.world_size() && !attempt.hosts.contains(part.hosts(0)) &&
         part.condition().start_wall_ns() <= attempt.record.seen_wall_ns() + kOverlapSlackNs &&
         std::ranges::none_of(part.ranks(), is_taken);
}

void KeepEarlierEnd(const pb::RankEnd& end, pb::RankEnd& kept) {
  if (kept.wall_ns() == 0 || end.wall_ns() < kept.wall_ns()) kept = end;
}

// Parts come in order of their starts.
void Join(pb::JobRecord part, MergedAttempt& attempt) {
  pb::JobRecord& whole = attempt.record;
  if (attempt.hosts.empty()) {
    whole.set_name(part.name());
    whole.set_uid(part.uid());
    whole.set_world_size(part.world_size());
    whole.set_began_earlier(part.began_earlier());
    whole.mutable_condition()->set_start_wall_ns(part.condition().start_wall_ns());
  }
  attempt.hosts.insert(part.hosts(0));
  int lowest = kMaxRanks;
  for (pb::RankPlace& place : *part.mutable_ranks()) {
    place.set_host(part.hosts(0));
    if (place.has_rank()) lowest = std::min(lowest, *attempt.ranks.insert(place.rank()).first);
    whole.add_ranks()->Swap(&place);
  }
  if (lowest < attempt.lowest_rank) {
    attempt.lowest_rank = lowest;
    whole.set_attempt(part.attempt());
  }
  const pb::StepSeries& steps = part.steps();
  const bool has_steps =
      steps.steps_size() > 0 && steps.end_ms_size() == steps.steps_size() && steps.step_us_size() == steps.steps_size();
  if (has_steps && lowest < attempt.lowest_stepping_rank) {
    attempt.lowest_stepping_rank = lowest;
    const int64_t later_ns = part.condition().start_wall_ns() - whole.condition().start_wall_ns();
    (*whole.mutable_steps() = steps).set_end_ms(0, steps.end_ms(0) + later_ns / kMillisecond);
  }
  for (pb::Event& event : *part.mutable_events()) {
    if (attempt.events.insert(event.id()).second) whole.add_events()->Swap(&event);
  }
  whole.set_omitted_events(std::max(whole.omitted_events(), part.omitted_events()));
  if (part.has_first_exit()) KeepEarlierEnd(part.first_exit(), *whole.mutable_first_exit());
  if (part.has_first_death()) KeepEarlierEnd(part.first_death(), *whole.mutable_first_death());
  whole.set_seen_wall_ns(std::max(whole.seen_wall_ns(), part.seen_wall_ns()));
  whole.set_running(whole.running() || part.running());
  attempt.all_ended &= part.condition().end_wall_ns() != 0;
}

pb::JobRecord::Outcome OutcomeOf(const MergedAttempt& attempt) {
  const pb::JobRecord& record = attempt.record;
  if (record.running()) return pb::JobRecord::RUNNING;
  if (!record.has_first_death()) {
    return attempt.all_ended && record.missing_ranks().empty() ? pb::JobRecord::FINISHED : pb::JobRecord::UNKNOWN;
  }
  if (record.has_first_exit() || record.seen_wall_ns() - record.first_death().wall_ns() > kOneKillNs) {
    return pb::JobRecord::CRASHED;
  }
  return attempt.all_ended ? pb::JobRecord::KILLED : pb::JobRecord::UNKNOWN;
}

pb::JobRecord FinishAttempt(MergedAttempt attempt) {
  pb::JobRecord& record = attempt.record;
  record.mutable_hosts()->Assign(attempt.hosts.begin(), attempt.hosts.end());
  for (int rank = 0; rank < std::min<int64_t>(record.world_size(), kMaxRanks); ++rank) {
    if (!attempt.ranks.contains(rank)) record.add_missing_ranks(rank);
  }
  std::stable_sort(record.mutable_events()->pointer_begin(), record.mutable_events()->pointer_end(),
                   [](const pb::Event* a, const pb::Event* b) { return a->wall_ns() < b->wall_ns(); });
  // A host that was down may have missed a recovery, so this goes by the events.
  for (const pb::Event& event : record.events()) {
    if (event.kind() == pb::Event::STALL) *record.mutable_condition()->mutable_stall() = event;
    if (event.recovered() == pb::Event::STALL) record.mutable_condition()->clear_stall();
  }
  record.set_outcome(OutcomeOf(attempt));
  if (record.outcome() != pb::JobRecord::RUNNING && attempt.all_ended) {
    record.mutable_condition()->set_end_wall_ns(record.seen_wall_ns());
  }
  return std::move(record);
}

}  // namespace

std::vector<pb::JobRecord> MergeJobRecords(google::protobuf::RepeatedPtrField<pb::HostHistory>& hosts) {
  std::vector<pb::JobRecord> parts;
  for (pb::HostHistory& host : hosts) {
    for (pb::JobRecord& part : *host.mutable_jobs()) {
      part.clear_hosts();
      part.add_hosts(host.host());
      parts.push_back(std::move(part));
    }
    host.clear_jobs();
  }
  std::ranges::stable_sort(parts, {}, [](const pb::JobRecord& part) { return part.condition().start_wall_ns(); });
  std::vector<MergedAttempt> attempts;
  std::map<std::pair<uint32_t, std::string>, std::vector<size_t>> by_job;
  for (pb::JobRecord& part : parts) {
    std::vector<size_t>& known = by_job[{part.uid(), part.name()}];
    const auto last = known.rbegin() + std::min(known.size(), kAttemptsTried);
    const auto found = std::find_if(known.rbegin(), last, [&](size_t index) { return Belongs(part, attempts[index]); });
    const size_t index = found != last ? *found : known.emplace_back(attempts.size());
    if (index == attempts.size()) attempts.emplace_back();
    Join(std::move(part), attempts[index]);
  }
  std::vector<pb::JobRecord> merged;
  merged.reserve(attempts.size());
  for (MergedAttempt& attempt : attempts) merged.push_back(FinishAttempt(std::move(attempt)));
  return merged;
}

void ShiftWallTimes(const std::string& host, const std::function<int64_t(const std::string&)>& shift_ns,
                    pb::JobRecord& record) {
  const auto shifted = [&](int64_t wall_ns, const std::string& noted_on) {
    return wall_ns == 0
               ? 0
               : std::clamp<int64_t>(std::clamp<int64_t>(wall_ns, 1, kMaxTime) + shift_ns(noted_on), 1, kMaxTime);
  };
  pb::JobCondition& condition = *record.mutable_condition();
  condition.set_start_wall_ns(shifted(condition.start_wall_ns(), host));
  condition.set_end_wall_ns(shifted(condition.end_wall_ns(), host));
  record.set_seen_wall_ns(shifted(record.seen_wall_ns(), host));
  if (record.has_first_exit()) record.mutable_first_exit()->set_wall_ns(shifted(record.first_exit().wall_ns(), host));
  if (record.has_first_death())
    record.mutable_first_death()->set_wall_ns(shifted(record.first_death().wall_ns(), host));
  for (pb::Event& event : *record.mutable_events()) event.set_wall_ns(shifted(event.wall_ns(), event.host()));
}

}  // namespace ndtrace
