#include "daemon/digest/call_plans.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace ndtrace {
namespace {

// From here on NCCL launches a group's communicators in the order of their hashes, and not in that of their calls.
constexpr int kFirstToSortCommunicators = 22600;

auto KeyOfCall(const Operation& operation) {
  return std::tuple(operation.group, operation.communicator, operation.function, operation.peer, operation.bytes);
}

class CallPlanner {
 public:
  CallPlanner(const Ledger& ledger, const Definitions& definitions, uint32_t device)
      : definitions_(definitions), device_(device) {
    for (const Operation& operation : ledger.operations) {
      if (operation.flags & pb::OPERATION_FROM_CALL) calls_.push_back({&operation});
    }
    std::stable_sort(calls_.begin(), calls_.end(),
                     [](const Call& a, const Call& b) { return KeyOfCall(*a.row) < KeyOfCall(*b.row); });
    for (const Operation& operation : ledger.operations) {
      if (operation.flags & pb::OPERATION_WITHOUT_KERNEL) {
        groups_without_kernel_.insert(operation.group);
      } else if ((operation.flags & pb::OPERATION_FROM_CALL) == 0) {
        AddPlanned(operation);
      }
    }
    std::erase_if(calls_, [](const Call& call) { return call.planned; });
    if (!calls_.empty()) PlanOtherCalls(ledger.plan_launches);
  }

  std::vector<Operation> Take() { return std::move(rows_); }

 private:
  struct Call {
    const Operation* row;
    bool planned = false;
    uint32_t repeats = 0;  // Kept in the first of equal calls.
  };
  using Calls = std::vector<const Operation*>;
  struct Group {
    std::vector<Calls> plans;  // One a communicator, in the order of their first calls.
    std::vector<PlanLaunch> free_launches;
    std::vector<const Operation*> reported;  // The first row of each plan that NCCL reported.
  };

  void AddPlanned(Operation operation) {
    const auto key = KeyOfCall(operation);
    const auto first = std::ranges::lower_bound(calls_, key, {}, [](const Call& call) { return KeyOfCall(*call.row); });
    Call* call = nullptr;
    if (first != calls_.end() && KeyOfCall(*first->row) == key && first->repeats < calls_.end() - first &&
        KeyOfCall(*first[first->repeats].row) == key) {
      call = &first[first->repeats++];
      call->planned = true;
    }
    if ((operation.flags & pb::OPERATION_REPEATED) && call == nullptr) {
      operation.flags |= pb::OPERATION_UNNUMBERED;  // It was called just before the recording, or its row was lost.
    } else if (operation.flags & pb::OPERATION_REPEATED) {
      operation.flags = call->row->flags & ~pb::OPERATION_FROM_CALL;
      operation.sequence = call->row->sequence;
      operation.graph_place = call->row->graph_place;
    }
    rows_.push_back(operation);
  }

  void PlanOtherCalls(std::span<const PlanLaunch> launches) {
    // The ledger's order is that of the calls.
    std::ranges::sort(calls_, {}, &Call::row);
    absl::flat_hash_map<uint32_t, Group> groups;
    absl::flat_hash_map<std::pair<uint32_t, uint32_t>, size_t> places;
    std::vector<uint32_t> order;
    for (const Call& call : calls_) {
      std::vector<Calls>& plans = groups[call.row->group].plans;
      if (plans.empty()) order.push_back(call.row->group);
      const auto [place, is_new] = places.try_emplace({call.row->group, call.row->communicator}, plans.size());
      if (is_new) plans.emplace_back();
      plans[place->second].push_back(call.row);
    }
    const std::vector<Operation> reported = rows_;
    absl::flat_hash_set<uint32_t> claimed, seen_plans;
    for (const Operation& row : reported) {
      claimed.insert(row.correlation);
      const auto group = groups.find(row.group);
      if (group != groups.end() && seen_plans.insert(row.plan).second) group->second.reported.push_back(&row);
    }
    for (const PlanLaunch& launch : launches) {
      const auto group = groups.find(launch.group);
      if (group == groups.end() || claimed.contains(launch.correlation)) continue;
      // One that names its communicator is for a plan that NCCL reports late, if there is such a plan.
      const bool is_late = std::ranges::any_of(group->second.reported, [&](const Operation* row) {
        return row->correlation == 0 && row->communicator == launch.communicator;
      });
      if (!is_late) group->second.free_launches.push_back(launch);
    }
    for (const uint32_t number : order) PlanGroup(groups[number], groups_without_kernel_.contains(number));
  }

  bool IsOnThisGpu(const Calls& plan) const {
    const auto found = definitions_.communicators().find(plan[0]->communicator);
    return found != definitions_.communicators().end() &&
           (!found->second.has_device() || found->second.device() == device_);
  }

  void PlanGroup(const Group& group, bool has_work_without_kernel) {
    const std::vector<PlanLaunch>& launches = group.free_launches;
    const size_t here = std::ranges::count_if(group.plans, [&](const Calls& plan) { return IsOnThisGpu(plan); });
    const int version = definitions_.process().nccl().version();
    for (size_t i = 0; i < group.plans.size() && !has_work_without_kernel; ++i) {
      const Calls& plan = group.plans[i];
      if (!IsOnThisGpu(plan)) continue;
      if (launches.empty()) {
        PlanWithoutLaunch(plan, group);
      } else if (launches.size() != group.plans.size()) {
        continue;
      } else if (here == 1) {
        // Only one of these launches has a kernel on this GPU.
        for (const PlanLaunch& launch : launches) AddPlan(plan, launch.correlation, NewPlan());
      } else if (here == group.plans.size() && version > 0 && version < kFirstToSortCommunicators) {
        AddPlan(plan, launches[i].correlation, NewPlan());
      }
    }
  }

  void PlanWithoutLaunch(const Calls& plan, const Group& group) {
    const auto is_broadcast = [](const Operation* row) { return row->function == pb::FUNCTION_BROADCAST; };
    if (group.reported.empty()) {
      AddPlan(plan, 0, NewPlan());
    } else if (const Operation& only = *group.reported[0];
               group.reported.size() == 1 && only.communicator == plan[0]->communicator && only.correlation != 0 &&
               std::ranges::all_of(plan, is_broadcast)) {
      // From 2.29, NCCL leaves broadcasts out when it reports the plan that they are in.
      AddPlan(plan, only.correlation, only.plan);
    }
  }

  void AddPlan(const Calls& calls, uint32_t correlation, uint32_t plan) {
    for (const Operation* call : calls) {
      Operation& row = rows_.emplace_back(*call);
      row.plan = plan;
      row.correlation = correlation;
      if (correlation != 0) row.flags &= ~pb::OPERATION_FROM_CALL;
    }
  }

  // The agent's numbers rise, so those half their range away are free.
  uint32_t NewPlan() { return calls_[0].row->group + (1U << 31) + new_plans_++; }

  const Definitions& definitions_;
  const uint32_t device_;
  std::vector<Call> calls_;
  absl::flat_hash_set<uint32_t> groups_without_kernel_;
  std::vector<Operation> rows_;
  uint32_t new_plans_ = 0;
};

}  // namespace

std::vector<Operation> PlanCalls(const Ledger& ledger, const Definitions& definitions, uint32_t device) {
  return CallPlanner(ledger, definitions, device).Take();
}

}  // namespace ndtrace
