#pragma once

// What job to simulate, what is wrong with it, and how it is recorded.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/clock.h"

namespace ndtrace::sim {

// All order their ranks pp, dp, cp, tp, slowest-varying first. They differ in their traffic and their expert groups.
enum class Framework : uint8_t { kMegatron, kTorchtitan, kDeepSpeed };
enum class Sharding : uint8_t { kDdp, kZero1, kZero2, kFsdp, kHsdp };
enum class Schedule : uint8_t { kGpipe, k1F1B, kInterleaved, kInterleavedZeroBubble, kZbv, kDualPipeV };
// How stages exchange tensors: one kernel for all of a batch, or one each on the group's or on a pair's communicator.
enum class Exchange : uint8_t { kBatched, kUnbatched, kPairs };

inline constexpr std::array<std::string_view, 3> kFrameworkNames = {"megatron", "torchtitan", "deepspeed"};
inline constexpr std::array<std::string_view, 5> kShardingNames = {"ddp", "zero1", "zero2", "fsdp", "hsdp"};
inline constexpr std::array<std::string_view, 6> kScheduleNames = {
    "gpipe", "1f1b", "interleaved", "interleaved_zero_bubble", "zbv", "dualpipev"};
inline constexpr std::array<std::string_view, 3> kExchangeNames = {"batched", "unbatched", "pairs"};

struct Layout {
  Framework framework = Framework::kMegatron;
  int pp = 1;
  int dp = 1;
  int cp = 1;
  int tp = 1;
  int ep = 1;                 // Divides dp x cp, or for torchtitan dp x cp x tp.
  bool dp_outermost = false;  // The order dp, pp, cp, tp, as with Megatron's --use-tp-pp-dp-mapping.

  Sharding sharding = Sharding::kDdp;
  int replicas = 1;     // With HSDP, the slower-varying part of dp.
  bool overlap = true;  // Gradients and parameters travel beside compute.
  bool sequence_parallel = false;

  Schedule schedule = Schedule::k1F1B;
  Exchange exchange = Exchange::kBatched;
  int microbatches = 1;  // If chunks loop, a multiple of pp. With DualPipeV, at least twice pp.
  int chunks = 1;        // 1 for GPipe and 1F1B, 2 for the V-shaped schedules, and otherwise more than 1.
  bool tied_embeddings = false;

  bool clips_gradients = true;  // A scalar all-reduce before the optimizer,
  bool logs_loss = true;        // another after it, which the host waits for,
  bool barrier = false;         // and a barrier on all ranks.
  bool eager_init = false;      // Communicators exist even if they are never used.
  bool autograd_thread = true;
  bool named_optimizer = true;  // Otherwise it runs ordinary elementwise kernels.

  int layers = 2;  // In each chunk.
  int kernels_per_layer = 8;
  int64_t layer_ns = 2 * kMillisecond;  // Forward; backward takes twice as long.
  uint64_t activation_bytes = uint64_t{16} << 20;
  uint64_t layer_bytes = uint64_t{48} << 20;  // Of parameters on one rank, unsharded.

  bool ring_as_all_to_all = false;  // Keys and values go round in all-to-alls that are empty but for one peer.
  bool cpu_optimizer = false;       // Gradients are copied to the host, which updates the parameters.
  bool lookups = false;             // The first chunk begins with embedding lookups that take as long as its layers.
  // Forward passes only, on tensor-parallel ranks. Each is a step: an eager prefill, or a decode that replays a graph.
  bool serves = false;

  bool splits_backward() const { return schedule >= Schedule::kInterleavedZeroBubble; }
  bool v_shaped() const { return schedule >= Schedule::kZbv; }
  int world_size() const { return pp * dp * cp * tp; }
  // As --mesh takes it, without ep.
  std::string Mesh() const;
  std::string ToString() const;
};

struct Fault {
  enum Kind : uint8_t {
    kNone,
    kSlowGpu,         // The rank's kernels take 1 + size times as long.
    kSlowHost,        // Before each forward pass its GPU idles for size times that microbatch's compute.
    kSlowLink,        // Every transfer that the rank takes part in takes 1 + size times as long.
    kStageImbalance,  // The rank's stage has 1 + size times the work.
    kDataImbalance,   // The rank's replica has 1 + size times the work; with rank -1, another replica at each step.
    kLostOverlap,     // Timing events make all ranks run their streams one after the other.
    kPauses,         // Before a step the host stands still for size times its compute; with rank -1, another each time.
    kRaggedBatches,  // Each replica's microbatch has its own length, within 1 - size and 1 + size times the mean.
    kSlowLookups,    // The rank's embedding lookups take 1 + size times as long, with the same grid.
  };
  static constexpr int kOccasional = 0;

  Kind kind = kNone;
  int rank = 0;
  double size = 0;
  // It shows in every `period`th step from `first_step` on, or in about one of five. Lost overlap shows in all.
  int period = 1;
  int first_step = 0;

  // The kind of the finding that names it.
  std::string_view finding() const;
};

inline constexpr std::array<std::string_view, 10> kFaultNames = {
    "none",           "slow_gpu",     "slow_host", "slow_link",      "stage_imbalance",
    "data_imbalance", "lost_overlap", "pauses",    "ragged_batches", "slow_lookups"};

// What a job does between steps. A period of 0 is never.
struct Interludes {
  int evaluation_period = 0;
  int evaluation_batches = 3;
  int checkpoint_period = 0;
  bool checkpoint_by_rank_0 = false;  // Otherwise each rank writes its own share.
  bool barrier_after_checkpoint = true;
};

struct Config {
  Layout layout;
  Fault fault;
  uint64_t seed = 1;
  // 1 gives GPUs that differ by 0.7%, kernels that vary by 1.5% and transfers by 5%, with rare pauses of both the host
  // and the network. 0 gives none.
  double noise = 1;
  int64_t launch_ns = 6 * kMicrosecond;  // The host's time for each launch.

  int steps = 6;
  int warm_up_steps = 0;  // The first of `steps`, which are 3 times as slow or more.
  // The recording covers what is launched while rank 0's host is between these, counted in steps. With the defaults it
  // covers all, and the job's start-up too.
  double record_from = 0;
  double record_to = 1e9;
  std::vector<int> missing_ranks;
  bool plugin = true;
  bool ranges = false;  // "step N", "forward", "backward" and "optimizer".

  int ranks_per_host = 8;
  // Each host's clock is off by up to this. If both are 0, all hosts share one clock.
  int64_t clock_offset_ns = 0;
  double clock_drift_ppm = 0;

  Interludes interludes;
  // In each pass, each host launches up to 1 + this times as slowly. That is no fault of any rank.
  double host_jitter = 0;
  int logging_rank = -1;      // It runs one more small kernel in each step.
  bool names_copies = false;  // Those of batches and losses say their direction, as larger ones always do.
  // If not empty, the collectives on the tensor group, or without one on the gradient group, are not NCCL's: they run
  // in a kernel of this name, and are not reported.
  std::string custom_collective;
};

absl::Status Validate(const Config& config);

// A layout that its framework really offers, of 2 to `max_ranks` ranks.
Layout RandomLayout(uint64_t seed, int max_ranks = 32);

// A fault that the layout can have. It adds 10% to 100% to its victim's compute, or makes a link 3 to 10 times as slow.
Fault RandomFault(const Layout& layout, uint64_t seed);

// What RandomLayout's jobs lack. Seeds take these in turn.
enum class Traffic : uint8_t {
  kPlain,
  kEvaluations,
  kCheckpoints,
  kServing,
  kCpuOptimizer,
  kAllToAllRing,
  kSplitBackward,
  kCustomCollective,
  kJitteringHosts,
};
inline constexpr int kTrafficCount = static_cast<int>(Traffic::kJitteringHosts) + 1;

// A healthy job with such traffic, of 2 to `max_ranks` ranks. That must be at least 4.
Config RandomJobWith(Traffic traffic, uint64_t seed, int max_ranks = 8);

// The same job with a fault that comes and goes, lies in its data, or hides behind an extra kernel.
Config WithRandomUnevenFault(Config config);

}  // namespace ndtrace::sim
