// Finds where a slow host spends the time that its peers do not, from the stacks sampled while its GPU waited for it.

#include "daemon/analysis/causes/stacks.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"

namespace ndtrace {
namespace {

// Each is a rank's whole digest of stacks to read.
constexpr size_t kMostRanksRead = 16;

// The time that GPUs waited for each stack, on the mean rank.
struct Waits {
  double At(uint32_t stack) const { return stack < ns.size() ? ns[stack] : 0; }

  std::vector<double> ns;    // By stack, with all that it calls. That of the empty stack is the whole.
  std::vector<size_t> seen;  // Likewise, how often it was seen, whether or not the GPU waited.
  double collecting_ns = 0;
  double loading_ns = 0;
  size_t samples = 0;
  bool has_stacks = false;
};

// An even choice of at most kMostRanksRead.
std::vector<int> SomeOf(std::vector<int> indices) {
  for (size_t i = 0; indices.size() > kMostRanksRead && i < kMostRanksRead; ++i)
    indices[i] = indices[i * indices.size() / kMostRanksRead];
  indices.resize(std::min(indices.size(), kMostRanksRead));
  return indices;
}

// The other ranks of the same pipeline stages or, if there are none, all others.
std::vector<int> PeersOf(const Timeline& timeline, const RankSet& slow) {
  const auto stage = [&](int index) { return timeline.mesh.Coordinate(timeline.ranks[index].rank, kPp); };
  absl::flat_hash_set<int> stages;
  for (const int index : slow.indices) stages.insert(stage(index));
  std::vector<int> others, alike;
  for (const Rank& rank : timeline.ranks) {
    if (std::ranges::binary_search(slow.indices, rank.index) || rank.digest.stack_blocks.empty()) continue;
    others.push_back(rank.index);
    if (stages.contains(stage(rank.index))) alike.push_back(rank.index);
  }
  return alike.empty() ? others : alike;
}

Waits WaitsOf(const Timeline& timeline, const std::vector<int>& indices, std::span<const int> steps,
              StackTable& table) {
  Waits waits;
  std::vector<bool> loads = {false};
  for (const int index : indices) {
    const Rank& rank = timeline.ranks[index];
    const Stacks stacks = rank.digest.ReadStacks();
    const std::vector<uint32_t> numbers = table.Merge(stacks.table.message()).value();
    waits.has_stacks |= !stacks.rows.empty();
    waits.ns.resize(table.size());
    waits.seen.resize(table.size());
    while (loads.size() < table.size())
      loads.push_back(loads[table.CallerOf(loads.size())] || table.Frame(loads.size()).loads_data());
    for (const StackSample& sample : stacks.rows) {
      if (sample.stack != 0) ++waits.seen[numbers[sample.stack]];
      if (sample.gpu_waited_ns == 0) continue;
      const JobTime time = timeline.ClockOf(rank)(ProcessTime{sample.time_ns});
      const auto step =
          std::ranges::upper_bound(steps, time, {}, [&](int each) { return timeline.steps[each].end_ns; });
      if (step == steps.end() || time < timeline.steps[*step].start_ns) continue;
      const double ns = static_cast<double>(sample.gpu_waited_ns) / indices.size();
      const uint32_t stack = numbers[sample.stack];
      waits.ns[stack] += ns;
      ++waits.samples;
      // The collector runs wherever memory happens to be allocated, also in a loader.
      if (sample.kind == pb::STACK_GARBAGE_COLLECTION) {
        waits.collecting_ns += ns;
      } else if (loads[stack]) {
        waits.loading_ns += ns;
      }
    }
  }
  for (uint32_t stack = waits.ns.size(); stack-- > 1;) {
    waits.ns[table.CallerOf(stack)] += waits.ns[stack];
    waits.seen[table.CallerOf(stack)] += waits.seen[stack];
  }
  return waits;
}

// Passes over the frames that the peers are nearly always in, such as the user's call of a trainer.
StackFrame CodeOf(uint32_t stack, const Waits& peers, const StackTable& table) {
  constexpr double kNearlyAlways = 0.9;
  const auto is_shared = [&](uint32_t each) {
    return each < peers.seen.size() && peers.seen[each] > kNearlyAlways * peers.seen[0];
  };
  std::vector<StackFrame> distinct;
  for (uint32_t each = stack; each != 0 && !is_shared(each); each = table.CallerOf(each))
    distinct.push_back(table.Frame(each));
  return MostTellingFrame(distinct.empty() ? table.Frames(stack) : distinct);
}

// Returns false if the ranks have no stacks.
bool ExplainSlowHost(const CauseInput& input, const RankSet& slow, Finding& finding) {
  // A delay that moves from rank to rank has no peers that are free of it.
  const bool wanders = finding.ranks.indices.empty();
  const std::span<const int> steps = input.StepsOf(finding);
  StackTable table;
  const Waits own = WaitsOf(input.timeline, SomeOf(slow.indices), steps, table);
  const Waits peers = wanders ? Waits() : WaitsOf(input.timeline, SomeOf(PeersOf(input.timeline, slow)), steps, table);
  const double least_ns = kThresholds.stack_share_of_excess * (own.At(0) - peers.At(0));
  if (own.samples < kThresholds.min_stack_samples || least_ns <= 0 || (!wanders && !peers.has_stacks))
    return own.has_stacks;

  const auto explains = [&](double own_ns, double peers_ns) {
    return own_ns - peers_ns > least_ns && own_ns >= kThresholds.stack_ratio * peers_ns;
  };
  // A frame comes after its callers, so the last that explains the delay is the innermost.
  uint32_t stack = own.ns.size() - 1;
  while (stack != 0 && !explains(own.At(stack), peers.At(stack))) --stack;
  finding.stack = table.Frames(stack);
  if (stack != 0) finding.code = CodeOf(stack, peers, table);
  if (!finding.cause.empty()) return true;
  if (explains(own.collecting_ns, peers.collecting_ns)) finding.cause = "garbage_collection";
  if (explains(own.loading_ns, peers.loading_ns)) finding.cause = "data_loading";
  return true;
}

}  // namespace

void AddCausesFromStacks(const CauseInput& input, Detections& found) {
  std::vector<int> without_stacks;
  for (Finding& finding : found.findings) {
    if (finding.kind != "slow_host" || finding.evidence.empty()) continue;
    const RankSet slow = finding.ranks.indices.empty() ? finding.evidence.front().ranks : finding.ranks;
    if (!ExplainSlowHost(input, slow, finding) && without_stacks.empty()) without_stacks = slow.indices;
  }
  if (without_stacks.empty()) return;
  const std::string& problem = input.timeline.ranks[without_stacks[0]].process().stacks_problem();
  found.not_checked.push_back(
      {"no_stacks", {input.timeline, without_stacks}, problem.empty() ? "" : " (" + problem + ")"});
}

}  // namespace ndtrace
