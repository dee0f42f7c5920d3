#include "agent/agent.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "agent/core/collector.h"
#include "agent/core/control_state.h"
#include "agent/core/environment.h"
#include "agent/core/journal.h"
#include "agent/core/outbox.h"
#include "agent/cupti/recorder.h"
#include "agent/cupti/subscribers.h"
#include "agent/isolation.h"
#include "agent/nccl/patching.h"
#include "agent/nccl/site_plugin.h"
#include "agent/stacks/sampler.h"
#include "agent/uplink/uplink.h"
#include "base/clock.h"
#include "base/unix_socket.h"

namespace ndtrace {
namespace {

constexpr int kDefaultBufferKib = 32 << 10;
// The longest that a frozen daemon or a stuck CUPTI can delay the job's exit.
constexpr int64_t kExitWaitRecordingNs = 3 * kSecond;
constexpr int64_t kExitWaitWatchingNs = 300 * kMillisecond;

void OnExit(void* argument);

// Never destroyed: callbacks may come at any time up to the process's end.
struct Agent {
  const pid_t pid = getpid();
  // Half for buffers that CUPTI has filled, half for batches that wait for the daemon.
  const size_t buffer_bytes = size_t{1024} * NumberVariable("NDTRACE_BUFFER_KIB").value_or(kDefaultBufferKib);
  std::atomic<bool> exit_began = false;
  ControlState control;
  Outbox outbox{DescribeProcess(), buffer_bytes / 2};
  Collector collector{outbox};
  stacks::Sampler sampler{control, outbox, !FlagVariable("NDTRACE_NO_STACKS")};
  cupti::Recorder recorder{control,
                           outbox,
                           collector,
                           sampler,
                           {std::string(Variable("NDTRACE_CUPTI")), std::string(Variable("CUDA_HOME"))},
                           buffer_bytes / 2,
                           // Exit handlers run last first, and the final flush must come before CUPTI's own.
                           [this] { RunAtExit(OnExit, this); }};
  Uplink uplink{
      AgentSocket(Variable("NDTRACE_RUNTIME_DIR").empty() ? kDefaultRuntimeDir : Variable("NDTRACE_RUNTIME_DIR")),
      control, outbox, collector};
};

// Points NCCL at this library, and NVTX unless the site has pointed it elsewhere. Both read their variable later.
void RegisterPlugins() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&StartAgent), &self) == 0) return;
  const std::string path = std::filesystem::absolute(self.dli_fname);
  nccl::TakePluginSlot(path);
  if (Variable("NVTX_INJECTION64_PATH").empty()) SetVariable("NVTX_INJECTION64_PATH", path);
}

void StartThread(Agent& agent, const char* name, void (*run)(Agent&), bool ControlState::State::*done) {
  const auto fail = [&agent, done](const std::exception& error) {
    journal.failed = true;
    journal.epoch = 0;
    agent.control.Set(done);
    agent.outbox.EditStatus([&](pb::AgentStatus& status) { status.set_problem(error.what()); });
  };
  try {
    std::thread([&agent, name, run, done, fail] {
      pthread_setname_np(pthread_self(), name);
      try {
        run(agent);
        agent.control.Set(done);
      } catch (const std::exception& error) {
        fail(error);
      }
    }).detach();
  } catch (const std::exception& error) {
    fail(error);
  }
}

void OnExit(void* argument) {
  Agent& agent = *static_cast<Agent*>(argument);
  if (getpid() != agent.pid) return;  // A forked child has none of the agent's threads.
  if (agent.exit_began.exchange(true)) return;
  ControlState::State state = agent.control.Await({}, 0);
  const bool has_records = journal.epoch != 0 || state.directive.recording() != 0;
  const int64_t deadline_ns = MonotonicNs() + (has_records ? kExitWaitRecordingNs : kExitWaitWatchingNs);
  agent.control.Set(&ControlState::State::exiting);
  while (!(state.recorder_done && state.uplink_done) && MonotonicNs() < deadline_ns) {
    state = agent.control.Await(state, deadline_ns - MonotonicNs());
  }
}

}  // namespace

bool AgentDisabled() {
  // The driver's own programs, such as the MPS server, inherit the job's variables but are no part of it.
  return FlagVariable("NDTRACE_DISABLE") || std::string_view(program_invocation_short_name).starts_with("nvidia-");
}

void StartAgent() {
  if (AgentDisabled() || journal.injected.exchange(true)) return;
  // The threads that start from here, gRPC's and CUPTI's too, take none of the job's signals.
  sigset_t all;
  sigset_t saved;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &saved);
  const absl::Cleanup unblock = [&] { pthread_sigmask(SIG_SETMASK, &saved, nullptr); };
  Agent& agent = *new Agent;
  RegisterPlugins();
  nccl::BeginPatching(cupti::WrapSubscribe);
  if (FlagVariable("NDTRACE_START")) {
    pb::Directive directive;
    directive.set_recording(kSelfStarted);
    directive.set_level(Variable("NDTRACE_LEVEL") == "full" ? pb::LEVEL_FULL : pb::LEVEL_KERNELS);
    agent.control.Edit([&](ControlState::State& state) { state.directive = directive; });
    agent.recorder.BeginNow(directive);
  }
  StartThread(
      agent, "ndtrace-record", [](Agent& a) { a.recorder.Run(); }, &ControlState::State::recorder_done);
  StartThread(
      agent, "ndtrace-uplink", [](Agent& a) { a.uplink.Run(); }, &ControlState::State::uplink_done);
  StartThread(
      agent, "ndtrace-stacks", [](Agent& a) { a.sampler.Run(); }, &ControlState::State::sampler_done);
  RunAtExit(OnExit, &agent);
  // The exiting thread's own objects are destroyed before any handler runs, even one that CUPTI is just registering.
  if (gettid() == agent.pid) thread_local const absl::Cleanup before_handlers = [&agent] { OnExit(&agent); };
}

}  // namespace ndtrace
