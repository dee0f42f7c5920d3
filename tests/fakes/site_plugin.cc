// A site's own NCCL profiler plugin, of interface FAKE_INTERFACE alone. It prints all that it is told.
//
//   FAKE_PLUGIN_MASK=N   the events that it asks for
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kVersion = FAKE_INTERFACE;

// Contexts and handles are numbers, so that two runs print the same.
std::atomic<uintptr_t> last_number = 0;
void* NewNumber() { return reinterpret_cast<void*>(++last_number); }

int Attach(void** context, int* mask) {
  *mask = std::atoi(std::getenv("FAKE_PLUGIN_MASK"));
  *context = NewNumber();
  return 0;
}

[[maybe_unused]] int InitializeV4(void** context, int* mask, const char* /*name*/, uint64_t hash, int /*nodes*/,
                                  int size, int rank, void* /*logger*/) {
  std::printf("plugin: rank %d of %d in %lu\n", rank, size, hash);
  return Attach(context, mask);
}

[[maybe_unused]] int InitializeV5(void** context, uint64_t hash, int* mask, const char* name, int nodes, int size,
                                  int rank, void* logger) {
  return InitializeV4(context, mask, name, hash, nodes, size, rank, logger);
}

int StartEvent(void* context, void** handle, void* const* words) {
  const uintptr_t type = reinterpret_cast<uintptr_t>(words[0]) & (kVersion >= 5 ? 0xffff : 0xff);
  const void* group = kVersion < 5 ? nullptr : type == 2 ? words[13] : type == 4 ? words[8] : nullptr;
  *handle = NewNumber();
  std::printf("plugin: start %p of type %lu in %p, parent %p, group %p\n", *handle, type, context, words[1], group);
  return 0;
}

int StopEvent(void* handle) { return std::printf("plugin: stop %p\n", handle) < 0; }

int RecordEventState(void* handle, int state, void* /*arguments*/) {
  return std::printf("plugin: state %d of %p\n", state, handle) < 0;
}

int Finalize(void* context) { return std::printf("plugin: finalize %p\n", context) < 0; }

}  // namespace

template <typename Init>
struct Plugin {
  const char* name;
  Init* init;
  decltype(&StartEvent) start_event = StartEvent;
  decltype(&StopEvent) stop_event = StopEvent;
  decltype(&RecordEventState) record_event_state = RecordEventState;
  decltype(&Finalize) finalize = Finalize;
};

#if FAKE_INTERFACE == 3
Plugin<decltype(Attach)> ncclProfiler_v3{"site", Attach};
#elif FAKE_INTERFACE == 4
Plugin<decltype(InitializeV4)> ncclProfiler_v4{"site", InitializeV4};
#else
Plugin<decltype(InitializeV5)> ncclProfiler_v5{"site", InitializeV5};
#endif
