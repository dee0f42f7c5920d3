#include "agent/stacks/call_sites.h"

#include <cstring>
#include <iterator>

#include "absl/hash/hash.h"
#include "agent/core/journal.h"
#include "base/clock.h"

namespace ndtrace::stacks {
namespace {

// A thread that is in a call from Python keeps its frames until it returns, even without the GIL.
struct OwnFrames {
  template <typename T>
  std::optional<T> Read(uintptr_t address) {
    T value;
    std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof value);
    return value;
  }
};

}  // namespace

constinit CallSiteRings call_sites;

void RecordCallSite(pb::StackKind kind, uint32_t key) {
  const OwnPython* python = call_sites.python.load(std::memory_order_acquire);
  if (python == nullptr || !Recording()) return;
  const auto state = reinterpret_cast<uintptr_t>(python->this_thread_state());
  // At its end, Python frees the frames of threads that are still running, after it has said that it is finalizing.
  if (state == 0 || python->is_finalizing() != 0) return;
  static constinit thread_local CallSiteRings::Site site{};
  OwnFrames memory;
  site.depth = WalkFrames(python->layout, state, memory, site.frames).value_or(0);
  if (site.depth == 0) return;

  const int64_t now_ns = MonotonicNs();
  const std::string_view bytes(reinterpret_cast<const char*>(site.frames), site.depth * sizeof(RawFrame));
  site.id = absl::HashOf(bytes, now_ns / kSiteLifeNs, journal.epoch.load(std::memory_order_relaxed));
  std::atomic<uint64_t>& written = call_sites.written_sites[site.id % std::size(call_sites.written_sites)];
  if (written.load(std::memory_order_acquire) != site.id) {
    if (!call_sites.sites.TryPush(site)) return call_sites.uses.CountDrop();
    written.store(site.id, std::memory_order_release);
  }
  call_sites.uses.Push({now_ns, site.id, ThisThread().id, key, kind});
}

}  // namespace ndtrace::stacks
