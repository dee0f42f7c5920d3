#include "agent/cupti/launch_watcher.h"

#include "agent/core/journal.h"
#include "agent/stacks/call_sites.h"
#include "base/clock.h"
#include "base/status.h"

namespace ndtrace::cupti {
namespace {

struct LaunchingThread {
  LaunchGate::Pass pass;
  OpenCall call;
};
constinit thread_local LaunchingThread launching_thread;

[[gnu::noinline]] void NotePlanLaunch(uint32_t group, uint32_t correlation) {
  journal.plan_launches.Push({MonotonicNs(), /*communicator=*/0, group, correlation});
}

}  // namespace

LaunchKind KindOfCall(std::string_view function) {
  if (!function.starts_with("cu")) return LaunchKind::kNone;
  function.remove_prefix(function.starts_with("cuda") ? 4 : 2);
  if (function.starts_with("LaunchKernel") || function.starts_with("LaunchCooperativeKernel"))
    return LaunchKind::kKernel;
  if (function.starts_with("GraphLaunch")) return LaunchKind::kGraph;
  if (function.starts_with("Memcpy")) return LaunchKind::kCopy;
  return function.starts_with("Memset") ? LaunchKind::kMemset : LaunchKind::kNone;
}

absl::Status LaunchWatcher::Subscribe() {
  last_expected_ns_ = 0;
  saw_graph_launch_ = false;
  refused_before_ = RefusedSubscribers();
  absl::Status status;
  if (subscriber_ == nullptr) {
    gate_.Reset();
    status = api_.Check(api_.Subscribe(&subscriber_, OnCallback, this), "cuptiSubscribe");
  }
  if (!status.ok()) subscriber_ = nullptr;
  pending_.Reset(/*launches_come_first=*/status.ok());
  return status;
}

absl::Status LaunchWatcher::EnableCallbacks(bool with_memsets) {
  // Their callbacks stay on either way, since a memset may run as a kernel, and the gate must see every launch.
  with_memsets_ = with_memsets;
  // Each CUDA release adds variants of these functions, so they go by name.
  for (CUpti_CallbackId id = 1; id < kCallbackIds; ++id) {
    const char* name = nullptr;
    if (api_.GetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) != CUPTI_SUCCESS || name == nullptr) continue;
    kinds_[id] = KindOfCall(name);
    if (kinds_[id] == LaunchKind::kNone) continue;
    NDT_RETURN_IF_ERROR(
        api_.Check(api_.EnableCallback(1, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, id), "cuptiEnableCallback"));
  }
  for (const CUpti_CallbackId id : {CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED}) {
    NDT_RETURN_IF_ERROR(
        api_.Check(api_.EnableCallback(1, subscriber_, CUPTI_CB_DOMAIN_RESOURCE, id), "cuptiEnableCallback"));
  }
  return absl::OkStatus();
}

void LaunchWatcher::Unsubscribe() {
  detacher_.StopWatching();
  if (subscriber_ != nullptr) api_.Unsubscribe(std::exchange(subscriber_, nullptr));
}

// This runs twice for each launch, with cold caches, so a kernel's path through it is one short run of code.
void LaunchWatcher::OnCallback(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  auto& watcher = *static_cast<LaunchWatcher*>(self);
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API && id < kCallbackIds) [[likely]] {
    const auto& call = *static_cast<const CUpti_CallbackData*>(data);
    const LaunchKind kind = watcher.kinds_[id].load(std::memory_order_relaxed);
    watcher.detacher_.OnCall(id, call);
    if (kind == LaunchKind::kNone) return;
    LaunchingThread& thread = LookUpOnce(launching_thread);
    if (call.callbackSite == CUPTI_API_ENTER) {
      watcher.gate_.Enter(thread.pass);
      watcher.OnEnter(kind, call, thread.call);
    } else {
      watcher.OnExit(kind, call, thread.call);
      watcher.gate_.Leave(thread.pass);
    }
  } else if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
    const void* graph = static_cast<const CUpti_ResourceData*>(data)->resourceDescriptor;
    if (graph != nullptr) watcher.OnGraphNode(id, *static_cast<const CUpti_GraphData*>(graph));
  }
}

void LaunchWatcher::OnEnter(LaunchKind kind, const CUpti_CallbackData& call, OpenCall& open) {
  open = {MonotonicNs(), journal.epoch.load(std::memory_order_relaxed), call.correlationId, kind, false, expecting_};
  // Marked before the launch, as the record may be delivered before the call returns.
  if (open.expected) pending_.Launching(call.correlationId, /*is_kernel=*/kind == LaunchKind::kKernel);
}

void LaunchWatcher::OnExit(LaunchKind kind, const CUpti_CallbackData& call, OpenCall& open) {
  const uint32_t epoch = journal.epoch.load(std::memory_order_relaxed);
  const bool seen_whole = open.kind == kind && open.correlation == call.correlationId && open.epoch == epoch;
  open.kind = LaunchKind::kNone;
  const bool launched = *static_cast<const CUresult*>(call.functionReturnValue) == CUDA_SUCCESS;
  if (kind == LaunchKind::kKernel && (!launched || open.captured || !expecting_)) [[unlikely]]
    pending_.Delivered(call.correlationId);
  if (epoch == 0 || !launched || (kind == LaunchKind::kMemset && !with_memsets_.load(std::memory_order_relaxed)))
    return;
  const bool runs_kernels = kind == LaunchKind::kKernel || kind == LaunchKind::kGraph;

  JobThread& thread = ThisThread();
  const bool captured = seen_whole && open.captured;
  if (kind == LaunchKind::kKernel) thread.last_kernel = {epoch, call.correlationId, captured};
  if (kind == LaunchKind::kKernel && thread.launching_group != 0) [[unlikely]]
    NotePlanLaunch(thread.launching_group, call.correlationId);
  if (runs_kernels && !captured && stacks::call_sites.of_launches.load(std::memory_order_relaxed)) [[unlikely]]
    stacks::RecordCallSite(pb::STACK_LAUNCH, call.correlationId);
  if (kind == LaunchKind::kGraph) saw_graph_launch_.store(true, std::memory_order_relaxed);
  if (runs_kernels && seen_whole && !captured && open.expected && expecting_) {
    last_expected_ns_.store(open.began_ns, std::memory_order_relaxed);
  }
  if (!captured) journal.launches.Push({seen_whole ? open.began_ns : MonotonicNs(), thread.id, call.correlationId});
}

void LaunchWatcher::OnGraphNode(CUpti_CallbackId id, const CUpti_GraphData& graph) {
  OpenCall& open = launching_thread.call;
  GraphNode node{.time_ns = MonotonicNs()};
  if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED) {
    // A launch that makes a node is being captured, and runs nothing now.
    open.captured = open.kind != LaunchKind::kNone && open.kind != LaunchKind::kGraph;
    if (open.kind != LaunchKind::kKernel) return;
    node.correlation = open.correlation;
  } else if (id != CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED ||
             api_.GetGraphNodeId(graph.originalNode, &node.original) != CUPTI_SUCCESS) {
    return;
  }
  if (journal.epoch != 0 && api_.GetGraphNodeId(graph.node, &node.node) == CUPTI_SUCCESS)
    journal.graph_nodes.Push(node);
}

}  // namespace ndtrace::cupti
