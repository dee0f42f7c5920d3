#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "agent/cupti/api.h"
#include "agent/cupti/launch_gate.h"

namespace ndtrace::cupti {

enum class LaunchKind : uint8_t { kNone, kKernel, kGraph, kMemory };

// For the driver's and the runtime's functions alike.
LaunchKind KindOfCall(std::string_view function);

// Notes each launch's time, thread and correlation id from CUPTI's driver callbacks, at a third of the cost of API
// records, and remembers which kernels have yet to be delivered.
//
// Callbacks run on the job's threads, possibly after Unsubscribe has returned, so a watcher is never destroyed.
class LaunchWatcher {
 public:
  explicit LaunchWatcher(const Api& api) : api_(api) {}

  // Fails if another tool holds CUPTI's only subscriber slot.
  absl::Status Subscribe();
  absl::Status EnableCallbacks();
  void Unsubscribe();
  LaunchGate& gate() { return gate_; }

  // Set this only while kernel records are on: a kernel whose whole launch falls within then must have a record.
  void ExpectRecords(bool expect) { expecting_ = expect; }
  void MarkDelivered(uint32_t correlation) {
    Word(correlation).fetch_and(~Bit(correlation), std::memory_order_relaxed);
  }
  uint64_t CountUndelivered() const;
  // How many records a graph's launch gives is not known.
  bool saw_graph_launch() const { return saw_graph_launch_; }

 private:
  static constexpr size_t kCallbackIds = 2048;
  static constexpr size_t kTrackedLaunches = size_t{1} << 22;

  static uint64_t Bit(uint32_t correlation) { return uint64_t{1} << correlation % 64; }
  std::atomic<uint64_t>& Word(uint32_t correlation) { return undelivered_[correlation % kTrackedLaunches / 64]; }

  static void CUPTIAPI OnCallback(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data);
  void OnLaunch(LaunchKind kind, const CUpti_CallbackData& call);
  void OnGraphNode(CUpti_CallbackId id, const CUpti_GraphData& graph);

  const Api& api_;
  LaunchGate gate_;
  CUpti_SubscriberHandle subscriber_ = nullptr;
  std::atomic<LaunchKind> kinds_[kCallbackIds]{};
  std::atomic<bool> expecting_{false};
  std::atomic<bool> saw_graph_launch_{false};
  std::atomic<uint64_t> undelivered_[kTrackedLaunches / 64]{};
};

}  // namespace ndtrace::cupti
