#include "agent/cupti/recorder.h"

#include <thread>

#include "absl/strings/str_cat.h"
#include "agent/core/driver.h"
#include "agent/core/journal.h"
#include "agent/cupti/tracer.h"
#include "base/clock.h"

namespace ndtrace::cupti {
namespace {

constexpr int64_t kPumpPeriodNs = 10 * kMillisecond;
constexpr int64_t kFlushPeriodNs = 500 * kMillisecond;
// This lets launches return that began before the callbacks were on, which the gate cannot see.
constexpr int64_t kSettleNs = 20 * kMillisecond;
constexpr int64_t kNotableHoldNs = 50 * kMillisecond;
constexpr int64_t kNotableSilenceNs = 10 * kSecond;
constexpr int64_t kDrainNs = 5 * kSecond;
constexpr int64_t kNoDaemonLimitNs = 60 * kSecond;
// Longer than nearly any step. Meanwhile every call of the driver has a callback.
constexpr int64_t kDetachPatienceNs = 30 * kSecond;

constexpr char kLateProblem[] =
    "its start was put off until a thread returns from a copy or launch of over 3 s, such as Tensor.tolist() behind a "
    "long kernel; CUPTI cannot safely start beside one";
// Kineto asks for the slot once in a process's life, and leaves the GPU alone for good if it is refused.
constexpr char kRefusedProblem[] =
    "another profiler was refused CUPTI during the recording. If that was torch.profiler, it sees no kernels until the "
    "process restarts; next time, use it once before the first `start`, and not under `run`";

bool IsOver(const pb::Directive& directive, uint64_t recording, int64_t now_ns) {
  return directive.recording() != recording || (directive.stop_ns() != 0 && now_ns >= directive.stop_ns());
}

bool HasLostDaemon(const ControlState::State& state, int64_t now_ns) {
  return state.no_daemon_since_ns != 0 && now_ns - state.no_daemon_since_ns > kNoDaemonLimitNs;
}

}  // namespace

void Recorder::BeginNow(const pb::Directive& directive) {
  Prepare(directive);
  if (phase_ == Phase::kWaiting) Begin();
}

void Recorder::Run() {
  bool driver_ready = false;
  ControlState::State state;
  while (true) {
    int64_t timeout_ns = phase_ == Phase::kIdle && driver_ready && !detach_ ? 60 * kSecond : kPumpPeriodNs;
    if (phase_ == Phase::kWaiting) {
      timeout_ns = std::clamp<int64_t>(std::max(state.directive.start_ns(), ready_ns_) - MonotonicNs(), 0, timeout_ns);
    }
    state = control_.Await(state, timeout_ns);
    if (state.exiting) break;
    // This thread starts inside cuInit, and CUPTI must not be set up beside that.
    if (!driver_ready) {
      std::optional<std::vector<pb::Device>> devices = DescribeDevices();
      if (!devices) continue;
      for (pb::Device& device : *devices) outbox_.Define(std::move(device));
      driver_ready = true;
    }
    ApplyControlState(state);
  }
  // The job does not wait for its kernels here, so neither may we.
  if (phase_ != Phase::kIdle) End("", 0);
  if (detach_) StopDetaching(/*recording_follows=*/false);
}

void Recorder::ApplyControlState(const ControlState::State& state) {
  const pb::Directive& directive = state.directive;
  const int64_t now_ns = MonotonicNs();
  if (phase_ != Phase::kIdle) {
    if (IsOver(directive, recording_, now_ns)) {
      End("", kDrainNs);
    } else if (HasLostDaemon(state, now_ns)) {
      End("the recording ended after a minute without a daemon", kDrainNs);
    } else if (tracer_ != nullptr && tracer_->short_of_buffers()) {
      End("the recording ended because CUPTI held some 700 MiB of unfinished records", kDrainNs);
    }
  }
  const bool recording_follows = directive.recording() != 0 && directive.recording() != recording_;
  if (phase_ == Phase::kIdle && detach_ &&
      (recording_follows || !tracer_->waits_to_detach() || now_ns >= detach_deadline_ns_)) {
    StopDetaching(recording_follows);
  }
  if (phase_ == Phase::kIdle && recording_follows) Prepare(directive);
  if (phase_ == Phase::kWaiting && MonotonicNs() >= std::max(directive.start_ns(), ready_ns_)) Begin();

  const bool force = directive.forced_flushes() > std::exchange(forced_flushes_, directive.forced_flushes());
  if (phase_ == Phase::kRecording) {
    if (tracer_ != nullptr) tracer_->DecodeCompleted();
    NoteRefusedProfiler();
    if (force || now_ns >= next_flush_ns_) {
      if (tracer_ != nullptr) tracer_->Flush(force);
      if (tracer_ != nullptr && tracer_->silence_ns() > kNotableSilenceNs && !std::exchange(noted_silence_, true)) {
        Note("CUPTI gave no record for 10 s or more: a kernel ran that long, or another profiler took the records");
      }
      call_stacks_.Resolve(outbox_);
      next_flush_ns_ = now_ns + kFlushPeriodNs;
    }
  }
  if (force) {
    collector_.Collect();
    outbox_.EditStatus([&](pb::AgentStatus& status) { status.set_flushes_done(forced_flushes_); });
  }
}

void Recorder::Prepare(const pb::Directive& directive) {
  recording_ = directive.recording();
  problem_.clear();
  if (tracer_ == nullptr) {
    const absl::StatusOr<Api> api = OpenApi(search_);
    if (!api.ok()) {
      problem_ = absl::StrCat("NCCL's operations are recorded, but no kernels or times: ", api.status().message());
    } else {
      on_new_exit_handlers_();
      tracer_ = new Tracer(*api, outbox_, backlog_bytes_);
      outbox_.EditProcess([&](pb::Process& process) { process.set_cupti_version(api->version); });
    }
  }
  absl::Status outcome;
  if (tracer_ != nullptr) {
    outbox_.EditProcess([&](pb::Process& process) { process.set_omits_memsets(directive.level() != pb::LEVEL_FULL); });
    outcome = tracer_->Prepare(directive.level(), directive.detach());
    if (!outcome.ok()) tracer_->Finish();
    detach_ = directive.detach();
  }
  collector_.Collect();  // What the ledger holds now belongs to no recording.
  outbox_.EditStatus([&](pb::AgentStatus& status) {
    status.set_recording(recording_);
    status.set_level(directive.level());
    status.clear_detach();
    status.set_problem(outcome.ok() ? problem_ : absl::StrCat(outcome.message()));
    status.set_state(outcome.ok() ? pb::AGENT_RECORDING : pb::AGENT_STOPPED);
  });
  ready_ns_ = MonotonicNs() + kSettleNs;
  if (outcome.ok()) phase_ = Phase::kWaiting;
}

void Recorder::Begin() {
  collector_.Collect();
  outbox_.BeginRecording(recording_);
  phase_ = Phase::kRecording;
  noted_silence_ = false;
  if (tracer_ == nullptr) {
    outbox_.NoteUncountedLoss(pb::RECORD_ACTIVITY);
    journal.epoch = ++epochs_;
  } else {
    const absl::Status outcome = tracer_->Enable(++epochs_, [this] { return WaitsToBegin(); });
    if (absl::IsUnavailable(outcome)) outbox_.NoteUncountedLoss(pb::RECORD_ACTIVITY);
    if (outcome.ok()) SetProblem("");
    if (!std::exchange(has_enabled_, true)) on_new_exit_handlers_();
    if (!outcome.ok()) return End(absl::StrCat(outcome.message()), 0);
  }
  pb::Records first;
  first.mutable_meta()->set_begin_ns(MonotonicNs());
  outbox_.Push(std::move(first));
  next_flush_ns_ = MonotonicNs() + kFlushPeriodNs;
  if (tracer_ == nullptr) return;
  if (!tracer_->sees_launch_callbacks()) {
    Note("another profiler holds CUPTI's callbacks, so operations were joined to kernels by thread and time");
  }
  // Inside cuInit there is no launch to hold.
  if (tracer_->held_ns() > kNotableHoldNs && recording_ != kSelfStarted) {
    Note(absl::StrCat("starting CUPTI held the job's launches for ", tracer_->held_ns() / kMillisecond, " ms"));
  }
}

bool Recorder::WaitsToBegin() {
  if (recording_ == kSelfStarted) return false;  // This is the job's own thread.
  SetProblem(kLateProblem);
  const ControlState::State state = control_.Await({}, 0);
  const int64_t now_ns = MonotonicNs();
  return !state.exiting && !IsOver(state.directive, recording_, now_ns) && !HasLostDaemon(state, now_ns);
}

void Recorder::NoteRefusedProfiler() {
  if (tracer_ != nullptr && tracer_->refused_a_profiler()) SetProblem(kRefusedProblem);
}

void Recorder::SetProblem(std::string_view problem) {
  if (problem_ == problem) return;
  problem_ = problem;
  outbox_.EditStatus([&](pb::AgentStatus& status) { status.set_problem(problem_); });
}

void Recorder::Drain(int64_t deadline_ns) {
  tracer_->Disable();
  while (MonotonicNs() < deadline_ns && !control_.Await({}, 0).exiting) {
    // Also lets a launch that was under way reach NCCL's events.
    std::this_thread::sleep_for(std::chrono::nanoseconds(2 * kPumpPeriodNs));
    tracer_->Flush(/*forced=*/false);
    if (tracer_->drained()) break;
  }
  tracer_->Finish();
  if (!tracer_->was_cut_off()) return;
  outbox_.NoteUncountedLoss(pb::RECORD_ACTIVITY);
  Note(
      "CUPTI's records stopped before the recording did, as they do when another profiler such as torch.profiler "
      "starts or stops; record again while none is running");
}

void Recorder::End(const std::string& problem, int64_t drain_ns) {
  if (phase_ == Phase::kWaiting) outbox_.BeginRecording(recording_);
  const int64_t end_ns = MonotonicNs();
  if (tracer_ != nullptr) Drain(end_ns + drain_ns);
  journal.epoch = 0;
  NoteRefusedProfiler();
  call_stacks_.Resolve(outbox_);
  sampler_.Flush();
  collector_.Collect();
  if (const uint32_t count = journal.shortened_names.exchange(0); count > 0) {
    Note(absl::StrCat("names were shortened or left out ", count, " times, being over 16 KiB or too many"));
  }
  if (!problem.empty()) Note(problem);
  outbox_.EditStatus([&](pb::AgentStatus& status) {
    status.set_state(tracer_ != nullptr ? pb::AGENT_STOPPED : pb::AGENT_WATCHING);
    status.set_problem(problem.empty() ? problem_ : problem);
    if (detach_) status.mutable_detach()->set_state(pb::Detach::WAITING);
  });
  outbox_.EndRecording(end_ns);
  phase_ = Phase::kIdle;
  detach_deadline_ns_ = MonotonicNs() + kDetachPatienceNs;
}

void Recorder::StopDetaching(bool recording_follows) {
  detach_ = false;
  const bool detached = tracer_->StopDetaching(recording_follows);
  has_enabled_ &= !detached;
  NoteRefusedProfiler();
  if (recording_follows) return;
  outbox_.EditStatus([&](pb::AgentStatus& status) {
    status.mutable_detach()->set_state(detached ? pb::Detach::DONE : pb::Detach::SKIPPED);
    if (detached) status.set_state(pb::AGENT_WATCHING);
    if (const char* reason = tracer_->detach_obstacle(); !detached && reason != nullptr)
      status.mutable_detach()->set_reason(reason);
  });
}

void Recorder::Note(const std::string& note) {
  pb::Records records;
  records.mutable_meta()->add_notes(note);
  outbox_.Push(std::move(records));
}

}  // namespace ndtrace::cupti
