// Uses CUPTI as torch.profiler does: it keeps the subscriber slot for good, puts the clock on ticks and takes the
// buffer callbacks at each start, and turns records off at each stop, whoever else wanted them.
#include <cupti.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kBufferBytes = size_t{1} << 20;
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
                                         CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_RUNTIME,
                                         CUPTI_ACTIVITY_KIND_DRIVER};

std::atomic<int> kernels = 0;
bool running = false;

void Lend(uint8_t** buffer, size_t* size, size_t* /*max_records*/) {
  *buffer = static_cast<uint8_t*>(std::malloc(*size = kBufferBytes));
}

void TakeBack(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t size, size_t valid) {
  if (size != kBufferBytes) return;  // Another tool's.
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
    kernels += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  }
  std::free(buffer);
}

}  // namespace

extern "C" {

// As later releases do, without asking for the slot.
const char* FakeProfilerBargeIn() {
  kernels = 0;
  running = true;
  cuptiActivityRegisterTimestampCallback([]() -> uint64_t { return 0; });  // The fake CUPTI reads ticks itself.
  cuptiActivityRegisterCallbacks(Lend, TakeBack);
  for (const CUpti_ActivityKind kind : kKinds) cuptiActivityEnable(kind);
  return "";
}

// As in PyTorch 2.11, which leaves the GPU alone for good if the slot is taken when it first asks.
const char* FakeProfilerStart() {
  static CUpti_SubscriberHandle subscriber = nullptr;
  static const CUptiResult result = cuptiSubscribe(
      &subscriber, [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}, nullptr);
  return result == CUPTI_SUCCESS ? FakeProfilerBargeIn() : "";
}

// Answers how many kernels it saw.
const char* FakeProfilerStop() {
  if (running) {
    for (const CUpti_ActivityKind kind : kKinds) cuptiActivityDisable(kind);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  }
  running = false;
  static char text[16];
  std::snprintf(text, sizeof text, "%d", kernels.load());
  return text;
}

}  // extern "C"
