#include "daemon/import/numbering.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// One rank's calls of a series: those of one function on one communicator, or the transfers from one rank to another.
using CallList = std::vector<CommunicationCall*>;

constexpr int64_t kMaxShift = 4096;
constexpr int64_t kFewestPairs = 4;
// Old traces round to microseconds, a GPU's clock is mapped to the host's within a few more, and hosts' clocks drift.
constexpr int64_t kTimingSlackNs = 20 * kMicrosecond;
constexpr int64_t kNsPerDriftNs = 20'000;

bool SameSize(const CommunicationCall& a, const CommunicationCall& b) {
  return a.operation.bytes == b.operation.bytes || a.operation.function == pb::FUNCTION_ALL_TO_ALL;
}

// A root need not wait for the others.
bool IsRooted(int function) { return function == pb::FUNCTION_BROADCAST || function == pb::FUNCTION_REDUCE; }

// The shift at which the two lists end with the same operation.
int64_t ShiftOfEnds(const CallList& reference, const CallList& calls) {
  return std::ssize(reference) - std::ssize(calls);
}

enum class Fit { kNone, kWithOffset, kOnOneClock };

// Whether calls[i] can be one operation with reference[i + shift]: the sizes agree, and some offset between the two
// clocks makes every pair of kernels overlap.
Fit FitAt(const CallList& reference, const CallList& calls, int64_t shift) {
  int64_t least_ns = std::numeric_limits<int64_t>::min();
  int64_t most_ns = std::numeric_limits<int64_t>::max();
  int64_t first_ns = 0;
  for (int64_t i = std::max<int64_t>(0, -shift); i < std::ssize(calls) && i + shift < std::ssize(reference); ++i) {
    const CommunicationCall& a = *reference[i + shift];
    const CommunicationCall& b = *calls[i];
    const int function = a.operation.function;
    if (!SameSize(a, b) || (function != b.operation.function && !IsPointToPoint(function))) return Fit::kNone;
    if (!a.has_kernel() || !b.has_kernel() || IsRooted(function)) continue;
    if (first_ns == 0) first_ns = a.start_ns;
    const int64_t slack_ns = kTimingSlackNs + std::abs(a.end_ns - first_ns) / kNsPerDriftNs;
    least_ns = std::max(least_ns, a.start_ns - b.end_ns - slack_ns);
    most_ns = std::min(most_ns, a.end_ns - b.start_ns + slack_ns);
    if (least_ns > most_ns) return Fit::kNone;
  }
  return least_ns <= 0 && most_ns >= 0 ? Fit::kOnOneClock : Fit::kWithOffset;
}

// How far into `reference` the first of `calls` lies. Nothing if no shift fits, or several fit equally well.
std::optional<int64_t> FindShift(const CallList& reference, const CallList& calls, Fit required) {
  const Fit unshifted = FitAt(reference, calls, 0);
  if (unshifted == Fit::kOnOneClock) return 0;
  // The ranks stop profiling after the same step, so this shift is believed on however few calls.
  if (const int64_t shift = ShiftOfEnds(reference, calls); FitAt(reference, calls, shift) == Fit::kOnOneClock) {
    return shift;
  }
  const int64_t overlap = std::max<int64_t>(kFewestPairs, std::min(reference.size(), calls.size()) / 2);
  std::map<Fit, std::vector<int64_t>> shifts;
  if (std::min(std::ssize(reference), std::ssize(calls)) >= overlap) {
    const int64_t last = std::min(kMaxShift, std::ssize(reference) - overlap);
    for (int64_t shift = std::max(-kMaxShift, overlap - std::ssize(calls)); shift <= last; ++shift) {
      if (const Fit fit = FitAt(reference, calls, shift); fit >= required) shifts[fit].push_back(shift);
    }
  }
  if (unshifted >= required && (shifts[Fit::kOnOneClock].size() != 1 || reference.size() == calls.size())) return 0;
  for (const Fit fit : {Fit::kOnOneClock, Fit::kWithOffset}) {
    if (shifts[fit].size() == 1) return shifts[fit][0];
    if (!shifts[fit].empty()) break;
  }
  return std::nullopt;
}

// For calls that need not overlap: rooted collectives, and sends that a buffer takes. Whether they can be paired from
// their ends, in that the sizes agree and no receive ends before its send starts. Unless `ends_agree` is known of the
// traces, some pair must also overlap.
bool PairFromEnds(const CallList& reference, const CallList& calls, bool ends_agree) {
  for (auto a = reference.rbegin(), b = calls.rbegin(); a != reference.rend() && b != calls.rend(); ++a, ++b) {
    if (!SameSize(**a, **b)) return false;
    if (!(*a)->has_kernel() || !(*b)->has_kernel() || IsRooted((*a)->operation.function)) continue;
    const bool a_sends = (*a)->operation.function == pb::FUNCTION_SEND;
    const CommunicationCall &send = a_sends ? **a : **b, &receive = a_sends ? **b : **a;
    if (receive.end_ns + kTimingSlackNs < send.start_ns) return false;
    ends_agree |= receive.start_ns <= send.end_ns;
  }
  return ends_agree;
}

// An old trace names no process groups. The calls may all be on the one that holds every rank.
bool CouldBeOneGroup(const std::vector<CallList>& lists, size_t world_size) {
  const auto fits_the_world = [&](const CommunicationCall* call) {
    return !IsPointToPoint(call->operation.function) && (call->group_size == 0 || call->group_size == world_size);
  };
  return (lists.size() > 1 || world_size == 1) && std::ranges::all_of(lists, [&](const CallList& calls) {
           return calls.size() == lists[0].size() && std::ranges::all_of(calls, fits_the_world) &&
                  FitAt(lists[0], calls, 0) != Fit::kNone;
         });
}

void GroupUngroupedCalls(std::span<RankCalls* const> ranks, std::vector<std::string>& notes) {
  std::vector<CallList> lists;
  int world_size = 0;
  bool grouped = false;
  for (RankCalls* rank : ranks) {
    lists.emplace_back();
    for (CommunicationCall& call : rank->calls) {
      if (call.operation.communicator == 0) lists.back().push_back(&call);
    }
    grouped = grouped || lists.back().size() < rank->calls.size();
    world_size = std::max({world_size, rank->process.world_size(), rank->process.rank() + 1});
  }
  if (std::ranges::all_of(lists, &CallList::empty)) return;
  const bool world_is_known = ranks.size() > 1 || ranks[0]->process.has_world_size();
  const bool one_group = !grouped && world_is_known && CouldBeOneGroup(lists, world_size);
  std::vector<GlobalRank> world;
  for (int rank = 0; rank < world_size; ++rank) world.push_back(GlobalRank{rank});
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (lists[i].empty()) continue;
    // Otherwise each rank gets a communicator of unknown size that no other shares.
    const uint32_t id = one_group ? AddCommunicator(*ranks[i], "", "", world)
                                  : AddCommunicator(*ranks[i], absl::StrCat(ranks[i]->process.instance()), "", {});
    for (CommunicationCall* call : lists[i]) {
      call->operation.communicator = id;
      if (call->whole_buffer) call->operation.bytes = one_group ? call->operation.bytes / world_size : 0;
    }
  }
  if (one_group) {
    notes.emplace_back(
        "the traces name no process groups; their collectives agree in order, size and timing, so they are assumed to "
        "be on one group of all ranks");
  } else {
    notes.emplace_back(
        "the traces name no process group for some or all operations, and do not show that those are on one group of "
        "all ranks, so they are not matched across ranks; newer versions of PyTorch and NCCL record the groups");
  }
}

// Numbers the calls by the sequence numbers that the trace states, if it does so for all and none repeats on a rank.
bool NumberAsStated(const std::vector<CallList>& lists) {
  std::vector<int64_t> sequences;
  for (const CallList& calls : lists) {
    std::vector<int64_t> own;
    for (const CommunicationCall* call : calls) {
      if (!call->stated_sequence) return false;
      own.push_back(*call->stated_sequence);
    }
    std::ranges::sort(own);
    if (std::ranges::adjacent_find(own) != own.end()) return false;
    std::vector<int64_t> merged;
    std::ranges::set_union(sequences, own, std::back_inserter(merged));
    sequences = std::move(merged);
  }
  for (const CallList& calls : lists) {
    for (CommunicationCall* call : calls) {
      call->operation.sequence = std::ranges::lower_bound(sequences, *call->stated_sequence) - sequences.begin();
    }
  }
  return true;
}

void NumberFrom(const std::vector<CallList>& lists, const std::vector<int64_t>& shifts) {
  const int64_t least = *std::ranges::min_element(shifts);
  for (size_t i = 0; i < lists.size(); ++i) {
    uint64_t sequence = shifts[i] - least;
    for (CommunicationCall* call : lists[i]) {
      call->operation.sequence = sequence++;
      call->operation.flags |= pb::OPERATION_LOCAL_SEQUENCE;
    }
  }
}

// Whether the calls need not overlap in time, the communicator's hash, the function, the sender and the receiver.
using SeriesKey = std::tuple<bool, uint64_t, int, int, int>;

// Calls that must overlap come first. Sends and receives have the function 0.
std::map<SeriesKey, std::vector<CallList>> SplitIntoSeries(std::span<RankCalls* const> ranks) {
  std::map<SeriesKey, std::vector<CallList>> series;
  for (RankCalls* rank : ranks) {
    std::map<std::tuple<uint32_t, int, int>, CallList> own;
    for (CommunicationCall& call : rank->calls) {
      const Operation& op = call.operation;
      own[{op.communicator, op.function, IsPointToPoint(op.function) ? op.peer : 0}].push_back(&call);
    }
    for (auto& [key, calls] : own) {
      const auto [id, function, peer] = key;
      const pb::Communicator& communicator = rank->communicators[id - 1];
      SeriesKey shared(IsRooted(function), communicator.hash(), function, 0, 0);
      if (function == pb::FUNCTION_SEND) shared = {true, communicator.hash(), 0, communicator.rank(), peer};
      if (function == pb::FUNCTION_RECV) shared = {true, communicator.hash(), 0, peer, communicator.rank()};
      series[shared].push_back(std::move(calls));
    }
  }
  return series;
}

}  // namespace

std::vector<std::string> NumberCalls(std::span<RankCalls* const> ranks) {
  std::vector<std::string> notes;
  GroupUngroupedCalls(ranks, notes);
  bool starts_differ = false;
  uint64_t ending_alike = 0, ending_apart = 0;  // Of the lists whose timing shows where they lie.
  uint64_t lined_up = 0;
  uint64_t unpaired = 0;
  for (const auto& [key, lists] : SplitIntoSeries(ranks)) {
    if (NumberAsStated(lists)) {
      for (const CallList& calls : lists) {
        starts_differ = starts_differ || calls[0]->operation.sequence != lists[0][0]->operation.sequence;
        ++(calls.back()->operation.sequence == lists[0].back()->operation.sequence ? ending_alike : ending_apart);
      }
      continue;
    }
    const bool loose = std::get<0>(key), transfers = IsPointToPoint(lists[0][0]->operation.function);
    std::vector<int64_t> shifts(lists.size());
    for (size_t i = 1; i < lists.size(); ++i) {
      // A buffered send may end before its receive starts, so timing is consulted only if counts or starts differ, and
      // then the clocks have to agree. No later check could tell a receive from the one a step before.
      if (transfers && !starts_differ && lists[i].size() == lists[0].size()) continue;
      std::optional<int64_t> shift = FindShift(lists[0], lists[i], transfers ? Fit::kOnOneClock : Fit::kWithOffset);
      const int64_t of_ends = ShiftOfEnds(lists[0], lists[i]);
      if (!loose) {
        ++(shift == of_ends ? ending_alike : ending_apart);
      } else if ((!transfers || !shift) && ending_apart == 0 && PairFromEnds(lists[0], lists[i], ending_alike > 0)) {
        shift = of_ends;
      }
      shifts[i] = shift.value_or(transfers ? lists[0].size() : 0);
      if (!shift && transfers) unpaired += lists[0].size() + lists[i].size();
      if (shift.value_or(0) == 0) continue;
      lined_up += lists[i].size();
      starts_differ = true;
    }
    NumberFrom(lists, shifts);
  }
  if (lined_up > 0) {
    notes.push_back(absl::StrCat("the traces begin at different points of the job; ", Plural(lined_up, "operation"),
                                 " were lined up with other ranks' by their sizes and timing"));
  }
  if (unpaired > 0) {
    notes.push_back(absl::StrCat(unpaired, " sends and receives are not paired, since the traces of their two ends ",
                                 "cover different parts of the job; profile the same steps on every rank"));
  }
  return notes;
}

}  // namespace ndtrace
