#include "daemon/node/monitor/stack_requests.h"

#include <algorithm>
#include <vector>

#include "proto/stack_table.h"

namespace ndtrace {
namespace {

constexpr int64_t kStacksWaitNs = kSecond;
// This keeps the stacks of a very large job to some 64 MiB.
constexpr size_t kStackBytesOfAJob = size_t{64} << 20;
constexpr size_t kMostStackBytes = size_t{128} << 10;

pb::ProcessStacks WithProblem(const char* problem) {
  pb::ProcessStacks stacks;
  stacks.set_problem(problem);
  return stacks;
}

}  // namespace

pb::ProcessStacks TrimStacks(const pb::ProcessStacks& stacks, size_t most_bytes) {
  if (stacks.ByteSizeLong() <= most_bytes) return stacks;
  StackTable all, kept;
  const absl::StatusOr<std::vector<uint32_t>> numbers = all.Merge(stacks.table());
  pb::ProcessStacks trimmed = WithProblem("some threads or outer frames are left out, for their size");
  std::vector<pb::ThreadStack> threads(stacks.threads().begin(), stacks.threads().end());
  const auto order = [](const pb::ThreadStack& thread) {
    return std::tuple(!thread.main() || thread.child() != 0, thread.stack() == 0, thread.child() != 0);
  };
  std::stable_sort(threads.begin(), threads.end(), [&](const auto& a, const auto& b) { return order(a) < order(b); });
  size_t thread_bytes = 0;
  for (pb::ThreadStack& thread : threads) {
    thread_bytes += thread.ByteSizeLong();
    if (!numbers.ok() || thread.stack() >= numbers->size() || thread_bytes + kept.bytes() > most_bytes) break;
    std::vector<StackFrame> frames = all.Frames((*numbers)[thread.stack()]);
    size_t count = 0;
    for (size_t bytes = thread_bytes + kept.bytes(); count < frames.size() && bytes <= most_bytes; ++count)
      bytes += frames[count].function.size() + frames[count].file.size();
    frames.resize(count);
    thread.set_stack(kept.Add(frames));
    *trimmed.add_threads() = thread;
  }
  *trimmed.mutable_table() = kept.message();
  return trimmed;
}

std::map<uint64_t, pb::ProcessStacks> RequestStacks(const JobTable& jobs, const LockedJob& job) {
  std::map<uint64_t, pb::ProcessStacks> answers;
  std::map<uint64_t, uint32_t> awaited;  // Each one's request.
  const HostTime began = jobs.now();
  for (auto& [instance, process] : job->processes) {
    if (process.ended() || process.is_launcher()) continue;
    if (!process.status.gives_stacks()) {
      answers[instance] = WithProblem("its agent is too old to give stacks");
      continue;
    }
    answers[instance] = WithProblem("its agent did not answer in time");
    if (process.State(began) == pb::PROCESS_UNRESPONSIVE || process.State(began) == pb::PROCESS_OFF) continue;
    // The numbers of a daemon that was restarted must not repeat the last one's.
    if (process.stack_requests == 0) process.stack_requests = RandomId() >> 33;
    awaited[instance] = ++process.stack_requests;
    ++process.stack_waiters;
  }
  const auto has_answered = [](const TracedProcess& process, uint32_t request) {
    return process.stacks && process.stacks->request() >= request;
  };
  jobs.Await(job, [&] {
    return jobs.now() >= began + kStacksWaitNs || std::ranges::all_of(awaited, [&](const auto& each) {
             const TracedProcess* process = job->FindProcess(each.first);
             return process == nullptr || process->ended() || has_answered(*process, each.second);
           });
  });
  for (const auto& [instance, request] : awaited) {
    TracedProcess* process = job->FindProcess(instance);
    if (process == nullptr) continue;
    const size_t share = kStackBytesOfAJob / std::max(process->world_size, 1);
    if (has_answered(*process, request))
      answers[instance] = TrimStacks(*process->stacks, std::min(share, kMostStackBytes));
    if (--process->stack_waiters <= 0) process->stacks.reset();
  }
  return answers;
}

}  // namespace ndtrace
