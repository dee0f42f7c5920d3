#pragma once

// Stands between NCCL and two plugins, the agent's and the site's, so that the site's gets the events, contexts and
// handles that it would get alone. All of it runs on the job's threads.

#include <atomic>
#include <cstdint>
#include <utility>

#include "agent/nccl/profiler_abi.h"

namespace ndtrace::nccl {

// NCCL keeps one handle an event. Where the agent has none, that is the site's own; otherwise it stands for both.
struct HandlePair {
  void* agent = nullptr;
  void* site = nullptr;
};

// A pair is remembered while 65,536 more are made. Those `for_graph`, which a graph's replays hand back, count apart.
void* JoinHandles(HandlePair pair, bool for_graph);
// Nulls for a pair that has been forgotten.
HandlePair SplitHandle(void* handle);

// Each plugin's context for one communicator.
struct ContextPair {
  std::atomic<bool> taken{false};
  void* agent = nullptr;
  void* site = nullptr;
  std::atomic<bool> site_ready{false};
};

// Null if 16,384 are taken.
ContextPair* TakeContextPair();
// Null if `context` is not one of these. With PXN, NCCL's proxy passes on the contexts and handles of other processes,
// which must not be read.
ContextPair* FindContextPair(void* context);

// Whether NCCL reports events of this type to a plugin that has asked for `mask`.
bool IsReported(uint64_t type, int mask);

// The plugin that NCCL gets in place of `kAgent` when the site has one of the same version. There is one for each
// version, as two copies of NCCL in a process may choose differently.
template <const auto& kAgent>
class Relay {
  using Table = std::remove_cvref_t<decltype(kAgent)>;
  using Event = typename Table::EventType;

 public:
  static const Table* To(const Table* site) {
    static const Table table = {site->name, Initialize, StartEvent, StopEvent, RecordEventState, Finalize};
    site_ = site;
    return &table;
  }

 private:
  // Each plugin writes its mask to a variable of its own, at any time. NCCL's follows at the next event.
  static void MergeMasks() {
    const int mask = std::atomic_ref(agent_mask_).load(std::memory_order_relaxed) | SiteMask();
    const std::atomic_ref nccl(*nccl_mask_.load(std::memory_order_relaxed));
    if (nccl.load(std::memory_order_relaxed) != mask) nccl.store(mask, std::memory_order_relaxed);
  }
  static int SiteMask() { return std::atomic_ref(site_mask_).load(std::memory_order_relaxed); }

  // Passes an argument of init on, or `own` in place of the mask.
  static int* Substitute(int* mask, int& own) {
    nccl_mask_ = mask;
    return &own;
  }
  static auto Substitute(auto argument, int& /*own*/) { return argument; }

  template <typename... Arguments>
  static Result Initialize(void** context, Arguments... arguments) {
    Result result = 0;
    if (ContextPair* both = TakeContextPair()) {
      *context = both;
      kAgent.init(&both->agent, Substitute(arguments, agent_mask_)...);
      both->site_ready = site_.load()->init(&both->site, Substitute(arguments, site_mask_)...) == 0;
    } else {
      result = site_.load()->init(context, Substitute(arguments, site_mask_)...);
    }
    MergeMasks();
    return result;
  }

  static Result StartEvent(void* context, void** handle, Event* event) {
    *handle = nullptr;
    MergeMasks();
    const ContextPair* both = FindContextPair(context);
    if (both == nullptr) {
      return IsReported(event->type, SiteMask()) ? site_.load()->start_event(context, handle, event) : 0;
    }
    void* const parent = event->parent;
    void** const group = PlanOf(*event);
    void* const plan = group != nullptr ? *group : nullptr;
    const HandlePair parents = SplitHandle(parent);

    HandlePair started;
    event->parent = parents.agent;
    kAgent.start_event(both->agent, &started.agent, event);
    if (both->site_ready && IsReported(event->type, SiteMask())) {
      event->parent = parents.site;
      if (group != nullptr) *group = SplitHandle(plan).site;
      site_.load()->start_event(both->site, &started.site, event);
    }
    event->parent = parent;
    if (group != nullptr) *group = plan;
    *handle = JoinHandles(started, IsCapturedCall(*event));
    return 0;
  }

  static Result StopEvent(void* handle) {
    const HandlePair pair = SplitHandle(handle);
    if (pair.agent != nullptr) kAgent.stop_event(pair.agent);
    return pair.site != nullptr ? site_.load()->stop_event(pair.site) : 0;
  }

  static Result RecordEventState(void* handle, int state, void* arguments) {
    const HandlePair pair = SplitHandle(handle);
    if (pair.agent != nullptr) kAgent.record_event_state(pair.agent, state, arguments);
    return pair.site != nullptr ? site_.load()->record_event_state(pair.site, state, arguments) : 0;
  }

  static Result Finalize(void* context) {
    ContextPair* both = FindContextPair(context);
    if (both == nullptr) return site_.load()->finalize(context);
    kAgent.finalize(std::exchange(both->agent, nullptr));
    if (both->site_ready.exchange(false)) site_.load()->finalize(both->site);
    both->taken = false;
    return 0;
  }

  // From v5 on, an operation has its call for a parent, and names its plan besides.
  static void** PlanOf(EventV5& event) {
    return event.type == kColl ? &event.coll.plan : event.type == kP2p ? &event.p2p.plan : nullptr;
  }
  static void** PlanOf(auto& /*event*/) { return nullptr; }

  static bool IsCapturedCall(EventV5& event) {
    return event.type == kCollApi ? event.coll_api.captured : event.type == kP2pApi && event.p2p_api.captured;
  }
  static bool IsCapturedCall(auto& /*event*/) { return false; }

  static inline constinit std::atomic<const Table*> site_{nullptr};
  static inline constinit std::atomic<int*> nccl_mask_{nullptr};
  static inline constinit int agent_mask_ = 0;
  static inline constinit int site_mask_ = 0;
};

}  // namespace ndtrace::nccl
