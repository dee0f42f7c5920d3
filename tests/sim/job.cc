#include "tests/sim/job.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "tests/sim/random.h"

namespace ndtrace::sim {
namespace {

constexpr int64_t kJobStartNs = 100'000 * kSecond;
constexpr int64_t kLaunchToStartNs = 5 * kMicrosecond;
constexpr int64_t kBetweenKernelsNs = 1'200;
constexpr double kBytesPerNsInHost = 200;
constexpr double kBytesPerNsBetweenHosts = 40;
constexpr double kNsPerBlock = 250;
constexpr int64_t kPending = -1;
// Kernels in a run take these shares of time in turn.
constexpr std::array kKernelWeights = {1.6, 0.3, 1.9, 0.2};

// Keeps the draws for different purposes apart.
enum Draw : uint64_t {
  kGpuDraw,
  kKernelDraw,
  kHostDraw,
  kLinkDraw,
  kEndDraw,
  kClockDraw,
  kRouteDraw,
  kHashDraw,
  kFaultDraw,
  kJitterDraw
};

// A run of kernels whose first has the given launch and start.
void RunKernels(int count, int64_t launch_gap_ns, double work_ns, double blocks, const Timing& timing, auto visit) {
  double weights = 0;
  for (int i = 0; i < count; ++i) weights += kKernelWeights[i % kKernelWeights.size()];
  int64_t ready_ns = timing.start_ns;
  for (int i = 0; i < count; ++i) {
    const double share = kKernelWeights[i % kKernelWeights.size()] / weights;
    const int64_t launch_ns = timing.launch_ns + i * launch_gap_ns;
    const int64_t start_ns = std::max(ready_ns, launch_ns + kLaunchToStartNs);
    const int64_t end_ns = start_ns + static_cast<int64_t>(work_ns * share) + 1;
    visit(Kernel{i, launch_ns, start_ns, end_ns, static_cast<uint64_t>(blocks * share) + 1});
    ready_ns = end_ns + kBetweenKernelsNs;
  }
}

}  // namespace

// Takes each rank through its program until it needs the end of a kernel whose peers have not all started.
class Job::Engine {
 public:
  explicit Engine(Job& job) : job_(job), config_(job.config_), hosts_(job.world_size()) {}

  absl::Status Run() {
    for (int rank = 0; rank < job_.world_size(); ++rank) {
      job_.timings_.emplace_back(job_.program(rank).size());
      hosts_[rank].now_ns = kJobStartNs + Jitter({kHostDraw, static_cast<uint64_t>(rank)}, 2 * kMillisecond);
      Wake(rank);
    }
    for (; !runnable_.empty(); runnable_.pop_front()) {
      const int rank = runnable_.front();
      Host& host = hosts_[rank];
      while (host.next < job_.program(rank).size() && Execute(rank)) ++host.next;
      host.queued = false;
    }
    for (int rank = 0; rank < job_.world_size(); ++rank) {
      const auto pending = [](const Timing& timing) { return timing.end_ns == kPending; };
      if (hosts_[rank].next < job_.program(rank).size() || std::ranges::any_of(job_.timings(rank), pending)) {
        return absl::FailedPreconditionError(absl::StrCat("rank ", rank, " deadlocks in ", job_.layout().ToString()));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Host {
    size_t next = 0;
    size_t oldest = 0;  // The first instruction that may still be in CUDA's queue,
    int in_queue = 0;   // and the kernels from there on.
    int64_t now_ns = 0;
    bool queued = false;
  };
  struct Arrival {
    int rank;
    size_t instruction;
  };
  // A kernel of sends and receives that has not ended.
  struct OpenKernel {
    size_t transfers = 0;
    int64_t end_ns = 0;
  };

  Timing& TimingOf(const Arrival& arrival) { return job_.timings_[arrival.rank][arrival.instruction]; }

  int64_t Jitter(std::initializer_list<uint64_t> keys, int64_t up_to_ns) const {
    return static_cast<int64_t>(Random({config_.seed, Random(keys).Next()}).Uniform(0, config_.noise * up_to_ns));
  }

  void Wake(int rank) {
    if (!std::exchange(hosts_[rank].queued, true)) runnable_.push_back(rank);
  }

  // Returns false, with nothing changed that matters, if it has to be tried again.
  bool Execute(int rank) {
    Host& host = hosts_[rank];
    const std::span<const Instruction> program = job_.program(rank);
    std::vector<Timing>& timings = job_.timings_[rank];
    const Instruction& instruction = program[host.next];
    const bool slow_host = config_.fault.rank == rank && config_.fault.size > 0 && job_.FaultShowsIn(instruction.step);
    const bool skipped = instruction.kind == Instruction::kHostWait &&
                         ((instruction.work_ns > 0 && !slow_host) || !job_.Runs(rank, instruction));
    int64_t ready_ns = 0;
    for (const int earlier : skipped ? std::span<const int>() : instruction.after) {
      if (timings[earlier].end_ns == kPending) return false;
      ready_ns = std::max(ready_ns, timings[earlier].end_ns + kBetweenKernelsNs);
    }
    for (; host.in_queue > kQueueDepth; host.in_queue -= program[host.oldest++].kernels) {
      if (timings[host.oldest].end_ns == kPending) return false;
      host.now_ns = std::max(host.now_ns, timings[host.oldest].end_ns);
    }
    host.in_queue += instruction.kernels;

    Timing& timing = timings[host.next];
    timing.launch_ns = host.now_ns;
    if (instruction.kernels == 0) {
      timing.start_ns = host.now_ns;
      timing.end_ns = host.now_ns = std::max(host.now_ns, ready_ns) + (skipped ? 0 : HostPauseNs(rank, instruction));
      return true;
    }
    if (!job_.Runs(rank, instruction)) {
      timing.start_ns = timing.end_ns = ready_ns;
      return true;
    }
    const Pace pace = job_.PaceOf(rank, host.next);
    timing.start_ns = std::max(ready_ns, timing.launch_ns + kLaunchToStartNs);
    host.now_ns += pace.launch_ns * instruction.kernels;
    timing.end_ns = kPending;
    if (instruction.kind == Instruction::kCollective) {
      EnterCollective({rank, host.next}, instruction);
    } else if (instruction.kind == Instruction::kTransfers) {
      EnterTransfers({rank, host.next}, instruction);
    } else {
      RunKernels(instruction.kernels, pace.launch_ns, pace.work_ns, pace.blocks, timing,
                 [&](const Kernel& kernel) { timing.end_ns = kernel.end_ns; });
    }
    return true;
  }

  int64_t HostPauseNs(int rank, const Instruction& instruction) const {
    if (instruction.kind != Instruction::kBeginStep) {
      return kMicrosecond + instruction.pause_ns + static_cast<int64_t>(config_.fault.size * instruction.work_ns);
    }
    const Layout& layout = job_.layout();
    const int64_t compute_ns = 3 * layout.layer_ns * layout.layers * layout.chunks * (layout.microbatches + layout.pp);
    Random random({config_.seed, kHostDraw, static_cast<uint64_t>(rank), static_cast<uint64_t>(instruction.step)});
    double pause_ns = 50.0 * kMicrosecond * (1 + config_.noise * random.Uniform(0, 2));
    if (random.Chance(0.01)) pause_ns += config_.noise * random.Uniform(0, 0.1) * compute_ns;  // Garbage collection.
    if (const Fault& fault = config_.fault; fault.kind == Fault::kPauses && job_.FaultShowsIn(instruction.step)) {
      const int turn = instruction.step / std::max(fault.period, 1) % job_.world_size();
      if (rank == (fault.rank >= 0 ? fault.rank : turn)) pause_ns += fault.size * compute_ns;
    }
    // Compiling, tuning and allocating.
    if (instruction.step < config_.warm_up_steps)
      pause_ns += 3.0 * compute_ns * (config_.warm_up_steps - instruction.step);
    return static_cast<int64_t>(pause_ns);
  }

  int64_t TransferNs(double bytes, bool crosses_hosts, bool slow, const Arrival& first) const {
    Random random({config_.seed, kLinkDraw, static_cast<uint64_t>(first.rank), first.instruction});
    double ns = crosses_hosts ? 20.0 * kMicrosecond + bytes / kBytesPerNsBetweenHosts
                              : 8.0 * kMicrosecond + bytes / kBytesPerNsInHost;
    ns *= 1 + config_.noise * (0.06 * std::abs(random.Bell()) + (random.Chance(0.01) ? random.Uniform(0, 2) : 0));
    slow = slow && job_.FaultShowsIn(job_.program(first.rank)[first.instruction].step);
    return static_cast<int64_t>(slow ? ns * (1 + config_.fault.size) : ns);
  }

  bool HasSlowLink(int rank) const { return config_.fault.kind == Fault::kSlowLink && config_.fault.rank == rank; }

  // A communicator has one stream on each rank, so its members are never in two collectives at once.
  void EnterCollective(const Arrival& arrival, const Instruction& instruction) {
    const Communicator& communicator = *job_.communicator(arrival.rank, instruction.role);
    std::vector<Arrival>& arrivals = collectives_[communicator.hash];
    arrivals.push_back(arrival);
    const size_t size = communicator.members.size();
    if (arrivals.size() < size) return;

    int64_t all_started_ns = 0;
    for (const Arrival& each : arrivals) all_started_ns = std::max(all_started_ns, TimingOf(each).start_ns);
    const double copies = instruction.function == pb::FUNCTION_ALL_REDUCE ? 2.0 * (size - 1) / size
                          : instruction.function == pb::FUNCTION_BROADCAST || instruction.to_next_only ? 1.0
                                                                                                       : size - 1.0;
    const bool slow = std::ranges::any_of(communicator.members, [&](int rank) { return HasSlowLink(rank); });
    const int64_t end_ns = all_started_ns + TransferNs(copies * instruction.bytes, communicator.crosses_hosts, slow,
                                                       *std::ranges::min_element(arrivals, {}, &Arrival::rank));
    for (const Arrival& each : arrivals) {
      Timing& timing = TimingOf(each);
      timing.wait_ns = all_started_ns - timing.start_ns;
      timing.end_ns = end_ns + Jitter({kEndDraw, static_cast<uint64_t>(each.rank), each.instruction}, 3 * kMicrosecond);
      Wake(each.rank);
    }
    arrivals.clear();
  }

  void EnterTransfers(const Arrival& arrival, const Instruction& instruction) {
    open_[{arrival.rank, arrival.instruction}].transfers = instruction.transfers.size();
    const uint64_t hash = job_.communicator(arrival.rank, instruction.role)->hash;
    const bool buffered = instruction.bytes <= kSendBufferBytes;
    for (const Instruction::Transfer& transfer : instruction.transfers) {
      const int peer = Neighbour(job_.layout(), arrival.rank, instruction.axis, transfer.steps);
      const auto transfer_ns = [&](const Arrival& send) {
        return TransferNs(instruction.bytes, job_.HostOf(peer) != job_.HostOf(arrival.rank),
                          HasSlowLink(peer) || HasSlowLink(arrival.rank), send);
      };
      const int64_t start_ns = TimingOf(arrival).start_ns;
      if (transfer.sends && buffered) EndTransfer(arrival, start_ns, transfer_ns(arrival));
      // A channel's queue holds either sends or receives.
      std::deque<Arrival>& queue =
          channels_[{hash, transfer.sends ? arrival.rank : peer, transfer.sends ? peer : arrival.rank}];
      if (queue.empty() || queue.front().rank == arrival.rank) {
        queue.push_back(arrival);
        continue;
      }
      const Arrival send = transfer.sends ? arrival : queue.front();
      const Arrival receive = transfer.sends ? queue.front() : arrival;
      queue.pop_front();
      const int64_t both_started_ns = std::max(TimingOf(send).start_ns, TimingOf(receive).start_ns);
      EndTransfer(receive, both_started_ns, transfer_ns(send));
      if (!buffered) EndTransfer(send, both_started_ns, transfer_ns(send));
    }
  }

  void EndTransfer(const Arrival& arrival, int64_t from_ns, int64_t transfer_ns) {
    const auto open = open_.find({arrival.rank, arrival.instruction});
    Timing& timing = TimingOf(arrival);
    timing.wait_ns = std::max(timing.wait_ns, from_ns - timing.start_ns);
    open->second.end_ns = std::max(open->second.end_ns, from_ns + transfer_ns);
    if (--open->second.transfers > 0) return;
    timing.end_ns = open->second.end_ns;
    open_.erase(open);
    Wake(arrival.rank);
  }

  Job& job_;
  const Config& config_;
  std::vector<Host> hosts_;
  std::deque<int> runnable_;
  absl::flat_hash_map<uint64_t, std::vector<Arrival>> collectives_;
  absl::flat_hash_map<std::tuple<uint64_t, int, int>, std::deque<Arrival>> channels_;
  absl::flat_hash_map<std::pair<int, size_t>, OpenKernel> open_;
};

int Communicator::RankOf(int global_rank) const {
  return std::ranges::lower_bound(members, global_rank) - members.begin();
}

absl::StatusOr<Job> Job::Plan(const Config& config) {
  NDT_RETURN_IF_ERROR(Validate(config));
  Job job(config);
  for (int stage = 0; stage < config.layout.pp; ++stage) job.programs_.push_back(BuildProgram(config, stage));
  job.MakeCommunicators();
  return job;
}

absl::StatusOr<Job> Job::Run(const Config& config) {
  NDT_ASSIGN_OR_RETURN(Job job, Plan(config));
  NDT_RETURN_IF_ERROR(Engine(job).Run());
  job.record_from_ns_ = config.record_from == 0 ? kJobStartNs : job.HostTimeAt(config.record_from);
  job.record_to_ns_ = job.HostTimeAt(config.record_to);
  return job;
}

void Job::MakeCommunicators() {
  std::vector<std::array<bool, kRoleCount>> wanted(programs_.size());
  for (size_t stage = 0; stage < programs_.size(); ++stage) {
    for (const Instruction& instruction : programs_[stage])
      wanted[stage][instruction.role] |= instruction.communicates();
    for (const Role role : {kWorldGroup, kTensorGroup, kContextGroup, kGradientGroup, kPipelineGroup}) {
      wanted[stage][role] |= layout().eager_init && world_size() > 1;
    }
    wanted[stage][kModelGroup] |= layout().eager_init && layout().framework == Framework::kMegatron;
  }
  std::array<int, kRoleCount> none;
  none.fill(-1);
  communicator_ids_.assign(world_size(), none);
  std::map<std::vector<int>, int> pairs;
  for (int rank = 0; rank < world_size(); ++rank) {
    for (int role = 0; role < kRoleCount; ++role) {
      if (!wanted[Coordinate(rank, kPp)][role] || communicator_ids_[rank][role] >= 0) continue;
      std::vector<int> members = MembersOf(layout(), rank, static_cast<Role>(role));
      const int id = communicators_.size();
      if (role == kPreviousPair || role == kNextPair) {  // Its two members see it in different roles.
        if ((communicator_ids_[rank][role] = pairs.try_emplace(members, id).first->second) != id) continue;
      } else {
        for (const int member : members) communicator_ids_[member][role] = id;
      }
      const bool crosses_hosts = HostOf(members.front()) != HostOf(members.back());
      communicators_.push_back(
          {Random({config_.seed, kHashDraw, static_cast<uint64_t>(id)}).Next(), std::move(members), crosses_hosts});
    }
  }
}

Job::Pace Job::PaceOf(int rank, size_t index) const {
  const Instruction& instruction = program(rank)[index];
  const Fault fault = FaultShowsIn(instruction.step) ? config_.fault : Fault();
  const auto draw_for_pass = [&](Draw purpose, int owner) {
    return Random({config_.seed, purpose, static_cast<uint64_t>(owner), static_cast<uint64_t>(instruction.step),
                   static_cast<uint64_t>(instruction.microbatch)});
  };
  double work_ns = instruction.work_ns;
  const bool is_pass = instruction.phase == Phase::kForward || instruction.phase == Phase::kBackward;
  if (is_pass && fault.kind == Fault::kStageImbalance && Coordinate(rank, kPp) == Coordinate(fault.rank, kPp)) {
    work_ns *= 1 + fault.size;
  }
  if (is_pass && fault.kind == Fault::kDataImbalance) {
    const int replica = fault.rank >= 0 ? Coordinate(fault.rank, kDp) : instruction.step % layout().dp;
    if (Coordinate(rank, kDp) == replica) work_ns *= 1 + fault.size;
  }
  if (is_pass && fault.kind == Fault::kRaggedBatches) {
    work_ns *= 1 + fault.size * draw_for_pass(kFaultDraw, Coordinate(rank, kDp)).Uniform(-1, 1);
  }
  const double blocks = work_ns / kNsPerBlock;
  if (fault.kind == Fault::kSlowLookups && fault.rank == rank && instruction.flavour == Instruction::kLookup) {
    work_ns *= 1 + fault.size;
  }
  if (fault.kind == Fault::kSlowGpu && fault.rank == rank) work_ns *= 1 + fault.size;

  Random random({config_.seed, kKernelDraw, static_cast<uint64_t>(rank), index});
  const double gpu = Random({config_.seed, kGpuDraw, static_cast<uint64_t>(rank)}).Bell();
  work_ns *= std::max(1 + config_.noise * (0.007 * gpu + 0.015 * random.Bell()), 0.1);
  // Going through ProcessGroupNCCL costs several launches.
  double launch_ns = config_.launch_ns * (instruction.communicates() ? 4.0 : 1.0);
  if (config_.host_jitter > 0) launch_ns *= 1 + draw_for_pass(kJitterDraw, rank).Uniform(0, config_.host_jitter);
  if (instruction.graph >= 0) return {0, work_ns, blocks};
  return {static_cast<int64_t>(launch_ns * (1 + config_.noise * random.Uniform(0, 0.3))) + 1, work_ns, blocks};
}

void Job::ForEachKernel(int rank, size_t instruction, const std::function<void(const Kernel&)>& visit) const {
  const Pace pace = PaceOf(rank, instruction);
  RunKernels(program(rank)[instruction].kernels, pace.launch_ns, pace.work_ns, pace.blocks, timings_[rank][instruction],
             std::cref(visit));
}

const Communicator* Job::communicator(int rank, Role role) const {
  const int id = communicator_ids_[rank][role];
  return id < 0 ? nullptr : &communicators_[id];
}

uint64_t Job::RoutedBytes(int from, int to, size_t instruction) const {
  const uint64_t even_share = program(from)[instruction].bytes;
  if (program(from)[instruction].to_next_only) return to == Neighbour(layout(), from, kCp, 1) ? even_share : 0;
  // DeepSpeed pads each expert's tokens to a fixed capacity.
  if (layout().framework == Framework::kDeepSpeed) return even_share;
  Random random({config_.seed, kRouteDraw, static_cast<uint64_t>(from), static_cast<uint64_t>(to), instruction});
  return static_cast<uint64_t>(even_share * random.Uniform(0.8, 1.2)) / 2 * 2;
}

bool Job::IsCustom(const Instruction& instruction) const {
  return !config_.custom_collective.empty() && instruction.kind == Instruction::kCollective &&
         instruction.function != pb::FUNCTION_BROADCAST &&
         instruction.role == (layout().tp > 1 ? kTensorGroup : kGradientGroup);
}

bool Job::FaultShowsIn(int step) const {
  const Fault& fault = config_.fault;
  if (fault.period == 1 && fault.first_step == 0) return true;
  if (step < fault.first_step) return false;
  if (fault.period != Fault::kOccasional) return (step - fault.first_step + 1) % fault.period == 0;
  // Once in each run of five steps, at a place of its own.
  return step % 5 == Random({config_.seed, kFaultDraw, static_cast<uint64_t>(step / 5)}).Below(5);
}

bool Job::IsMissing(int rank) const { return std::ranges::count(config_.missing_ranks, rank) > 0; }

int64_t Job::OnClock(int rank, int64_t true_ns) const {
  if (config_.clock_offset_ns == 0 && config_.clock_drift_ppm == 0) return true_ns;
  Random random({config_.seed, kClockDraw, static_cast<uint64_t>(HostOf(rank))});
  const double offset_ns = random.Uniform(-1, 1) * config_.clock_offset_ns;
  const double drift = random.Uniform(-1, 1) * config_.clock_drift_ppm * 1e-6;
  return true_ns + std::llround(offset_ns + drift * (true_ns - kJobStartNs));
}

int64_t Job::ClockOffsetNs(int rank) const {
  const int64_t middle_ns = (record_from_ns_ + record_to_ns_) / 2;
  return OnClock(0, middle_ns) - OnClock(rank, middle_ns);
}

int64_t Job::HostTimeAt(double steps) const {
  if (steps >= config_.steps) {
    int64_t end_ns = 0;
    for (const std::vector<Timing>& timings : timings_) {
      end_ns = std::max(end_ns, std::ranges::max(timings, {}, &Timing::end_ns).end_ns);
    }
    return end_ns + kMillisecond;
  }
  const int step = static_cast<int>(steps);
  const auto first = std::ranges::lower_bound(programs_[0], step, {}, &Instruction::step);
  const auto end = std::ranges::upper_bound(programs_[0], step, {}, &Instruction::step);
  return timings_[0][first - programs_[0].begin() + static_cast<size_t>((steps - step) * (end - first))].launch_ns;
}

std::vector<int> Job::WholeSteps() const {
  std::vector<bool> cut(config_.steps);
  for (int rank = 0; rank < world_size(); ++rank) {
    const std::span<const Instruction> instructions = program(rank);
    for (size_t i = 0; i < instructions.size() && !IsMissing(rank); ++i) {
      const Phase phase = instructions[i].phase;
      const bool trains = phase != Phase::kCompute && (IsComputePhase(phase) || IsPipelinePhase(phase));
      if (instructions[i].interlude != Instruction::kInStep) continue;
      if (!trains || instructions[i].kernels == 0 || instructions[i].kind == Instruction::kCopy) continue;
      // The next instruction begins when this one's last kernel has been launched.
      const int64_t until_ns = timings_[rank][std::min(i + 1, instructions.size() - 1)].launch_ns;
      if (!Recorded(timings_[rank][i].launch_ns) || until_ns > record_to_ns_) cut[instructions[i].step] = true;
    }
  }
  std::vector<int> steps;
  for (int step = 0; step < config_.steps; ++step) {
    if (!cut[step]) steps.push_back(step);
  }
  return steps;
}

int64_t Job::MeanStepNs() const {
  // The first step has start-up before it.
  const int first = std::min(std::max(config_.warm_up_steps, 1), config_.steps - 1);
  int64_t end_ns = 0, total_ns = 0;
  for (size_t i = 0; i < programs_[0].size(); ++i) {
    const int64_t before_ns = std::exchange(end_ns, std::max(end_ns, timings_[0][i].end_ns));
    const Instruction& instruction = programs_[0][i];
    if (instruction.step >= first && instruction.interlude == Instruction::kInStep && before_ns != 0) {
      total_ns += end_ns - before_ns;
    }
  }
  return total_ns / (config_.steps - first);
}

std::vector<int> Job::Culprits() const {
  const Fault& fault = config_.fault;
  if (fault.kind == Fault::kNone || fault.kind == Fault::kLostOverlap || fault.kind == Fault::kRaggedBatches ||
      fault.rank < 0)
    return {};
  if (fault.kind != Fault::kStageImbalance && fault.kind != Fault::kDataImbalance) return {fault.rank};
  const Axis axis = fault.kind == Fault::kStageImbalance ? kPp : kDp;
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size(); ++rank) {
    if (Coordinate(rank, axis) == Coordinate(fault.rank, axis)) ranks.push_back(rank);
  }
  return ranks;
}

absl::StatusOr<double> TrueSlowdown(const Job& job) {
  Config healthy = job.config();
  healthy.fault.size = 0;  // Keeps the program, and with it each instruction's noise.
  if (healthy.fault.kind == Fault::kLostOverlap) healthy.fault = {};
  NDT_ASSIGN_OR_RETURN(const Job twin, Job::Run(healthy));
  return static_cast<double>(job.MeanStepNs()) / twin.MeanStepNs();
}

}  // namespace ndtrace::sim
