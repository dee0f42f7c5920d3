#pragma once

// A simulated training job whose truth is known.
//
//   sim::Config config{.layout = sim::RandomLayout(seed), .seed = seed};
//   ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(config));
//   ASSERT_OK(sim::WriteCapture(job, folder));  // recording.h
//
// Times follow from dependencies alone. A host launches ahead of its GPU, up to the depth of CUDA's queue. A kernel
// starts once it is launched and its stream and events allow. A collective ends only after all its members have
// started; a small send is buffered, and may end before its receive starts. Times are true ones, unless said otherwise.

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/sim/config.h"
#include "tests/sim/program.h"

namespace ndtrace::sim {

inline constexpr int kQueueDepth = 1'024;
inline constexpr uint64_t kSendBufferBytes = 4 << 20;

// When one rank carried out one instruction.
struct Timing {
  int64_t launch_ns = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  int64_t wait_ns = 0;  // From start_ns until the last rank that it needed had started.
};

struct Communicator {
  uint64_t hash;
  std::vector<int> members;
  bool crosses_hosts;

  int RankOf(int global_rank) const;
};

// One activity of an instruction that is not communication.
struct Kernel {
  int index;  // Within the instruction.
  int64_t launch_ns;
  int64_t start_ns;
  int64_t end_ns;
  uint64_t blocks;
};

class Job {
 public:
  static absl::StatusOr<Job> Run(const Config& config);
  // A job with its programs and communicators, and no times.
  static absl::StatusOr<Job> Plan(const Config& config);

  const Config& config() const { return config_; }
  const Layout& layout() const { return config_.layout; }
  int world_size() const { return layout().world_size(); }
  int Coordinate(int rank, Axis axis) const { return CoordinateOf(layout(), rank, axis); }
  bool IsMissing(int rank) const;

  bool Runs(int rank, const Instruction& instruction) const {
    return instruction.only_rank < 0 || instruction.only_rank == rank;
  }
  // Whether Config::custom_collective carries it out.
  bool IsCustom(const Instruction& instruction) const;
  bool FaultShowsIn(int step) const;

  // These two run in parallel.
  std::span<const Instruction> program(int rank) const { return programs_[Coordinate(rank, kPp)]; }
  std::span<const Timing> timings(int rank) const { return timings_[rank]; }
  void ForEachKernel(int rank, size_t instruction, const std::function<void(const Kernel&)>& visit) const;

  // Null if the rank has none in that role.
  const Communicator* communicator(int rank, Role role) const;
  // What `from` sends to `to` in an all-to-all, which differs from one to the next as tokens are routed.
  uint64_t RoutedBytes(int from, int to, size_t instruction) const;

  int HostOf(int rank) const { return rank / config_.ranks_per_host; }
  // What the rank's clock reads at a true time.
  int64_t OnClock(int rank, int64_t true_ns) const;
  // What must be added to the rank's times to put them on rank 0's clock, in the middle of the recording.
  int64_t ClockOffsetNs(int rank) const;

  int64_t record_from_ns() const { return record_from_ns_; }
  int64_t record_to_ns() const { return record_to_ns_; }
  bool Recorded(int64_t launch_ns) const { return launch_ns >= record_from_ns_ && launch_ns < record_to_ns_; }
  // The steps of which every rank launched all passes and the optimizer during the recording.
  std::vector<int> WholeSteps() const;
  // From one step's last kernel to the next one's, on average over the steps after warm-up. Interludes do not count.
  int64_t MeanStepNs() const;
  // The ranks that the fault lies with; none if it lies with the whole job or moves about.
  std::vector<int> Culprits() const;

 private:
  class Engine;
  struct Pace {
    int64_t launch_ns;
    double work_ns;
    double blocks;
  };

  explicit Job(const Config& config) : config_(config) {}

  void MakeCommunicators();
  Pace PaceOf(int rank, size_t instruction) const;
  int64_t HostTimeAt(double steps) const;

  Config config_;
  std::vector<std::vector<Instruction>> programs_;  // By stage.
  std::vector<std::vector<Timing>> timings_;
  std::vector<Communicator> communicators_;
  std::vector<std::array<int, kRoleCount>> communicator_ids_;  // By rank; -1 for none.
  int64_t record_from_ns_ = 0;
  int64_t record_to_ns_ = 0;
};

// The job's step time over that of the same job without its fault.
absl::StatusOr<double> TrueSlowdown(const Job& job);

}  // namespace ndtrace::sim
