#include "daemon/timeline/mesh/group_uses.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace ndtrace {
namespace {

// What happens in at least this share of the steps counts as happening in every step.
constexpr double kEveryStep = 0.5;
// Experts and sequence shards exchange tokens several times in each layer; embedding tables only a few times a step.
constexpr double kFewestLayerExchanges = 8;

int StrideOf(const Group& group) {
  int stride = 0, last = -1;
  for (int place = 0; place < group.size(); ++place) {
    if (group.members[place] < 0) continue;
    if (last >= 0) {
      const int distance = std::abs(group.members[place] - group.members[last]);
      if (distance % (place - last) != 0 || (stride != 0 && distance != stride * (place - last))) return 0;
      stride = distance / (place - last);
    }
    last = place;
  }
  return stride;
}

// As in "mesh_dp_shard" or "TENSOR_MODEL_PARALLEL_GROUP".
GroupUse::Kind KindOfName(const std::string& name) {
  const std::set<std::string> words = absl::StrSplit(absl::AsciiStrToLower(name), absl::ByAnyChar("_-:. /"));
  const auto has = [&](std::initializer_list<const char*> any) {
    return std::ranges::any_of(any, [&](const char* word) { return words.contains(word); });
  };
  const bool tensor = has({"tp", "tensor"}), expert = has({"ep", "expert"}), context = has({"cp", "context"});
  if (has({"and", "pp", "pipeline"})) return GroupUse::kNone;
  if (has({"dp", "data", "fsdp", "efsdp"})) return tensor ? GroupUse::kNone : GroupUse::kData;
  if (tensor + expert + context != 1) return GroupUse::kNone;
  return tensor ? GroupUse::kTensor : expert ? GroupUse::kExpert : GroupUse::kContext;
}

GroupUse UseByTraffic(const GroupTraffic& sum, int ranks_seen) {
  GroupUse use{.pipeline = sum.stage_transfers >= kEveryStep,
               .gathers = sum.forward_gathers >= kEveryStep * ranks_seen};
  const auto holds = [&](double total, double least, GroupUse::Kind kind, const char* what) {
    if (use.kind != GroupUse::kNone || total < least * ranks_seen) return;
    use.kind = kind;
    use.reason = absl::StrFormat("%.3g %s", total / ranks_seen, what);
  };
  holds(sum.forward_reductions, 2 - kEveryStep, GroupUse::kTensor, "large reductions a step before any backward work");
  holds(sum.spread_reductions, 2, GroupUse::kTensor, "large reductions that interrupt compute all through a step");
  holds(sum.uneven_all_to_alls, kFewestLayerExchanges / 4, GroupUse::kExpert, "uneven all-to-alls a step");
  holds(sum.padded_all_to_alls, kFewestLayerExchanges / 4, GroupUse::kExpert,
        "all-to-alls a step, with compute between each two");
  holds(sum.attention_all_to_alls, kFewestLayerExchanges / 2, GroupUse::kContext,
        "all-to-alls a step, three before each attention and one after");
  holds(sum.backward_reductions, kEveryStep, GroupUse::kData, "large reductions a step, in or after backward work");
  holds(sum.bunched_reductions, kEveryStep, GroupUse::kData, "large reductions in one part of each step");
  holds(sum.all_to_alls, kFewestLayerExchanges, GroupUse::kEvenAllToAll, "even all-to-alls a step");
  holds(use.pipeline ? 0 : sum.exchanges, 2, GroupUse::kContext, "exchanges with neighbours a step");
  holds(sum.unclear_reductions, kEveryStep, GroupUse::kUnclear, "large reductions a step, of activations or gradients");
  use.unexplained =
      use.kind == GroupUse::kUnclear ||
      (use.kind == GroupUse::kNone && !use.pipeline &&
       sum.exchanges + sum.unclear_exchanges + sum.all_to_alls + sum.forward_gathers + sum.backward_gathers > 0);
  return use;
}

}  // namespace

std::vector<GroupUse> FindGroupUses(const RecordedJob& job, std::span<const RankTraffic> traffic) {
  std::vector<GroupTraffic> sums(job.groups.size());
  std::vector<int> ranks_seen(job.groups.size());
  for (const RankTraffic& rank : traffic) {
    for (const auto& [group, counts] : rank.groups) {
      sums[group] += counts;
      ++ranks_seen[group];
    }
  }
  std::vector<GroupUse> uses;
  for (size_t index = 0; index < job.groups.size(); ++index) {
    const Group& group = job.groups[index];
    GroupUse& use = uses.emplace_back();
    if (group.size() < 2) continue;
    use = UseByTraffic(sums[index], std::max(ranks_seen[index], 1));
    use.stride = StrideOf(group);
    if (const GroupUse::Kind kind = KindOfName(group.name); kind != GroupUse::kNone) {
      use.kind = kind;
      use.named = true;
      use.unexplained = false;
      use.reason = "the name '" + group.name + "'";
    }
  }
  return uses;
}

}  // namespace ndtrace
