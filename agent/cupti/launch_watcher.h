#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "agent/cupti/api.h"
#include "agent/cupti/detacher.h"
#include "agent/cupti/launch_gate.h"
#include "agent/cupti/pending_kernels.h"
#include "agent/cupti/subscribers.h"

namespace ndtrace::cupti {

enum class LaunchKind : uint8_t { kNone, kKernel, kGraph, kCopy, kMemset };

// For the driver's and the runtime's functions alike.
LaunchKind KindOfCall(std::string_view function);

// The launch call that a thread is in.
struct OpenCall {
  int64_t began_ns = 0;
  uint32_t epoch = 0;
  uint32_t correlation = 0;
  LaunchKind kind = LaunchKind::kNone;
  bool captured = false;
  bool expected = false;
};

// Notes each launch's time, thread and correlation id from CUPTI's driver callbacks, at a third of the cost of API
// records, and remembers which kernels have yet to be delivered.
//
// Callbacks run on the job's threads, possibly after Unsubscribe has returned, so a watcher is never destroyed.
class LaunchWatcher {
 public:
  explicit LaunchWatcher(const Api& api) : api_(api) {}

  // Fails if another tool holds CUPTI's only subscriber slot. A subscription that was kept goes on.
  absl::Status Subscribe();
  absl::Status EnableCallbacks(bool with_memsets);
  absl::Status WatchForDetaching() { return detacher_.Watch(subscriber_); }
  void Unsubscribe();
  // After cuptiFinalize, which ends it.
  void ForgetSubscription() { subscriber_ = nullptr; }
  Detacher& detacher() { return detacher_; }
  LaunchGate& gate() { return gate_; }

  // Set this only while kernel records are on: a kernel whose whole launch falls within then must have a record.
  void ExpectRecords(bool expect) { expecting_ = expect; }
  // When the latest kernel or graph that must give a record began to be launched, or 0.
  int64_t last_expected_ns() const { return last_expected_ns_; }
  PendingKernels& pending() { return pending_; }
  const PendingKernels& pending() const { return pending_; }
  // How many records a graph's launch gives is not known.
  bool saw_graph_launch() const { return saw_graph_launch_; }
  // Whether another tool has asked for the subscriber slot since Subscribe.
  bool saw_refused_subscriber() const { return RefusedSubscribers() != refused_before_; }

 private:
  static constexpr size_t kCallbackIds = Detacher::kCallbackIds;

  static void CUPTIAPI OnCallback(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data);
  [[gnu::always_inline]] inline void OnEnter(LaunchKind kind, const CUpti_CallbackData& call, OpenCall& open);
  [[gnu::always_inline]] inline void OnExit(LaunchKind kind, const CUpti_CallbackData& call, OpenCall& open);
  [[gnu::cold]] void OnGraphNode(CUpti_CallbackId id, const CUpti_GraphData& graph);

  // A framework's own work pushes all this out of the nearest cache between launches, so it shares one line.
  alignas(64) LaunchGate gate_;
  std::atomic<int64_t> last_expected_ns_{0};
  std::atomic<bool> with_memsets_{false};
  std::atomic<bool> expecting_{false};
  std::atomic<bool> saw_graph_launch_{false};
  const Api& api_;
  Detacher detacher_{api_};

  CUpti_SubscriberHandle subscriber_ = nullptr;
  uint32_t refused_before_ = 0;
  std::atomic<LaunchKind> kinds_[kCallbackIds]{};
  PendingKernels pending_;
};

}  // namespace ndtrace::cupti
