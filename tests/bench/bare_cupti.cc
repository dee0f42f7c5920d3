// The floor for any tracer: CUPTI's kernel records and launch callbacks, counted and dropped. A job loads this library
// and calls it while it launches nothing. Each function gives 0, or what failed.

#include <atomic>
#include <cstdlib>

#include "agent/cupti/api.h"
#include "agent/cupti/launch_watcher.h"

namespace ndtrace::cupti {
namespace {

constexpr size_t kBareBufferBytes = size_t{256} << 10;

Api bare_api;
CUpti_SubscriberHandle bare_subscriber = nullptr;
std::atomic<int> bare_records = 0;

void CUPTIAPI Ignore(void* /*self*/, CUpti_CallbackDomain /*domain*/, CUpti_CallbackId /*id*/, const void* /*data*/) {}

void CUPTIAPI Lend(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(*size = kBareBufferBytes));
  *max_records = 0;
}

void CUPTIAPI Count(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/, size_t valid) {
  for (CUpti_Activity* record = nullptr; bare_api.ActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
    ++bare_records;
  }
  std::free(buffer);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int BareSubscribe() {
  const absl::StatusOr<Api> api = OpenApi({"", "/usr/local/cuda"});
  if (!api.ok()) return -1;
  bare_api = *api;
  return bare_api.Subscribe(&bare_subscriber, Ignore, nullptr);
}

int BareUnsubscribe() { return bare_api.Unsubscribe(bare_subscriber); }

int BareStart() {
  if (const int failure = BareSubscribe()) return failure;
  const char* name = nullptr;
  for (CUpti_CallbackId id = 1; id < CUPTI_DRIVER_TRACE_CBID_SIZE; ++id) {
    if (bare_api.GetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) != CUPTI_SUCCESS || name == nullptr) continue;
    if (KindOfCall(name) != LaunchKind::kKernel && KindOfCall(name) != LaunchKind::kGraph) continue;
    bare_api.EnableCallback(1, bare_subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
  }
  bare_api.ActivityRegisterCallbacks(Lend, Count);
  return bare_api.ActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

int BareStop() {
  bare_api.ActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  bare_api.ActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  return bare_records.exchange(0) == 0 ? -1 : BareUnsubscribe();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace ndtrace::cupti
