#include "daemon/analysis/what_if/dependencies.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/sorting.h"
#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr int kNoTask = -1;
// A host that waited for the GPU and has nothing else to do launches again within this time.
constexpr int64_t kWakeUpNs = 200 * kMicrosecond;
// A task that starts within this time of being ready did not wait, whatever else ended just then.
constexpr int64_t kCoincidenceNs = 30 * kMicrosecond;
constexpr int64_t kLastKernelsNs = 200 * kMicrosecond;
// This many tasks that were launched later are passed over in the search for the one that a task waited for.
constexpr int kMostLaterTasks = 8;
// CUDA blocks a host that is about 1,024 commands ahead, and events are commands too.
constexpr int64_t kKernelsInFullQueue = 640;

// Tasks by their number.
struct Dependencies {
  int sync = kNoTask;
  std::array<int, 3> after = {kNoTask, kNoTask, kNoTask};
};

bool ReducesGradients(Phase phase) { return phase == Phase::kGradsAllReduce || phase == Phase::kGradsReduceScatter; }
bool OnlySends(Phase phase) { return phase == Phase::kForwardSend || phase == Phase::kBackwardSend; }
bool RunsInBackground(Phase phase) {
  return ReducesGradients(phase) || IsPipelinePhase(phase) || phase == Phase::kParamsAllGather;
}

// Gives each task a slot from its first event to the last that reads it, and makes dependencies refer to those.
void AssignSlots(std::span<const Dependencies> dependencies, RankTasks& rank) {
  const auto for_each_used = [&](TaskEvent event, auto visit) {
    const Dependencies& of = dependencies[event.task];
    if (event.kind == TaskEvent::kLaunch && of.sync != kNoTask) visit(of.sync);
    for (const int task : of.after) {
      if (event.kind == TaskEvent::kStart && task != kNoTask) visit(task);
    }
    visit(event.task);
  };
  std::vector<uint32_t> uses(rank.tasks.size());
  for (const TaskEvent event : rank.events) for_each_used(event, [&](int task) { ++uses[task]; });
  std::vector<uint16_t> vacant;
  for (const TaskEvent event : rank.events) {
    if (uint16_t& slot = rank.tasks[event.task].slot; slot == Task::kOrigin) {
      if (vacant.empty()) vacant.push_back(rank.slots++);
      slot = vacant.back();
      vacant.pop_back();
    }
    for_each_used(event, [&](int task) {
      if (--uses[task] == 0) vacant.push_back(rank.tasks[task].slot);
    });
  }
  const auto slot_of = [&](int task) { return task == kNoTask ? Task::kOrigin : rank.tasks[task].slot; };
  for (size_t task = 0; task < rank.tasks.size(); ++task) {
    rank.tasks[task].sync = slot_of(dependencies[task].sync);
    std::ranges::transform(dependencies[task].after, rank.tasks[task].after.begin(), slot_of);
  }
  if (rank.slots > UINT16_MAX) rank = {};  // No GPU has so many tasks under way, so their times are wrong.
}

class DependencyFinder {
 public:
  DependencyFinder(std::span<const TaskRecord> records, RankTasks& rank)
      : records_(records), rank_(rank), tasks_(rank.tasks), dependencies_(records.size()), by_end_(records.size()) {
    std::iota(by_end_.begin(), by_end_.end(), 0);
    SortMostlySorted(by_end_, 0, [&](int a, int b) { return records[a].end_ns < records[b].end_ns; });
  }

  void Run() {
    FollowHost();
    FollowStreams();
    FollowGpu();
    AssignSlots(dependencies_, rank_);
  }

 private:
  int64_t EndOf(int task) const { return task == kNoTask ? int64_t{rank_.start} : records_[task].end_ns; }

  // The host's time for one launch when it neither pauses nor waits.
  double UsualLaunchNs() const {
    std::vector<std::pair<double, uint32_t>> paces;
    const TaskRecord* before = nullptr;
    int64_t kernels = 0;
    for (size_t task = 0; task < tasks_.size(); ++task) {
      if (!tasks_[task].launched) continue;
      if (before != nullptr && before->kernels > 0 && !before->copies_to_host) {
        paces.emplace_back(Share(records_[task].launch_ns - before->launch_ns, before->kernels), before->kernels);
        kernels += before->kernels;
      }
      before = &records_[task];
    }
    std::ranges::sort(paces);
    for (const auto& [ns, count] : paces) {
      if ((kernels -= 2 * int64_t{count}) <= 0) return ns;
    }
    return 0;
  }

  // Splits the time between launches into the host's own, and its waits for the GPU. A host that took longer than usual
  // while a task ended is taken to have waited for that task.
  void FollowHost() {
    const double usual_launch_ns = UsualLaunchNs();
    int before = kNoTask, last_ended = kNoTask, last_in_foreground = kNoTask;
    int64_t queued = 0;
    auto ending = by_end_.begin();
    for (int task = 0; task < std::ssize(tasks_); queued += records_[task++].kernels) {
      if (!tasks_[task].launched) continue;
      const int64_t launch_ns = records_[task].launch_ns;
      for (; ending != by_end_.end() && EndOf(*ending) <= launch_ns; ++ending) {
        queued -= records_[last_ended = *ending].kernels;
        if (!RunsInBackground(tasks_[*ending].phase) && !records_[*ending].beside_compute) last_in_foreground = *ending;
      }
      TaskTimes& times = tasks_[task].times;
      if (before == kNoTask) {
        rank_.host_start_ns = std::min<int64_t>(launch_ns - EndOf(kNoTask), 0);
        times.host_ns = std::max<int64_t>(launch_ns - EndOf(kNoTask), 0);
        before = task;
        continue;
      }
      const TaskRecord& previous = records_[before];
      // The last work to end, with nothing left in the queue, is what a device's synchronisation waits for.
      const bool woke = queued == 0 && launch_ns - EndOf(last_ended) < kWakeUpNs;
      const int sync = woke ? last_ended : last_in_foreground;
      const int64_t between_ns = launch_ns - previous.launch_ns, after_sync_ns = launch_ns - EndOf(sync);
      const double launching_ns = usual_launch_ns * previous.kernels + previous.starved_ns;
      const bool blocked = queued >= kKernelsInFullQueue && after_sync_ns >= 0;
      const bool waited = after_sync_ns >= 0 && after_sync_ns < between_ns &&
                          (previous.copies_to_host || between_ns > launching_ns + kWakeUpNs);
      times.host_ns = blocked ? 0 : waited ? std::min<double>(between_ns, launching_ns + after_sync_ns) : between_ns;
      if (blocked || waited) {
        dependencies_[task].sync = sync;
        times.after_sync_ns = after_sync_ns;
        tasks_[task].surely_synchronised = previous.copies_to_host;
      }
      SetStarvation(before, times.host_ns);
      before = task;
    }
    if (before != kNoTask) SetStarvation(before, records_[before].end_ns - records_[before].launch_ns);
  }

  // The GPU cannot have waited for a launch after the host was done with the task, which took `launching_ns`.
  void SetStarvation(int task, double launching_ns) {
    const TaskRecord& record = records_[task];
    if (record.starved_ns == 0) return;
    TaskTimes& times = tasks_[task].times;
    times.tail_ns = std::clamp<double>(record.end_ns - record.launch_ns - launching_ns, 0, times.work_ns);
    times.starved_after_launch_ns = record.end_ns - record.launch_ns - double{times.tail_ns};
    times.starved_after_start_ns = record.end_ns - record.start_ns - double{times.tail_ns};
  }

  void Depend(int task, int on) {
    if (on == kNoTask || records_[on].start_ns >= records_[task].start_ns) return;
    // An event may come before the last small kernels of a run.
    if (EndOf(on) > records_[task].start_ns + (tasks_[on].communicates() ? 0 : kLastKernelsNs)) return;
    std::array<int, 3>& after = dependencies_[task].after;
    if (std::ranges::count(after, on) > 0) return;
    // If there are too many, the one that ended first is the least likely to matter.
    int& least =
        *std::ranges::min_element(after, {}, [&](int each) { return each == kNoTask ? INT64_MIN : EndOf(each); });
    if (least == kNoTask || EndOf(least) < EndOf(on)) least = on;
  }

  // Whether `compute` needs the result of a transfer that was launched before it, and had ended when it began.
  bool Needs(int compute, int transfer, int last_gather) const {
    const Phase phase = tasks_[transfer].phase;
    if (ReducesGradients(phase) || OnlySends(phase)) {
      return tasks_[compute].phase == Phase::kOptimizer || tasks_[compute].step != tasks_[transfer].step;
    }
    // Parameters are fetched a layer ahead, so a late host finds them there before the layer that needs them.
    return phase != Phase::kParamsAllGather || transfer != last_gather || !tasks_[compute].launched ||
           records_[compute].launch_ns < EndOf(transfer);
  }

  // Adds what follows from the order of launches: a task waits for its stream, a transfer for the compute that made its
  // input, and compute for the transfers whose results it needs.
  void FollowStreams() {
    std::vector<int> last_on_streams, unused;  // Transfers. None has used the result of those in `unused`.
    int last_compute = kNoTask, last_gather = kNoTask;
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      const TaskRecord& record = records_[task];
      const auto on_stream =
          std::ranges::find(last_on_streams, record.stream, [&](int t) { return records_[t].stream; });
      if (on_stream != last_on_streams.end()) Depend(task, *on_stream);
      Depend(task, last_compute);
      if (tasks_[task].communicates()) {
        (on_stream == last_on_streams.end() ? last_on_streams.emplace_back() : *on_stream) = task;
        if (tasks_[task].phase == Phase::kParamsAllGather) last_gather = task;
        unused.push_back(task);
      } else if (!record.beside_compute) {
        last_compute = task;
        std::erase_if(unused, [&](int transfer) {
          const bool needed = EndOf(transfer) <= record.start_ns && Needs(task, transfer, last_gather);
          if (needed) Depend(task, transfer);
          return needed;
        });
      }
      if (unused.size() > kMostUnused) unused.erase(unused.begin());
    }
  }

  // Goes through the starts in order of time. A task that was launched and had its stream, but started only after
  // an earlier one had ended, waited for that one's event. One that was launched later than that shows no dependency.
  void FollowGpu() {
    std::vector<int> by_start(tasks_.size());
    std::iota(by_start.begin(), by_start.end(), 0);
    SortMostlySorted(by_start, 0, [&](int a, int b) { return records_[a].start_ns < records_[b].start_ns; });
    auto ending = by_end_.begin();
    int next_launch = 0;
    const auto end_until = [&](int64_t time_ns) {
      for (; ending != by_end_.end() && EndOf(*ending) <= time_ns; ++ending) {
        if (tasks_[*ending].communicates()) Emit(*ending, TaskEvent::kEnd);
      }
    };
    for (const int task : by_start) {
      const TaskRecord& record = records_[task];
      end_until(record.start_ns);
      for (; tasks_[task].launched && next_launch <= task; ++next_launch) {
        if (tasks_[next_launch].launched) Emit(next_launch, TaskEvent::kLaunch);
      }
      Emit(task, TaskEvent::kStart);

      const int64_t launched_ns = tasks_[task].launched ? record.launch_ns + kUsualLatencyNs : INT64_MIN;
      const auto ready_ns = [&] {
        int64_t ns = EndOf(kNoTask);
        for (const int each : dependencies_[task].after) ns = std::max(ns, EndOf(each));
        return ns;
      };
      const int64_t held_from_ns = std::max(launched_ns, ready_ns()) + kCoincidenceNs;
      for (auto ended = ending; ended != by_end_.begin() && EndOf(*--ended) > held_from_ns;) {
        if (*ended > task && ending - ended < kMostLaterTasks) continue;
        if (*ended < task) Depend(task, *ended);
        break;
      }
      TaskTimes& times = tasks_[task].times;
      const bool late = launched_ns > ready_ns();
      times.latency_ns = late ? record.start_ns - record.launch_ns : kUsualLatencyNs;
      times.gap_ns = late ? std::min<int64_t>(record.start_ns - ready_ns(), 0) : record.start_ns - ready_ns();
    }
    end_until(INT64_MAX);
  }

  void Emit(uint32_t task, TaskEvent::Kind kind) { rank_.events.push_back({task, kind}); }

  // Of a long series of reductions or sends, the later ones stand for the earlier ones on their streams.
  static constexpr size_t kMostUnused = 16;

  const std::span<const TaskRecord> records_;
  RankTasks& rank_;
  std::vector<Task>& tasks_;
  std::vector<Dependencies> dependencies_;
  std::vector<int> by_end_;
};

}  // namespace

void InferDependencies(std::span<const TaskRecord> records, RankTasks& rank) { DependencyFinder(records, rank).Run(); }

void ChainAsRecorded(std::span<const TaskRecord> records, RankTasks& rank) {
  std::vector<Dependencies> dependencies(records.size());
  Dependencies before;
  for (uint32_t first = 0, end = 0; first < records.size(); first = end) {
    for (++end; end < records.size() && records[end].fused;) ++end;
    Dependencies next;
    for (uint32_t task = first; task < end; ++task) {
      dependencies[task] = before;
      next.after[(task - first) % next.after.size()] = task;
      rank.events.push_back({task, TaskEvent::kStart});
    }
    for (uint32_t task = first; task < end; ++task) {
      if (rank.tasks[task].communicates()) rank.events.push_back({task, TaskEvent::kEnd});
    }
    before = next;
  }
  AssignSlots(dependencies, rank);
}

}  // namespace ndtrace
