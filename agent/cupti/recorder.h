#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "agent/core/call_stack.h"
#include "agent/core/collector.h"
#include "agent/core/control_state.h"
#include "agent/core/outbox.h"
#include "agent/cupti/api.h"
#include "agent/stacks/sampler.h"

namespace ndtrace::cupti {

class Tracer;

// Makes the recordings that the daemon asks for. Only its thread waits for CUPTI, but for a Detacher's one call.
class Recorder {
 public:
  // `on_new_exit_handlers` is called whenever CUPTI may have registered some.
  Recorder(ControlState& control, Outbox& outbox, Collector& collector, stacks::Sampler& sampler, SearchPath search,
           size_t backlog_bytes, std::function<void()> on_new_exit_handlers)
      : control_(control),
        outbox_(outbox),
        collector_(collector),
        sampler_(sampler),
        search_(std::move(search)),
        backlog_bytes_(backlog_bytes),
        on_new_exit_handlers_(std::move(on_new_exit_handlers)) {}

  // Begins to record on the caller's thread. Only before Run.
  void BeginNow(const pb::Directive& directive);

  // Returns when the process exits.
  void Run();

 private:
  enum class Phase { kIdle, kWaiting, kRecording };

  void ApplyControlState(const ControlState::State& state);
  void Prepare(const pb::Directive& directive);
  void Begin();
  // Called while a thread of the job keeps CUPTI from starting. Returns whether the recording is still wanted.
  bool WaitsToBegin();
  void NoteRefusedProfiler();
  void SetProblem(std::string_view problem);
  void Drain(int64_t deadline_ns);
  void End(const std::string& problem, int64_t drain_ns);
  void StopDetaching(bool recording_follows);
  void Note(const std::string& note);

  ControlState& control_;
  Outbox& outbox_;
  Collector& collector_;
  stacks::Sampler& sampler_;
  const SearchPath search_;
  const size_t backlog_bytes_;
  const std::function<void()> on_new_exit_handlers_;
  CallStackResolver call_stacks_;
  Tracer* tracer_ = nullptr;  // Null until CUPTI has been opened. Without it, the ledger and ranges are recorded.
  std::string problem_;       // What `status` says of the current recording, or the last.

  bool has_enabled_ = false;
  bool noted_silence_ = false;
  uint32_t epochs_ = 0;
  Phase phase_ = Phase::kIdle;
  uint64_t recording_ = 0;  // The current one, or the last.
  uint32_t forced_flushes_ = 0;
  int64_t ready_ns_ = 0;  // Records are not turned on before this.
  int64_t next_flush_ns_ = 0;
  bool detach_ = false;  // The current recording, or the last, asks for it and has no outcome yet.
  int64_t detach_deadline_ns_ = 0;
};

}  // namespace ndtrace::cupti
