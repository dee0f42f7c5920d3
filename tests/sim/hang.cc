#include "tests/sim/hang.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "tests/sim/random.h"
#include "tests/sim/recording.h"

namespace ndtrace::sim {
namespace {

class HangRun {
 public:
  HangRun(const Job& job, std::span<const HangFault> faults) : job_(job), runners_(job.world_size()) {
    for (int rank = 0; rank < job.world_size(); ++rank) {
      Runner& runner = runners_[rank];
      runner.tasks.resize(job.program(rank).size());
      for (const auto& [operation, instruction] : OperationsOf(job, rank)) {
        runner.tasks[instruction].operations.push_back(operation);
      }
    }
    for (const HangFault& fault : faults) Plant(fault);
    for (int rank = 0; rank < job.world_size(); ++rank) Renumber(rank);
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < job.world_size(); ++rank) {
        while (Launch(rank) || Execute(rank)) moved = true;
      }
    }
  }

  bool finished() const {
    return std::ranges::any_of(runners_, [](const Runner& runner) { return runner.launched == runner.tasks.size(); });
  }

  HungRank Result(int rank) const {
    const Runner& runner = runners_[rank];
    HungRank result;
    result.gpu.set_state(pb::GpuSnapshot::IDLE);
    for (size_t i = 0; i < runner.launched; ++i) {
      const Task& task = runner.tasks[i];
      if (!task.done && job_.program(rank)[i].kernels > 0 && result.gpu.state() == pb::GpuSnapshot::IDLE) {
        result.gpu.set_state(task.operations.empty() ? pb::GpuSnapshot::STUCK : pb::GpuSnapshot::COMMUNICATING);
        result.gpu.set_kernel(task.operations.empty() ? "gemm_bf16_tn_128x256" : "ncclDevKernel_Generic");
        if (!task.operations.empty()) result.gpu.set_operation(result.enqueued.size());
      }
      result.enqueued.insert(result.enqueued.end(), task.operations.begin(), task.operations.end());
    }
    if (!runner.fault) return result;
    const auto [kind, own_rank, at] = *runner.fault;
    if (kind == HangFault::kStop) result.state = pb::ProcessSnapshot::SUSPENDED;
    if (kind == HangFault::kKill) result.state = pb::ProcessSnapshot::DEAD;
    const bool halted = result.state != pb::ProcessSnapshot::RUNNING;
    result.erred = halted || runner.launched >= at + (kind != HangFault::kSleep);
    result.root = halted || (result.erred && runner.oldest >= at);
    return result;
  }

 private:
  // A communicator, the sender and receiver or else -1, and the place in their order.
  using CollectiveKey = std::tuple<uint64_t, int, int, uint64_t>;
  struct Participants {
    size_t started = 0;
    std::pair<uint8_t, uint64_t> call;
    bool disputed = false;
  };
  struct Task {
    std::vector<Operation> operations;
    std::vector<CollectiveKey> collectives;
    bool started = false;
    bool done = false;
  };
  struct Runner {
    std::vector<Task> tasks;
    std::optional<HangFault> fault;
    size_t launched = 0;
    size_t oldest = 0;  // Of the unfinished.

    bool HasFault(size_t at, HangFault::Kind first, HangFault::Kind last) const {
      return fault && fault->instruction == at && fault->kind >= first && fault->kind <= last;
    }
  };

  const Communicator& CommunicatorOf(int rank, const Operation& operation) const {
    return *job_.communicator(rank, static_cast<Role>(operation.communicator - 1));
  }

  void Plant(const HangFault& fault) {
    Runner& runner = runners_[fault.rank];
    runner.fault = fault;
    const auto task = runner.tasks.begin() + fault.instruction;
    if (fault.kind == HangFault::kSkip) task->operations.clear();
    if (fault.kind == HangFault::kOtherSize) task->operations[0].bytes += 4096;
    if (fault.kind != HangFault::kSwap) return;
    const auto other = std::find_if(task, runner.tasks.end(), [&](const Task& each) {
      return each.operations.size() == 1 && each.operations[0].communicator != task->operations[0].communicator;
    });
    if (other != runner.tasks.end()) std::swap(task->operations, other->operations);
  }

  // The ledger counts by function, but NCCL pairs a communicator's collectives by their order alone.
  void Renumber(int rank) {
    std::map<std::tuple<uint32_t, int, int>, uint64_t> counts;
    for (Task& task : runners_[rank].tasks) {
      for (Operation& operation : task.operations) {
        const Communicator& communicator = CommunicatorOf(rank, operation);
        const bool pairs = IsPointToPoint(operation.function);
        operation.sequence = counts[{operation.communicator, operation.function, pairs ? operation.peer : -1}]++;
        std::pair ends(communicator.RankOf(rank), operation.peer);
        if (operation.function == pb::FUNCTION_RECV) std::swap(ends.first, ends.second);
        task.collectives.push_back(
            pairs ? CollectiveKey{communicator.hash, ends.first, ends.second, operation.sequence}
                  : CollectiveKey{communicator.hash, -1, -1, counts[{operation.communicator, -1, -1}]++});
      }
    }
  }

  bool IsReady(int rank, size_t at) const {
    return std::ranges::all_of(job_.program(rank)[at].after, [&](int each) { return runners_[rank].tasks[each].done; });
  }

  bool Launch(int rank) {
    Runner& runner = runners_[rank];
    const std::span<const Instruction> program = job_.program(rank);
    const size_t before = runner.launched;
    int queued = 0;
    for (size_t i = runner.oldest; i < before; ++i) queued += program[i].kernels;
    for (size_t& at = runner.launched; at < program.size() && queued <= kQueueDepth; queued += program[at++].kernels) {
      if (runner.HasFault(at, HangFault::kSleep, HangFault::kKill)) break;
      if (program[at].kind == Instruction::kHostWait && program[at].work_ns == 0 && !IsReady(rank, at)) break;
    }
    return runner.launched > before;
  }

  bool CanEnd(int rank, const Task& task) {
    for (size_t i = 0; i < task.operations.size(); ++i) {
      const Operation& operation = task.operations[i];
      const Participants& participants = participants_[task.collectives[i]];
      const bool buffered = operation.function == pb::FUNCTION_SEND && operation.bytes <= kSendBufferBytes;
      const bool met =
          IsPointToPoint(operation.function)
              ? buffered || participants.started == 2
              : participants.started == CommunicatorOf(rank, operation).members.size() && !participants.disputed;
      if (!met) return false;
    }
    return true;
  }

  bool Execute(int rank) {
    Runner& runner = runners_[rank];
    bool moved = false;
    for (size_t at = runner.oldest; at < runner.launched; ++at) {
      Task& task = runner.tasks[at];
      if (task.done || (!task.started && !IsReady(rank, at))) continue;
      for (size_t i = 0; !task.started && i < task.operations.size(); ++i) {
        Participants& participants = participants_[task.collectives[i]];
        const std::pair call(task.operations[i].function, task.operations[i].bytes);
        participants.disputed |= std::exchange(participants.call, call) != call && participants.started > 0;
        ++participants.started;
      }
      task.done = !runner.HasFault(at, HangFault::kStuckKernel, HangFault::kStuckKernel) && CanEnd(rank, task);
      moved |= !std::exchange(task.started, true) || task.done;
    }
    while (runner.oldest < runner.launched && runner.tasks[runner.oldest].done) ++runner.oldest;
    return moved;
  }

  const Job& job_;
  std::vector<Runner> runners_;
  absl::flat_hash_map<CollectiveKey, Participants> participants_;
};

}  // namespace

std::optional<HangFault> RandomHangFault(const Job& job, HangFault::Kind kind, int step, uint64_t seed) {
  Random random({seed, 77});
  const int rank = random.Below(job.world_size());
  std::vector<size_t> suitable;
  for (size_t i = 0; i < job.program(rank).size(); ++i) {
    const Instruction& instruction = job.program(rank)[i];
    const bool collective =
        instruction.kind == Instruction::kCollective && instruction.function != pb::FUNCTION_ALL_TO_ALL;
    const bool needs_collective = kind >= HangFault::kSkip && kind <= HangFault::kSwap;
    if (instruction.step == step && (needs_collective ? collective : instruction.kind == Instruction::kKernels)) {
      suitable.push_back(i);
    }
  }
  if (suitable.empty()) return std::nullopt;
  return HangFault{kind, rank, suitable[random.Below(suitable.size())]};
}

std::optional<std::vector<HungRank>> RunUntilHung(const Job& job, std::span<const HangFault> faults) {
  const HangRun run(job, faults);
  if (run.finished()) return std::nullopt;
  std::vector<HungRank> ranks;
  ranks.reserve(job.world_size());
  for (int rank = 0; rank < job.world_size(); ++rank) ranks.push_back(run.Result(rank));
  return ranks;
}

}  // namespace ndtrace::sim
