#include "daemon/node/history/straggler.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/statistics.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/node/history/events.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

constexpr double kSteadyShareOfSteps = 0.9;
// In a large communicator, this many peers stand for all, and a rank is a suspect if a third of them wait for it.
constexpr size_t kPeersCompared = 6;
constexpr size_t kWaitingOneIn = 3;
// Two hosts' clocks drift apart by less than one part in this.
constexpr int64_t kDriftOneIn = 5000;
constexpr size_t kMaxSuspects = 64;
constexpr uint32_t kMaxComparedSteps = 1024;

using RankPause = pb::RankEnqueues::Pause;
using ComparedRanks = std::vector<const TimedEnqueues*>;  // Ascending.
using CommunicatorMembers = std::map<uint64_t, ComparedRanks>;

int64_t PauseEnd(const TimedEnqueues& of, const RankPause& pause) {
  return of.taken_ns - std::clamp<int64_t>(pause.age_ns(), -kMaxDuration, kMaxDuration);
}

int64_t PauseStart(const TimedEnqueues& of, const RankPause& pause) {
  return PauseEnd(of, pause) - std::clamp<int64_t>(pause.length_ns(), 0, kMaxDuration);
}

// Ranks of one host have the same clock, however well that is known.
int64_t ClockErrorBetween(const TimedEnqueues& a, const TimedEnqueues& b, int64_t age_ns) {
  if (a.rank->place().host() == b.rank->place().host()) return 0;
  return a.error_ns + b.error_ns + std::clamp<int64_t>(age_ns, 0, kMaxDuration) / kDriftOneIn;
}

// How long `waiter` surely waits for `late` in the median step, or 0 unless it steadily does.
int64_t SteadyWaitNs(const TimedEnqueues& waiter, const TimedEnqueues& late, uint64_t communicator, int64_t step_ns) {
  std::vector<std::pair<int, int>> channels;
  for (int i = 0; i < waiter.rank->channels_size(); ++i) {
    for (int j = 0; waiter.rank->channels(i).communicator() == communicator && j < late.rank->channels_size(); ++j) {
      const pb::RankEnqueues::Channel& other = late.rank->channels(j);
      if (other.communicator() == communicator && other.function() == waiter.rank->channels(i).function()) {
        channels.emplace_back(i, j);
      }
    }
  }
  const auto is_ahead = [&](const RankPause& own, const RankPause& other) {
    return std::ranges::any_of(channels, [&](const auto& each) {
      return each.first < own.counts_size() && each.second < other.counts_size() && other.counts(each.second) != 0 &&
             own.counts(each.first) > other.counts(each.second);
    });
  };
  std::vector<int64_t> waits_ns(std::min(late.rank->steps(), kMaxComparedSteps));
  const auto& own_pauses = waiter.rank->pauses();
  for (const RankPause& pause : late.rank->pauses()) {
    const int64_t error_ns = ClockErrorBetween(waiter, late, pause.age_ns()), end_ns = PauseEnd(late, pause);
    // The waiter's pause that surely lasts until the other's ends. It may seem to end earlier by the clocks' error.
    const auto own = std::ranges::lower_bound(own_pauses, end_ns - error_ns, {},
                                              [&](const RankPause& each) { return PauseEnd(waiter, each); });
    if (pause.step() >= waits_ns.size() || own == own_pauses.end() || !is_ahead(*own, pause)) continue;
    // A host that goes on before the other has caught up was only running ahead of its GPU.
    const auto next = std::ranges::upper_bound(late.rank->pauses(), PauseEnd(waiter, *own) + error_ns, {},
                                               [&](const RankPause& each) { return PauseEnd(late, each); });
    if (next != late.rank->pauses().end() && is_ahead(*own, *next)) continue;
    const int64_t from_ns = std::max(PauseStart(waiter, *own) + error_ns, PauseStart(late, pause));
    waits_ns[pause.step()] += std::clamp<int64_t>(std::min(end_ns, PauseEnd(waiter, *own)) - from_ns, 0, kMaxDuration);
  }
  // The two ranks' first and last steps need not be the same ones.
  if (waits_ns.size() < 3) return 0;
  waits_ns = {waits_ns.begin() + 1, waits_ns.end() - 1};
  const auto is_long = [&](int64_t wait_ns) { return Share(wait_ns, step_ns) >= kLeastPauseShare; };
  return Share(std::ranges::count_if(waits_ns, is_long), waits_ns.size()) >= kSteadyShareOfSteps ? Median(waits_ns) : 0;
}

// Leaves out those whose members send to different ranks: a pipeline's stages come to them at different times.
CommunicatorMembers ComparableCommunicators(std::span<const TimedEnqueues> ranks) {
  CommunicatorMembers members;
  for (const TimedEnqueues& each : ranks) {
    for (const pb::RankEnqueues::Channel& channel : each.rank->channels()) {
      ComparedRanks& known = members[channel.communicator()];
      if (known.empty() || known.back() != &each) known.push_back(&each);
    }
  }
  std::erase_if(members, [](const auto& each) {
    const auto differs = [&](const auto* member) {
      return member->rank->partners() != each.second[0]->rank->partners();
    };
    return each.second.size() < 2 || std::ranges::any_of(each.second, differs);
  });
  return members;
}

struct Suspect {
  int64_t wait_ns = 0;
  // For the members of each communicator in which it is waited for: those that were compared and do not wait.
  std::map<const ComparedRanks*, ComparedRanks> others;
};
using Suspects = std::map<const TimedEnqueues*, Suspect>;

Suspects FindSuspects(const CommunicatorMembers& communicators, int64_t step_ns) {
  Suspects suspects;
  for (const auto& [communicator, members] : communicators) {
    const size_t peers = std::min(members.size() - 1, kPeersCompared);
    for (size_t place = 0; place < members.size(); ++place) {
      std::vector<int64_t> waits_ns;
      ComparedRanks others;
      for (size_t i = 0; i < peers; ++i) {
        const TimedEnqueues* peer = members[(place + 1 + i * (members.size() - 1) / peers) % members.size()];
        const int64_t wait_ns = SteadyWaitNs(*peer, *members[place], communicator, step_ns);
        wait_ns != 0 ? waits_ns.push_back(wait_ns) : others.push_back(peer);
      }
      if (waits_ns.size() * kWaitingOneIn < peers) continue;
      Suspect& suspect = suspects[members[place]];
      suspect.wait_ns = std::max(suspect.wait_ns, Median(waits_ns));
      suspect.others[&members] = std::move(others);
    }
  }
  return suspects;
}

// A rank that waits for another suspect passes that delay on to its other peers.
void ClearVictims(const CommunicatorMembers& communicators, int64_t step_ns, Suspects& suspects) {
  std::set<const TimedEnqueues*> victims;
  for (auto [communicator, members] : communicators) {
    std::erase_if(members, [&](const TimedEnqueues* member) { return !suspects.contains(member); });
    for (const TimedEnqueues* waiter : members) {
      for (const TimedEnqueues* late : members) {
        if (late != waiter && SteadyWaitNs(*waiter, *late, communicator, step_ns) != 0) victims.insert(waiter);
      }
    }
  }
  if (victims.size() == suspects.size()) return;
  for (const TimedEnqueues* victim : victims) suspects.erase(victim);
}

std::string NameSuspects(const Suspects& suspects) {
  std::vector<GlobalRank> ranks;
  for (const auto& [each, suspect] : suspects) ranks.push_back(GlobalRank{each->rank->place().rank()});
  std::ranges::sort(ranks);
  return NameRanks(ranks);
}

// Empty if the ranks can be compared.
std::string ReasonNotToCompare(std::span<const TimedEnqueues> ranks, uint32_t world_size, uint32_t fewest_steps) {
  std::set<int> numbers;
  for (const TimedEnqueues& each : ranks) {
    const pb::RankPlace& place = each.rank->place();
    const std::string name = place.has_rank() ? absl::StrCat("rank ", place.rank()) : "a process";
    if (!each.rank->problem().empty()) return absl::StrCat(name, " ", each.rank->problem());
    if (!place.has_rank() || place.rank() < 0 || place.rank() >= kMaxRanks) return "a process's rank is unknown";
    if (!numbers.insert(place.rank()).second) return "more than one process claims " + name;
    if (each.rank->steps() < fewest_steps) return absl::StrCat(name, " has shown fewer than ", fewest_steps, " steps");
    for (const auto& channel : each.rank->channels()) world_size = std::max(world_size, channel.size());
  }
  if (ranks.size() < world_size) return absl::StrCat("only ", ranks.size(), " of ", world_size, " ranks have ledgers");
  return ranks.size() < 2 ? "there are no ranks to compare" : "";
}

// A rank's own delay makes it late for all its sets of peers. One that it passes on, from a peer or from another stage
// of a pipeline, makes it late only for the others.
bool MayPassOnADelay(const TimedEnqueues* rank, const Suspects& suspects, const CommunicatorMembers& communicators,
                     size_t job_size) {
  std::set<ComparedRanks> waiting;  // Sets of peers that all wait, but for other suspects.
  for (const auto& [members, others] : suspects.at(rank).others) {
    if (std::ranges::all_of(others, [&](const auto* other) { return suspects.contains(other); }))
      waiting.insert(*members);
  }
  for (const auto& each : communicators) {
    const auto is_within = [&](const ComparedRanks& peers) { return std::ranges::includes(each.second, peers); };
    if (std::ranges::binary_search(each.second, rank) && std::ranges::none_of(waiting, is_within)) return true;
  }
  // Whom a rank waits for in a send or receive is not seen.
  return rank->rank->partners() != 0 &&
         (suspects.size() > 1 || (waiting.size() == 1 && waiting.begin()->size() < job_size));
}

pb::StragglerCheck Conclude(const Suspects& suspects, const CommunicatorMembers& communicators, size_t job_size,
                            int64_t step_ns) {
  const std::string& host = suspects.begin()->first->rank->place().host();
  pb::StragglerCheck check;
  for (const auto& [each, suspect] : suspects) {
    if (each->rank->place().host() != host || 2 * suspects.size() > job_size) {
      return StragglerCannotBeTold(absl::StrCat("peers steadily wait for each of ", NameSuspects(suspects)));
    }
    if (MayPassOnADelay(each, suspects, communicators, job_size)) {
      return StragglerCannotBeTold(absl::StrCat("some peers steadily wait for ", NameSuspects(suspects),
                                                ", but the delay may come from other ranks"));
    }
    check.set_late_ns(std::max(check.late_ns(), suspect.wait_ns));
    if (check.ranks_size() < kMaxCulprits) *check.add_ranks() = each->rank->place();
  }
  std::ranges::sort(*check.mutable_ranks(), {}, &pb::RankPlace::rank);
  check.set_result(pb::StragglerCheck::FOUND);
  check.set_summary(absl::StrCat("Peers steadily wait for ", NameSuspects(suspects), " on ", host, " to enqueue, for ",
                                 FormatDuration(check.late_ns()), " of a step of ", FormatDuration(step_ns),
                                 ". This is inferred from the ledgers; a recording tells why."));
  return check;
}

}  // namespace

pb::StragglerCheck StragglerCannotBeTold(const std::string& reason) {
  pb::StragglerCheck check;
  check.set_summary(absl::StrCat("Whether a rank is a straggler cannot be told: ", reason, "."));
  return check;
}

pb::StragglerCheck FindStraggler(std::span<const TimedEnqueues> ranks, uint32_t world_size, uint32_t fewest_steps) {
  if (const std::string reason = ReasonNotToCompare(ranks, world_size, fewest_steps); !reason.empty()) {
    return StragglerCannotBeTold(reason);
  }
  const CommunicatorMembers communicators = ComparableCommunicators(ranks);
  if (communicators.empty()) {
    return StragglerCannotBeTold("no ranks that do the same work share a collective, as in a plain pipeline");
  }
  int64_t step_ns = 0, error_ns = 0;
  for (const TimedEnqueues& each : ranks) {
    step_ns = std::max(step_ns, std::clamp<int64_t>(each.rank->step_ns(), 0, kMaxDuration));
    error_ns = std::max(error_ns, each.error_ns);
  }
  Suspects suspects = FindSuspects(communicators, step_ns);
  if (suspects.size() > kMaxSuspects) {
    return StragglerCannotBeTold(absl::StrCat("peers steadily wait for each of ", suspects.size(), " ranks"));
  }
  ClearVictims(communicators, step_ns, suspects);
  if (!suspects.empty()) return Conclude(suspects, communicators, ranks.size(), step_ns);
  if (Share(error_ns, step_ns) >= kLeastPauseShare) {
    return StragglerCannotBeTold("the hosts' clocks are known only to " + FormatDuration(error_ns));
  }
  pb::StragglerCheck check;
  check.set_result(pb::StragglerCheck::NONE);
  check.set_summary(
      "No rank is steadily last to enqueue. A slow GPU, link or pipeline stage, or an occasional delay, may show only "
      "in "
      "a recording.");
  return check;
}

absl::StatusOr<pb::HostEnqueues> DescribeEnqueues(const JobTable& jobs, const Caller& caller,
                                                  const pb::JobSelector& selector) {
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs, caller, selector));
  std::vector<TracedProcess> processes;
  {
    const LockedJob locked(*job);
    for (const auto& [instance, process] : locked->processes) {
      if (!process.ended() && process.ledger.operations > 0) processes.push_back(process);
    }
  }
  pb::HostEnqueues result;
  const HostTime now = jobs.now();
  result.set_now_ns(now);
  for (const TracedProcess& process : processes) {
    pb::RankPlace& place =
        *(*result.add_ranks() = process.data->DescribeEnqueues(process.OnOwnClock(now))).mutable_place();
    if (process.rank) place.set_rank(*process.rank);
    place.set_host(jobs.options().name);
    place.set_gpu(process.gpus);
  }
  return result;
}

}  // namespace ndtrace
