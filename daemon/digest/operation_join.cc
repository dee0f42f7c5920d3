// NCCL reports the operations of one kernel together, as a plan. A kernel finds its plan in one of these ways:
//
//   by id       The plan was reported right after the launch, on the same thread, and carries its correlation id.
//   by group    The plan was reported late. The launches and plans of one group call and communicator pair in order.
//   by node     The kernel's graph node goes back to a captured launch, which finds its plan by id or by group.
//   by replay   The graph was captured before the recording, but its replay reports as many plans as it has kernels.
//   by time     There are no launch callbacks: the plan belongs to the last launch on its thread.
//   by call     The plan is known from its calls alone, and no launch was seen in them: it belongs to the next launch.

#include "daemon/digest/operation_join.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "daemon/digest/call_plans.h"

namespace ndtrace {
namespace {

using Plan = std::vector<const Operation*>;
using GroupKey = std::pair<uint32_t, uint32_t>;  // Group call and communicator.

constexpr int kMaxCloneDepth = 16;
constexpr int kInGraph = pb::OPERATION_CAPTURED | pb::OPERATION_REPLAYED;

class Joiner {
 public:
  Joiner(const Ledger& ledger, const Definitions& definitions, Digest& digest)
      : definitions_(definitions), digest_(digest), operations_(PlanCalls(ledger, definitions, digest.head.device())) {
    absl::flat_hash_map<uint32_t, size_t> plan_of_id;
    for (const Operation& operation : operations_) {
      if ((operation.flags & pb::OPERATION_UNNUMBERED) && (operation.flags & kInGraph) &&
          IsPointToPoint(operation.function) && definitions.process().nccl().source() != pb::NCCL_SOURCE_CALLS) {
        unnumbered_in_graphs_.emplace(operation.communicator, operation.function, operation.peer);
      }
      const auto communicator = definitions.communicators().find(operation.communicator);
      if (communicator == definitions.communicators().end() || operation.function >= kFunctions.size()) continue;
      const auto [plan, is_new] = plan_of_id.try_emplace(operation.plan, plans_.size());
      if (is_new) plans_.emplace_back();
      plans_[plan->second].push_back(&operation);
    }
    for (const Plan& plan : plans_) {
      if (plan[0]->correlation != 0) {
        by_correlation_[plan[0]->correlation].push_back(&plan);
      } else if (plan[0]->flags & pb::OPERATION_FROM_CALL) {
        if ((plan[0]->flags & pb::OPERATION_CAPTURED) == 0) called_.push_back(&plan);
      } else {
        late_.push_back(&plan);
        late_by_group_[{plan[0]->group, plan[0]->communicator}].push_back(&plan);
      }
    }
    for (std::vector<const Plan*>* plans : {&late_, &called_})
      std::stable_sort(plans->begin(), plans->end(), [](auto a, auto b) { return TimeOf(a) < TimeOf(b); });
    for (const PlanLaunch& launch : ledger.plan_launches) {
      const GroupKey key(launch.group, launch.communicator);
      if (launch.communicator != 0 && !by_correlation_.contains(launch.correlation))
        late_launches_[launch.correlation] = {key, launch_counts_[key]++};
    }
    for (const GraphNode& node : ledger.graph_nodes) nodes_[node.node] = &node;
    for (const CallSite& site : ledger.call_sites) {
      // A group call with both a barrier and a scalar in it stays undecided.
      uint8_t& verdict = verdicts_[site.group];
      verdict |= site.barrier ? SpanOperation::kBarrier : SpanOperation::kNotBarrier;
    }
  }

  std::vector<std::pair<uint32_t, uint32_t>> Join(std::span<const KernelKey> kernels) {
    for (size_t first = 0, last = 0; first < kernels.size(); first = last) {
      // The kernels of one replay share a correlation id.
      while (last < kernels.size() && kernels[last].correlation == kernels[first].correlation) ++last;
      const std::span<const KernelKey> launched = kernels.subspan(first, last - first);
      size_t joined = 0;
      for (const KernelKey& kernel : launched)
        joined += kernel.graph_node != 0 ? JoinByNode(kernel) : JoinEager(kernel);
      if (launched[0].graph_node != 0) {
        if (joined == 0) JoinByReplay(launched);
        replay_ended_ns_ = std::max(replay_ended_ns_, digest_.spans[launched.back().span].start_ns);
      } else if (joined == 0) {
        waiting_.push_back(launched[0].span);
      }
    }
    JoinByTime();
    JoinByCall();
    std::stable_sort(digest_.operations.begin(), digest_.operations.end(),
                     [](const SpanOperation& a, const SpanOperation& b) { return a.span < b.span; });
    digest_.head.set_operations(digest_.operations.size());
    digest_.head.set_unattributed(kernels.size() - attributed_.size());
    return std::move(attributed_);
  }

 private:
  struct LateLaunch {
    GroupKey key;
    size_t place;
  };

  static int64_t TimeOf(const Plan* plan) { return (*plan)[0]->time_ns; }

  const Plan* ById(uint32_t correlation, int64_t near_ns) const {
    const auto found = by_correlation_.find(correlation);
    if (found == by_correlation_.end()) return nullptr;
    // There is more than one only once ids have wrapped.
    return *std::ranges::min_element(found->second, {}, [&](auto plan) { return std::abs(TimeOf(plan) - near_ns); });
  }

  // Plans repeat with each replay. If some were lost, the rest cannot be placed.
  const Plan* ByGroup(uint32_t correlation, size_t replay) const {
    const auto launch = late_launches_.find(correlation);
    if (launch == late_launches_.end()) return nullptr;
    const auto plans = late_by_group_.find(launch->second.key);
    const size_t launches = launch_counts_.at(launch->second.key);
    if (plans == late_by_group_.end() || plans->second.size() % launches != 0) return nullptr;
    const size_t index = replay * launches + launch->second.place;
    return index < plans->second.size() ? plans->second[index] : nullptr;
  }

  bool JoinEager(const KernelKey& kernel) {
    const Plan* plan = ById(kernel.correlation, digest_.spans[kernel.span].start_ns);
    if (plan == nullptr) plan = ByGroup(kernel.correlation, 0);
    if (plan != nullptr) Attach(kernel.span, *plan, 0, 0);
    return plan != nullptr;
  }

  bool JoinByNode(const KernelKey& kernel) {
    uint32_t captured_launch = 0;
    uint64_t id = kernel.graph_node;
    for (int depth = 0; depth < kMaxCloneDepth && captured_launch == 0; ++depth) {
      const auto node = nodes_.find(id);
      if (node == nodes_.end()) return false;
      captured_launch = node->second->correlation;
      id = node->second->original;
    }
    const size_t replay = replays_[captured_launch]++;
    const Plan* plan = ById(captured_launch, digest_.spans[kernel.span].start_ns);
    if (plan == nullptr) plan = ByGroup(captured_launch, replay);
    if (plan != nullptr) Attach(kernel.span, *plan, replay, 0);
    return plan != nullptr;
  }

  // A replay reports its plans after its launch and after the replay before it, and before its last kernel starts.
  // Group calls were numbered in the order of capture, as were the nodes. That pairs them only if the kernels ran in
  // that order.
  void JoinByReplay(std::span<const KernelKey> kernels) {
    const int64_t launch_ns = digest_.spans[kernels[0].span].launch_ns;
    if (launch_ns == 0 || digest_.spans[kernels.back().span].has(Span::kUnfinished)) return;
    std::vector<const Plan*> plans(
        std::ranges::upper_bound(late_, std::max(launch_ns, replay_ended_ns_), {}, TimeOf),
        std::ranges::upper_bound(
            late_, std::max({launch_ns, replay_ended_ns_, digest_.spans[kernels.back().span].start_ns}), {}, TimeOf));
    const bool calls_are_reported =
        definitions_.process().nccl_interface() >= 5 && definitions_.process().nccl().source() != pb::NCCL_SOURCE_CALLS;
    if (calls_are_reported)
      std::erase_if(plans, [](auto plan) { return !((*plan)[0]->flags & pb::OPERATION_REPLAYED); });
    if (plans.size() != kernels.size()) return;
    std::stable_sort(plans.begin(), plans.end(), [](auto a, auto b) { return (*a)[0]->group < (*b)[0]->group; });
    for (size_t i = 0; i < kernels.size(); ++i) {
      const Span& span = digest_.spans[kernels[i].span];
      const Operation& operation = *(*plans[i])[0];
      const bool sends = absl::StrContains(definitions_.name(span.name), "SendRecv");
      if (sends != IsPointToPoint(operation.function) || TimeOf(plans[i]) > span.start_ns) return;
      if (i == 0) continue;
      const Operation& before = *(*plans[i - 1])[0];
      const bool ordered =
          before.communicator == operation.communicator ||
          (calls_are_reported && before.group != operation.group && kernels[i - 1].graph_node < kernels[i].graph_node);
      if (!ordered || span.start_ns < digest_.spans[kernels[i - 1].span].end_ns()) return;
    }
    for (size_t i = 0; i < kernels.size(); ++i) Attach(kernels[i].span, *plans[i], 0, SpanOperation::kInferredKernel);
  }

  // A kernel takes a plan only if that is the only one on its thread before the thread's next communication kernel.
  void JoinByTime() {
    if (!by_correlation_.empty() || !late_launches_.empty()) return;
    absl::flat_hash_map<uint32_t, std::vector<const Plan*>> plans_by_thread;
    for (const Plan* plan : late_) plans_by_thread[(*plan)[0]->thread].push_back(plan);
    absl::flat_hash_map<uint32_t, int64_t> next_launch_ns;
    const std::vector<uint32_t> latest_first(waiting_.rbegin(), waiting_.rend());
    waiting_.clear();
    for (const uint32_t index : latest_first) {
      const Span& span = digest_.spans[index];
      const std::vector<const Plan*>& plans = plans_by_thread[span.thread];
      const auto next = next_launch_ns.find(span.thread);
      const auto first = std::ranges::lower_bound(plans, span.launch_ns, {}, TimeOf);
      const bool is_last = next == next_launch_ns.end();
      const auto end = is_last ? plans.end() : std::ranges::lower_bound(plans, next->second, {}, TimeOf);
      // Plans go on after the last kernel that was recorded.
      if (span.launch_ns != 0 && (end - first == 1 || (is_last && first != end))) {
        Attach(index, **first, 0, SpanOperation::kInferredKernel);
      } else {
        waiting_.push_back(index);
      }
      next_launch_ns[span.thread] = span.launch_ns;
    }
  }

  // A kernel takes a plan only if that was the only one called since the launch of the kernel before, and no other
  // kernel was launched before the next was called.
  void JoinByCall() {
    const auto launch_ns = [&](uint32_t index) { return digest_.spans[index].launch_ns; };
    std::erase_if(waiting_, [&](uint32_t index) { return launch_ns(index) == 0; });
    std::ranges::sort(waiting_, {}, launch_ns);
    const auto called_by = [&](size_t i) {
      return std::ranges::upper_bound(called_, launch_ns(waiting_[i]), {}, TimeOf);
    };
    for (size_t i = 0; i < waiting_.size(); ++i) {
      const auto end = called_by(i);
      // Calls are recorded from before the first kernel.
      const bool one_call = i == 0 ? end != called_.begin() : end - called_by(i - 1) == 1;
      if (one_call && (i + 1 == waiting_.size() || called_by(i + 1) != end))
        Attach(waiting_[i], *end[-1], 0, SpanOperation::kInferredKernel);
    }
  }

  void Attach(uint32_t index, const Plan& plan, size_t replay, uint8_t flags) {
    attributed_.emplace_back(index, plan[0]->group);
    Span& span = digest_.spans[index];
    for (const Operation* operation : plan) {
      SpanOperation& joined = digest_.operations.emplace_back(SpanOperation{
          operation->sequence, operation->bytes, index, operation->communicator, SpanOperation::kPlain, operation->peer,
          operation->function, operation->element_bytes, operation->algorithm, operation->protocol, flags});
      if ((operation->flags & pb::OPERATION_UNNUMBERED) ||
          (span.has(Span::kInGraph) &&
           unnumbered_in_graphs_.contains({operation->communicator, operation->function, operation->peer}))) {
        joined.lane = SpanOperation::kUnnumbered;
      } else if (span.has(Span::kInGraph)) {
        NumberReplay(*operation, replay, /*seen_captured=*/flags == 0, joined);
      } else if (operation->flags & pb::OPERATION_CALL_ONLY) {
        joined.lane = SpanOperation::kCallOnly;
      }
      if (operation->flags & pb::OPERATION_LOCAL_SEQUENCE) joined.flags |= SpanOperation::kLocalSequence;
      // With nonblocking communicators the launch is on a thread of NCCL's.
      if (operation->flags & pb::OPERATION_AUTOGRAD) span.flags |= Span::kAutograd;
      if (operation->function != pb::FUNCTION_ALL_REDUCE || operation->bytes != operation->element_bytes) continue;
      const auto verdict = verdicts_.find(operation->group);
      if (verdict != verdicts_.end() && verdict->second != (SpanOperation::kBarrier | SpanOperation::kNotBarrier)) {
        joined.flags |= verdict->second;
      }
    }
  }

  // A collective goes by its place among the captured ones where the replays could be counted, since the ranks of one
  // communicator need not all report theirs.
  static void NumberReplay(const Operation& operation, size_t replay, bool seen_captured, SpanOperation& joined) {
    if (seen_captured && (operation.graph_place != 0 || (operation.flags & pb::OPERATION_CAPTURED))) {
      joined.lane =
          SpanOperation::kFirstCaptured + (operation.graph_place != 0 ? operation.graph_place : operation.sequence);
      joined.sequence = replay;
    } else if (operation.flags & pb::OPERATION_REPLAYED) {
      joined.lane = SpanOperation::kReplayed;
    } else {
      joined.lane = SpanOperation::kUnnumbered;
    }
  }

  const Definitions& definitions_;
  Digest& digest_;
  const std::vector<Operation> operations_;
  std::vector<Plan> plans_;
  absl::flat_hash_map<uint32_t, std::vector<const Plan*>> by_correlation_;
  std::vector<const Plan*> late_;                                                     // By time.
  std::vector<const Plan*> called_;                                                   // By time.
  absl::flat_hash_set<std::tuple<uint32_t, uint8_t, int32_t>> unnumbered_in_graphs_;  // Communicator, function, peer.
  absl::flat_hash_map<GroupKey, std::vector<const Plan*>> late_by_group_;
  absl::flat_hash_map<uint32_t, LateLaunch> late_launches_;  // By correlation.
  absl::flat_hash_map<GroupKey, size_t> launch_counts_;
  absl::flat_hash_map<uint64_t, const GraphNode*> nodes_;
  absl::flat_hash_map<uint32_t, size_t> replays_;    // By captured launch.
  absl::flat_hash_map<uint32_t, uint8_t> verdicts_;  // By group call.
  std::vector<uint32_t> waiting_;                    // Eager spans with no plan yet.
  int64_t replay_ended_ns_ = 0;
  std::vector<std::pair<uint32_t, uint32_t>> attributed_;
};

}  // namespace

std::vector<std::pair<uint32_t, uint32_t>> JoinOperations(const Ledger& ledger, const Definitions& definitions,
                                                          std::span<const KernelKey> kernels, Digest& digest) {
  digest.head.set_operations_without_kernel(std::ranges::count_if(
      ledger.operations, [](const Operation& row) { return (row.flags & pb::OPERATION_WITHOUT_KERNEL) != 0; }));
  return Joiner(ledger, definitions, digest).Join(kernels);
}

}  // namespace ndtrace
