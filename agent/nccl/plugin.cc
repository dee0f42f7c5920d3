#include "agent/nccl/plugin.h"

#include <bit>

#include "agent/core/journal.h"
#include "agent/nccl/ledger.h"

namespace ndtrace::nccl {
namespace {

// These are plain calls on the host. Channel events would add work to NCCL's kernels and proxy threads.
constexpr int kEventsBeforeV5 = kGroup | kColl | kP2p;
constexpr int kEventsV5 = kEventsBeforeV5 | kGroupApi | kCollApi | kP2pApi | kKernelLaunch;

Communicator* Attach(uint32_t version, int size, void** context, int* mask) {
  Communicator* communicator = nullptr;
  if (journal.injected) {
    journal.nccl_interface = version;
    communicator = Communicator::Create(size);
    __atomic_store_n(mask, version >= 5 ? kEventsV5 : kEventsBeforeV5, __ATOMIC_RELAXED);
  }
  *context = communicator;
  return communicator;
}

Origin OriginOf(void* handle) { return std::bit_cast<Origin>(handle); }
void* HandleOf(Origin origin) { return std::bit_cast<void*>(origin); }

template <typename Event>
Result StartPlanEvent(Communicator* communicator, void** handle, const Event& event) {
  constexpr bool kCallsAreReported = std::is_same_v<Event, EventV5>;
  *handle = nullptr;
  if (communicator == nullptr) return 0;
  if (event.type == kGroup) {
    *handle = HandleOf(communicator->BeginPlan());
  } else if (event.type == kColl) {
    const auto& coll = event.coll;
    if constexpr (requires { coll.hash; }) communicator->Announce(coll.hash, event.rank, coll.name);
    communicator->AddOperation(
        OriginOf(event.parent),
        {coll.function, coll.datatype, coll.count, coll.root, coll.sequence, coll.algorithm, coll.protocol},
        kCallsAreReported);
  } else if (event.type == kP2p) {
    const auto& p2p = event.p2p;
    if constexpr (requires { p2p.hash; }) communicator->Announce(p2p.hash, event.rank, p2p.name);
    communicator->AddOperation(OriginOf(event.parent), {p2p.function, p2p.datatype, p2p.count, p2p.peer},
                               kCallsAreReported);
  }
  return 0;
}

}  // namespace

Result InitializeV2(void** context, int* mask) {
  Attach(2, 0, context, mask);
  return 0;
}

Result InitializeV3(void** context, int* mask) {
  Attach(3, 0, context, mask);
  return 0;
}

Result InitializeV4(void** context, int* mask, const char* name, uint64_t hash, int /*nodes*/, int size, int rank,
                    void* /*logger*/) {
  if (Communicator* communicator = Attach(4, size, context, mask)) communicator->Announce(hash, rank, name);
  return 0;
}

Result InitializeV5(void** context, uint64_t hash, int* mask, const char* name, int /*nodes*/, int size, int rank,
                    void* /*logger*/) {
  if (Communicator* communicator = Attach(5, size, context, mask)) communicator->Announce(hash, rank, name);
  return 0;
}

Result StartEventV2(void* context, void** handle, EventV2* event) {
  return StartPlanEvent(static_cast<Communicator*>(context), handle, *event);
}

Result StartEventV3(void* context, void** handle, EventV3* event) {
  return StartPlanEvent(static_cast<Communicator*>(context), handle, *event);
}

Result StartEventV4(void* context, void** handle, EventV4* event) {
  return StartPlanEvent(static_cast<Communicator*>(context), handle, *event);
}

Result StartEventV5(void* context, void** handle, EventV5* event) {
  auto* communicator = static_cast<Communicator*>(context);
  const Origin parent = OriginOf(event->parent);
  switch (communicator != nullptr ? event->type : 0) {
    case kGroupApi:
      *handle = HandleOf(communicator->BeginGroupCall());
      return 0;
    case kCollApi: {
      const CollApi& call = event->coll_api;
      *handle = HandleOf(
          communicator->CollectiveCall(parent, {call.function, call.datatype, call.count, call.root}, call.captured));
      return 0;
    }
    case kP2pApi:
      *handle = HandleOf(communicator->PointToPointCall(parent, event->p2p_api.captured));
      return 0;
    case kKernelLaunch:
      *handle = HandleOf(communicator->BeginPlanLaunch(parent));
      return 0;
    default:
      return StartPlanEvent(communicator, handle, *event);
  }
}

Result StopEvent(void* handle) {
  Communicator::End(OriginOf(handle));
  return 0;
}

Result RecordEventState(void* /*handle*/, int /*state*/, void* /*arguments*/) { return 0; }

Result Finalize(void* context) {
  delete static_cast<Communicator*>(context);
  return 0;
}

}  // namespace ndtrace::nccl
