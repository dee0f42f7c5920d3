#include "daemon/import/communicators.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

struct CommunicatorMember {
  RankCalls* rank;
  pb::Communicator* communicator;
};

// By hash, and each in the order of `ranks`.
std::map<uint64_t, std::vector<CommunicatorMember>> UnlistedCommunicators(std::span<RankCalls* const> ranks) {
  std::map<uint64_t, std::vector<CommunicatorMember>> members;
  for (RankCalls* rank : ranks) {
    for (pb::Communicator& each : rank->communicators) {
      if (each.members().empty()) members[each.hash()].push_back({rank, &each});
    }
  }
  return members;
}

bool RanksAreSettled(std::span<RankCalls* const> ranks) {
  std::map<int, int> pids;
  return std::ranges::all_of(ranks, [&](const RankCalls* rank) {
    const pb::Process& process = rank->process;
    return process.has_rank() && pids.try_emplace(process.rank(), process.pid()).first->second == process.pid();
  });
}

// Fills the places that are not stated in order of global rank, which is how PyTorch and XLA make their groups.
// Returns how many ranks were placed, or 0 if all places were stated.
size_t FillPlaces(std::vector<CommunicatorMember>& members) {
  std::ranges::stable_sort(members, {}, [](const CommunicatorMember& each) { return each.rank->process.rank(); });
  std::set<int> taken;
  int size = 0;
  for (const CommunicatorMember& member : members) {
    if (member.communicator->size() > 0) taken.insert(member.communicator->rank());
    size = std::max(size, member.communicator->size());
  }
  std::map<int, int> places;  // By global rank.
  int next = 0;
  for (const auto& [rank, communicator] : members) {
    if (communicator->size() > 0) continue;
    while (taken.contains(next)) ++next;
    const auto [place, is_new] = places.try_emplace(rank->process.rank(), next);
    if (is_new) ++next;
    communicator->set_rank(place->second);
    communicator->set_size(size);
  }
  return places.empty() ? 0 : places.size() + taken.size();
}

}  // namespace

void TakeRanksFromCommunicators(std::span<RankCalls* const> ranks) {
  if (RanksAreSettled(ranks)) return;
  std::vector<CommunicatorMember> widest;
  for (const auto& [hash, members] : UnlistedCommunicators(ranks)) {
    const int size = members[0].communicator->size();
    const auto agrees = [&](const CommunicatorMember& each) { return each.communicator->size() == size; };
    const int widest_size = widest.empty() ? 0 : widest[0].communicator->size();
    if (members.size() == ranks.size() && size > widest_size && std::ranges::all_of(members, agrees)) widest = members;
  }
  for (const auto& [rank, communicator] : widest) {
    rank->process.set_rank(communicator->rank());
    rank->process.set_world_size(communicator->size());
  }
}

std::vector<std::string> CompleteCommunicators(std::span<RankCalls* const> ranks) {
  CountedNotes counted;
  for (RankCalls* rank : ranks) {
    if (rank->add_calls) std::exchange(rank->add_calls, nullptr)(*rank, ranks.size(), counted);
  }
  absl::flat_hash_map<uint64_t, int> found;  // By hash: the number of members, where their places were assumed.
  for (auto& [hash, members] : UnlistedCommunicators(ranks)) {
    if (const size_t count = FillPlaces(members); count > 0) found[hash] = count;
  }
  const auto for_each_call = [&](const auto& visit) {
    for (RankCalls* rank : ranks) {
      for (CommunicationCall& call : rank->calls) {
        const uint32_t id = call.operation.communicator;
        if (id != 0 && rank->communicators[id - 1].members().empty())
          visit(call.operation, rank->communicators[id - 1]);
      }
    }
  };
  // Where members are missing, the assumed places would pair the wrong ranks.
  std::set<uint64_t> partial;
  for_each_call([&](const Operation& operation, const pb::Communicator& communicator) {
    const auto count = found.find(communicator.hash());
    if (count != found.end() && std::max(operation.peer + 1, communicator.size()) > count->second) {
      partial.insert(communicator.hash());
    }
  });
  for_each_call([&](Operation& operation, const pb::Communicator& communicator) {
    const bool is_partial = partial.contains(communicator.hash());
    if (is_partial && operation.peer >= 0) {
      ++counted["operation(s) have no peer or root, since ranks of their communicator are missing"];
      operation.peer = -1;
    }
    if (operation.function != pb::FUNCTION_ALL_TO_ALL) return;
    // NCCL states what goes to each peer.
    operation.bytes *= communicator.size() > 0 || is_partial ? communicator.size() : found[communicator.hash()];
  });
  if (!found.empty()) {
    counted
        ["communicator(s) were made before the trace began, and are assumed to hold the imported ranks that use "
         "them, in order"] = found.size();
  }
  std::vector<std::string> notes;
  for (const auto& [text, count] : counted) notes.push_back(absl::StrCat(count, " ", text));
  return notes;
}

pb::Function CollectiveInName(std::string_view name) {
  constexpr std::pair<std::string_view, pb::Function> kParts[] = {
      {"AllReduce", pb::FUNCTION_ALL_REDUCE},         {"AllGather", pb::FUNCTION_ALL_GATHER},
      {"ReduceScatter", pb::FUNCTION_REDUCE_SCATTER}, {"AlltoAll", pb::FUNCTION_ALL_TO_ALL},
      {"Broadcast", pb::FUNCTION_BROADCAST},          {"Reduce", pb::FUNCTION_REDUCE}};
  if (!name.starts_with("nccl")) return pb::FUNCTION_UNKNOWN;
  for (const auto& [part, function] : kParts) {
    if (name.find(part) != std::string_view::npos) return function;
  }
  return pb::FUNCTION_UNKNOWN;
}

}  // namespace ndtrace
