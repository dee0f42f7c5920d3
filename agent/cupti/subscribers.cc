#include "agent/cupti/subscribers.h"

#include <cupti.h>

#include <atomic>
#include <cstring>

namespace ndtrace::cupti {
namespace {

constinit std::atomic<decltype(&cuptiSubscribe)> real_subscribe{nullptr};
constinit std::atomic<uint32_t> refused_subscribers{0};

CUptiResult SubscribeAndCount(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback, void* user_data) {
  const CUptiResult result = real_subscribe.load()(subscriber, callback, user_data);
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) ++refused_subscribers;
  return result;
}

}  // namespace

void WrapSubscribe(const LoadedObject& caller, const LoadedObject::Import& import) {
  if (std::strcmp(import.name, "cuptiSubscribe") != 0) return;
  void* exported = nullptr;
  int copies = 0;
  ForEachLoadedObject([&](const LoadedObject& object) {
    if (void* function = object.FindExport(import.name)) exported = function, ++copies;
  });
  // Until its first call, a slot points to a stub in the caller itself.
  void* const target = std::atomic_ref(*import.slot).load(std::memory_order_relaxed);
  if (copies != 1 || (target != exported && !caller.Contains(target))) return;
  real_subscribe = reinterpret_cast<decltype(&cuptiSubscribe)>(exported);
  caller.Write(import.slot, reinterpret_cast<void*>(&SubscribeAndCount));
}

uint32_t RefusedSubscribers() { return refused_subscribers; }

}  // namespace ndtrace::cupti
