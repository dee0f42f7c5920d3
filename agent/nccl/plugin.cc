#include "agent/nccl/plugin.h"

#include <bit>

#include "agent/core/driver.h"
#include "agent/core/journal.h"
#include "agent/nccl/group_call.h"
#include "agent/nccl/patching.h"
#include "agent/nccl/plugin_events.h"
#include "agent/nccl/profiler_abi.h"
#include "agent/nccl/relay.h"
#include "agent/nccl/site_plugin.h"
#include "agent/nccl/wrapped_communicator.h"

namespace ndtrace::nccl {
namespace {

// These are plain calls on the host. Channel events would add work to NCCL's kernels and proxy threads.
constexpr int kEventsBeforeV5 = kGroup | kColl | kP2p;
constexpr int kEventsV5 = kEventsBeforeV5 | kGroupApi | kCollApi | kP2pApi | kKernelLaunch;
// The other events of the copy engines are left out, as they only divide this one.
constexpr int kEventsV6 = kEventsV5 | kCopyEngineColl;

// `size` is 0 and `rank` -1 where the interface does not give them. Returns the communicator if it is yet to be
// announced.
Communicator* Attach(uint32_t version, int size, int rank, void** context, int* mask) {
  *context = nullptr;
  if (!journal.injected) return nullptr;
  PatchNewLibraries();
  PrepareForEvents();
  const std::optional<Communicator*> wrapped = WrappedCommunicator::ClaimForPlugin(CurrentDevice(), rank);
  Communicator* communicator = wrapped ? *wrapped : Communicator::Create(size, /*wrapped=*/false);
  if (!wrapped) journal.nccl.has_plugin_communicator = true;
  journal.nccl.interface = version;
  __atomic_store_n(mask, version >= 6 ? kEventsV6 : version == 5 ? kEventsV5 : kEventsBeforeV5, __ATOMIC_RELAXED);
  *context = communicator;
  return wrapped ? nullptr : communicator;
}

EventHandle OriginOf(void* handle) { return std::bit_cast<EventHandle>(handle); }
void* HandleOf(EventHandle origin) { return std::bit_cast<void*>(origin); }

template <size_t N>
const char* NameOf(const char* const (&names)[N], uint8_t number) {
  return number < N ? names[number] : nullptr;
}

// NCCL 2.23's numbering.
constexpr const char* kFunctionsV1[] = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                        "AllReduce", "SendRecv", "Send",      "Recv"};
constexpr const char* kDatatypesV1[] = {"Int8",   "Uint8",   "Int32",   "Uint32",  "Int64",
                                        "Uint64", "Float16", "Float32", "Float64", "Bfloat16"};
constexpr const char* kAlgorithmsV1[] = {"TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"};
constexpr const char* kProtocolsV1[] = {"LL", "LL128", "SIMPLE"};

Task CollTask(const auto& coll) {
  return {coll.function, coll.datatype, coll.count, coll.root, coll.sequence, coll.algorithm, coll.protocol};
}

Task CollTask(const CollV1& coll) {
  return {
      NameOf(kFunctionsV1, coll.function),   NameOf(kDatatypesV1, coll.datatype), coll.count, coll.root, coll.sequence,
      NameOf(kAlgorithmsV1, coll.algorithm), NameOf(kProtocolsV1, coll.protocol)};
}

Task P2pTask(const auto& p2p) { return {p2p.function, p2p.datatype, p2p.count, p2p.peer}; }

Task P2pTask(const P2pV1& p2p) {
  return {NameOf(kFunctionsV1, p2p.function), NameOf(kDatatypesV1, p2p.datatype), p2p.count, p2p.peer};
}

template <typename Event>
Result StartPlanEvent(void* context, void** handle, Event* event) {
  auto* communicator = static_cast<Communicator*>(context);
  *handle = nullptr;
  if (communicator == nullptr) return 0;
  const auto add = [&](const auto& operation, const Task& task) {
    if constexpr (requires { operation.hash; }) {
      if (!communicator->wrapped()) {
        // NCCL 2.27 and later leave the hash out when they speak an interface before v4.
        if (operation.hash == 0) return;
        communicator->Announce(operation.hash, event->rank, 0, communicator->creating_device(), operation.name);
      }
    }
    OnOperation(*communicator, OriginOf(event->parent), task, /*has_call_events=*/std::is_same_v<Event, EventV5>);
  };
  if (event->type == kGroup) *handle = HandleOf(OnPlan());
  if (event->type == kColl) add(event->coll, CollTask(event->coll));
  if (event->type == kP2p) add(event->p2p, P2pTask(event->p2p));
  return 0;
}

// Every function succeeds: NCCL 2.28 keeps a plugin whose init failed.
template <uint32_t kVersion>
Result InitializeBeforeV4(void** context, int* mask) {
  Attach(kVersion, 0, -1, context, mask);
  return 0;
}

Result InitializeV4(void** context, int* mask, const char* name, uint64_t hash, int /*nodes*/, int size, int rank,
                    void* /*logger*/) {
  if (Communicator* communicator = Attach(4, size, rank, context, mask))
    communicator->Announce(hash, rank, size, communicator->creating_device(), name);
  return 0;
}

template <uint32_t kVersion>
Result InitializeFromV5(void** context, uint64_t hash, int* mask, const char* name, int /*nodes*/, int size, int rank,
                        void* /*logger*/) {
  if (Communicator* communicator = Attach(kVersion, size, rank, context, mask))
    communicator->Announce(hash, rank, size, communicator->creating_device(), name);
  return 0;
}

Result StartEventV5(void* context, void** handle, EventV5* event) {
  auto* communicator = static_cast<Communicator*>(context);
  const EventHandle parent = OriginOf(event->parent);
  *handle = nullptr;
  if (communicator != nullptr && event->type == kCopyEngineColl)
    AddOperationWithoutKernel(communicator->last_group.load(std::memory_order_relaxed));
  // The wrappers have seen the calls, and the launches that follow them.
  switch (communicator != nullptr && !communicator->wrapped() ? event->type : 0) {
    case kGroupApi:
      *handle = HandleOf(OnGroupCall());
      return 0;
    case kCollApi: {
      const CollApi& call = event->coll_api;
      *handle = HandleOf(OnCollectiveCall(*communicator, parent, {call.function, call.datatype, call.count, call.root},
                                          call.captured));
      return 0;
    }
    case kP2pApi:
      *handle = HandleOf(OnPointToPointCall(parent, event->p2p_api.captured));
      return 0;
    case kKernelLaunch:
      *handle = HandleOf(OnPlanLaunch(*communicator, parent));
      return 0;
    default:
      return StartPlanEvent(communicator, handle, event);
  }
}

Result StopEvent(void* handle) {
  if (const EventHandle event = OriginOf(handle); event.ends_plan_launch || event.ends_group_call) OnEventEnd(event);
  return 0;
}

Result RecordEventState(void* handle, int state, void* /*arguments*/) {
  if (state == kGroupEndBegins && OriginOf(handle).ends_group_call) SubmitGroupCall();
  return 0;
}

Result Finalize(void* context) {
  // A wrapped call on another thread may still be counting in one that is aborted.
  if (auto* communicator = static_cast<Communicator*>(context); communicator != nullptr && !communicator->wrapped())
    communicator->Close();
  return 0;
}

template <typename Init, typename Event>
constexpr Plugin<Init, Event> MakePlugin(Init* init, Result (*start_event)(void*, void**, Event*)) {
  return {"ndtrace", init, start_event, StopEvent, RecordEventState, Finalize};
}

constexpr PluginV1 kPluginV1 = MakePlugin(InitializeBeforeV4<1>, StartPlanEvent<EventV1>);
constexpr PluginV2 kPluginV2 = MakePlugin(InitializeBeforeV4<2>, StartPlanEvent<EventV2>);
constexpr PluginV3 kPluginV3 = MakePlugin(InitializeBeforeV4<3>, StartPlanEvent<EventV3>);
constexpr PluginV4 kPluginV4 = MakePlugin(InitializeV4, StartPlanEvent<EventV4>);
constexpr PluginV5 kPluginV5 = MakePlugin(InitializeFromV5<5>, StartEventV5);
constexpr PluginV5 kPluginV6 = MakePlugin(InitializeFromV5<6>, StartEventV5);

template <const auto& kAgent>
const void* AloneOrRelayed(int version) {
  if (!HasSitePlugin()) return &kAgent;
  const auto* site = static_cast<decltype(&kAgent)>(SitePlugin(version));
  return site == nullptr || !journal.injected ? site : Relay<kAgent>::To(site);
}

}  // namespace

const void* PluginFor(int version) {
  if (IsOpeningSitePlugin()) return nullptr;
  switch (version) {
    case 1:
      return AloneOrRelayed<kPluginV1>(version);
    case 2:
      return AloneOrRelayed<kPluginV2>(version);
    case 3:
      return AloneOrRelayed<kPluginV3>(version);
    case 4:
      return AloneOrRelayed<kPluginV4>(version);
    case 5:
      return AloneOrRelayed<kPluginV5>(version);
    default:
      return AloneOrRelayed<kPluginV6>(version);
  }
}

}  // namespace ndtrace::nccl
