#include "daemon/import/peers.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

enum class PeerNumbers { kGlobal, kWithinGroup };

// -1 if the communicator has no such member.
int PeerInGroup(const pb::Communicator& communicator, int64_t stated, PeerNumbers numbers) {
  const auto& members = communicator.members();
  const int64_t peer =
      numbers == PeerNumbers::kGlobal ? std::find(members.begin(), members.end(), stated) - members.begin() : stated;
  return peer >= 0 && peer < members.size() ? static_cast<int>(peer) : -1;
}

void ForEachStatedPeer(std::span<RankCalls* const> ranks, const auto& visit) {
  for (RankCalls* rank : ranks) {
    for (CommunicationCall& call : rank->calls) {
      const uint32_t id = call.operation.communicator;
      if (call.stated_peer && id != 0) visit(call, rank->communicators[id - 1]);
    }
  }
}

// What speaks against a reading, the weightiest first.
struct Objections {
  uint64_t outside_group = 0;
  uint64_t unanswered = 0;  // Pairs of traced ranks between which there are only sends, or only receives.
  uint64_t to_itself = 0;
  uint64_t against_other_field = 0;

  auto operator<=>(const Objections&) const = default;
};

Objections ObjectionsTo(std::span<RankCalls* const> ranks, PeerNumbers numbers) {
  std::set<int> traced;
  for (const RankCalls* rank : ranks) traced.insert(rank->process.rank());
  Objections objections;
  std::map<std::tuple<uint64_t, int, int>, std::set<int>> functions;  // By communicator, sender and receiver.
  ForEachStatedPeer(ranks, [&](const CommunicationCall& call, const pb::Communicator& communicator) {
    const int own = communicator.rank(), peer = PeerInGroup(communicator, *call.stated_peer, numbers);
    const Operation& operation = call.operation;
    objections.outside_group += peer < 0;
    objections.to_itself += peer == own;
    objections.against_other_field += operation.peer >= 0 && operation.peer != own && operation.peer != peer;
    if (peer < 0 || !traced.contains(communicator.members(peer))) return;
    const bool sends = operation.function == pb::FUNCTION_SEND;
    functions[{communicator.hash(), sends ? own : peer, sends ? peer : own}].insert(operation.function);
  });
  objections.unanswered = std::ranges::count_if(functions, [](const auto& pair) { return pair.second.size() == 1; });
  return objections;
}

}  // namespace

std::vector<std::string> ResolvePeers(std::span<RankCalls* const> ranks) {
  using enum PeerNumbers;
  const Objections global = ObjectionsTo(ranks, kGlobal), within_group = ObjectionsTo(ranks, kWithinGroup);
  uint64_t differing = 0, outside = 0;
  ForEachStatedPeer(ranks, [&](CommunicationCall& call, const pb::Communicator& communicator) {
    const int as_global = PeerInGroup(communicator, *call.stated_peer, kGlobal);
    const int as_local = PeerInGroup(communicator, *call.stated_peer, kWithinGroup);
    call.operation.peer = within_group < global ? as_local : as_global;
    differing += as_global != as_local;
    outside += call.operation.peer < 0;
  });
  std::vector<std::string> notes;
  if (differing > 0 && global == within_group) {
    notes.push_back(absl::StrCat("the peers of ", differing,
                                 " sends and receives could be global ranks or ranks within their process groups, and "
                                 "were taken as global; import the traces of all ranks"));
  }
  if (outside > 0) {
    notes.push_back(absl::StrCat(outside, " sends and receives name a peer that is not in their process group"));
  }
  return notes;
}

}  // namespace ndtrace
