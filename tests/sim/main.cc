// Writes the capture of a simulated job and prints its truth as JSON. --helpfull lists the flags.

#include <algorithm>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "daemon/store/capture.h"
#include "tests/sim/copies.h"
#include "tests/sim/recording.h"

ABSL_FLAG(uint64_t, seed, 1, "Of the noise, the clocks, and a random layout or fault");
ABSL_FLAG(int, random_layout, 0, "Draw a layout of up to this many ranks, in place of the flags that describe one");
ABSL_FLAG(std::string, framework, "megatron", "megatron, torchtitan or deepspeed");
ABSL_FLAG(int, pp, 1, "Pipeline stages");
ABSL_FLAG(int, dp, 1, "Data-parallel ranks");
ABSL_FLAG(int, cp, 1, "Context-parallel ranks");
ABSL_FLAG(int, tp, 1, "Tensor-parallel ranks");
ABSL_FLAG(int, ep, 1, "Expert-parallel ranks");
ABSL_FLAG(std::string, sharding, "ddp", "ddp, zero1, zero2, fsdp, or hsdp with two replicas");
ABSL_FLAG(bool, sequence_parallel, false, "All-gathers and reduce-scatters on the tensor group");
ABSL_FLAG(std::string, schedule, "1f1b",
          "gpipe, 1f1b, or with two chunks interleaved, interleaved_zero_bubble, zbv or dualpipev");
ABSL_FLAG(std::string, exchange, "batched", "batched, unbatched or pairs");
ABSL_FLAG(int, microbatches, 4, "In each step");
ABSL_FLAG(int, layers, 2, "In each chunk");
ABSL_FLAG(int, kernels_per_layer, 8, "Forward; backward has twice as many");
ABSL_FLAG(bool, barrier, false, "One at the end of each step");
ABSL_FLAG(std::string, fault, "none",
          "none, random, slow_gpu, slow_host, slow_link, stage_imbalance, data_imbalance, lost_overlap, pauses, "
          "ragged_batches or slow_lookups");
ABSL_FLAG(int, fault_rank, 0, "The faulty rank, or one of the faulty stage or replica");
ABSL_FLAG(double, fault_size, 0.5, "0.5 is 50% slower");
ABSL_FLAG(int, fault_period, 1, "It shows in every such step; 0 for now and then");
ABSL_FLAG(int, fault_first_step, 0, "It shows from this step on");
ABSL_FLAG(int, evaluation_period, 0, "An evaluation follows every such step");
ABSL_FLAG(int, checkpoint_period, 0, "A checkpoint follows every such step");
ABSL_FLAG(bool, checkpoint_by_rank_0, false, "No other rank writes one");
ABSL_FLAG(bool, serves, false, "Prefills and decodes, on tensor-parallel ranks");
ABSL_FLAG(bool, cpu_optimizer, false, "The host updates the parameters");
ABSL_FLAG(bool, ring_as_all_to_all, false, "Context parallelism passes keys and values in all-to-alls");
ABSL_FLAG(std::string, custom_collective, "", "The name of a kernel that stands in for NCCL on the innermost group");
ABSL_FLAG(double, host_jitter, 0, "0.5 makes a pass's launches up to 50% slower");
ABSL_FLAG(int, logging_rank, -1, "It runs one more kernel in each step");
ABSL_FLAG(double, noise, 1, "0 for none");
ABSL_FLAG(int, steps, 6, "Warm-up included");
ABSL_FLAG(int, warm_up_steps, 0, "Slow steps at the start");
ABSL_FLAG(double, record_from, 0, "In steps");
ABSL_FLAG(double, record_to, 1e9, "In steps");
ABSL_FLAG(std::vector<std::string>, missing_ranks, {}, "Left out of the capture");
ABSL_FLAG(bool, plugin, true, "Whether NCCL reports its operations");
ABSL_FLAG(bool, ranges, false, "NVTX ranges around steps and phases");
ABSL_FLAG(int, ranks_per_host, 8, "Each host writes one part");
ABSL_FLAG(std::string, job, "", "Another name for the job");
ABSL_FLAG(std::vector<std::string>, hosts, {}, "Other names for the first hosts");
ABSL_FLAG(int64_t, clock_offset_ns, 0, "The most that a host's clock is off");
ABSL_FLAG(double, clock_drift_ppm, 0, "The most that it drifts");
ABSL_FLAG(int, simulated_dp, 0,
          "Simulate only this many replicas, and write the others as copies. No truth is printed");
ABSL_FLAG(bool, segments, false, "Write every record, and not only the digests");

namespace ndtrace::sim {
namespace {

template <typename Enum>
absl::Status ParseWord(const absl::Flag<std::string>& flag, std::span<const std::string_view> names, Enum& value) {
  const std::string word = absl::GetFlag(flag);
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) return absl::InvalidArgumentError(absl::StrCat("'", word, "' is unknown; see --helpfull"));
  value = static_cast<Enum>(found - names.begin());
  return absl::OkStatus();
}

absl::StatusOr<Layout> LayoutFromFlags() {
  using absl::GetFlag;
  if (GetFlag(FLAGS_random_layout) > 0) return RandomLayout(GetFlag(FLAGS_seed), GetFlag(FLAGS_random_layout));
  Layout layout{.pp = GetFlag(FLAGS_pp),
                .dp = GetFlag(FLAGS_dp),
                .cp = GetFlag(FLAGS_cp),
                .tp = GetFlag(FLAGS_tp),
                .ep = GetFlag(FLAGS_ep),
                .sequence_parallel = GetFlag(FLAGS_sequence_parallel),
                .microbatches = GetFlag(FLAGS_microbatches),
                .barrier = GetFlag(FLAGS_barrier),
                .layers = GetFlag(FLAGS_layers),
                .kernels_per_layer = GetFlag(FLAGS_kernels_per_layer),
                .ring_as_all_to_all = GetFlag(FLAGS_ring_as_all_to_all),
                .cpu_optimizer = GetFlag(FLAGS_cpu_optimizer),
                .lookups = GetFlag(FLAGS_fault) == kFaultNames[Fault::kSlowLookups],
                .serves = GetFlag(FLAGS_serves)};
  NDT_RETURN_IF_ERROR(ParseWord(FLAGS_framework, kFrameworkNames, layout.framework));
  NDT_RETURN_IF_ERROR(ParseWord(FLAGS_sharding, kShardingNames, layout.sharding));
  NDT_RETURN_IF_ERROR(ParseWord(FLAGS_schedule, kScheduleNames, layout.schedule));
  NDT_RETURN_IF_ERROR(ParseWord(FLAGS_exchange, kExchangeNames, layout.exchange));
  if (layout.sharding == Sharding::kHsdp) layout.replicas = 2;
  if (layout.schedule >= Schedule::kInterleaved) layout.chunks = 2;
  return layout;
}

absl::StatusOr<Config> ConfigFromFlags() {
  using absl::GetFlag;
  Config config{.seed = GetFlag(FLAGS_seed),
                .noise = GetFlag(FLAGS_noise),
                .steps = GetFlag(FLAGS_steps),
                .warm_up_steps = GetFlag(FLAGS_warm_up_steps),
                .record_from = GetFlag(FLAGS_record_from),
                .record_to = GetFlag(FLAGS_record_to),
                .plugin = GetFlag(FLAGS_plugin),
                .ranges = GetFlag(FLAGS_ranges),
                .ranks_per_host = GetFlag(FLAGS_ranks_per_host),
                .clock_offset_ns = GetFlag(FLAGS_clock_offset_ns),
                .clock_drift_ppm = GetFlag(FLAGS_clock_drift_ppm),
                .interludes = {.evaluation_period = GetFlag(FLAGS_evaluation_period),
                               .checkpoint_period = GetFlag(FLAGS_checkpoint_period),
                               .checkpoint_by_rank_0 = GetFlag(FLAGS_checkpoint_by_rank_0)},
                .host_jitter = GetFlag(FLAGS_host_jitter),
                .logging_rank = GetFlag(FLAGS_logging_rank),
                .custom_collective = GetFlag(FLAGS_custom_collective)};
  NDT_ASSIGN_OR_RETURN(config.layout, LayoutFromFlags());
  for (const std::string& rank : GetFlag(FLAGS_missing_ranks)) {
    if (!absl::SimpleAtoi(rank, &config.missing_ranks.emplace_back())) {
      return absl::InvalidArgumentError("--missing_ranks takes numbers, such as 3,7");
    }
  }
  NDT_RETURN_IF_ERROR(Validate(config));
  if (GetFlag(FLAGS_fault) == "random") {
    config.fault = RandomFault(config.layout, config.seed);
  } else if (GetFlag(FLAGS_fault) != "none") {
    config.fault = {.rank = GetFlag(FLAGS_fault_rank),
                    .size = GetFlag(FLAGS_fault_size),
                    .period = GetFlag(FLAGS_fault_period),
                    .first_step = GetFlag(FLAGS_fault_first_step)};
    NDT_RETURN_IF_ERROR(ParseWord(FLAGS_fault, kFaultNames, config.fault.kind));
  }
  return config;
}

absl::Status Rename(const std::filesystem::path& folder) {
  const std::string job = absl::GetFlag(FLAGS_job);
  const std::vector<std::string> hosts = absl::GetFlag(FLAGS_hosts);
  if (job.empty() && hosts.empty()) return absl::OkStatus();
  NDT_ASSIGN_OR_RETURN(Capture capture, OpenCapture(folder));
  for (size_t i = 0; i < capture.parts.size(); ++i) {
    Part& part = capture.parts[i];
    if (!job.empty()) part.manifest.set_job(job);
    if (i < hosts.size()) part.manifest.set_host(hosts[i]);
    NDT_RETURN_IF_ERROR(WriteManifest(part.folder, part.manifest));
  }
  return absl::OkStatus();
}

absl::Status Simulate(const std::filesystem::path& folder) {
  std::error_code error;
  if (std::filesystem::exists(folder, error) && !std::filesystem::is_empty(folder, error)) {
    return absl::AlreadyExistsError(absl::StrCat(folder.string(), " is not empty; name a new folder"));
  }
  NDT_ASSIGN_OR_RETURN(const Config config, ConfigFromFlags());
  if (const int replicas = absl::GetFlag(FLAGS_simulated_dp); replicas > 0)
    return WriteWithCopies(config, replicas, folder);
  NDT_ASSIGN_OR_RETURN(const Job job, Job::Run(config));
  NDT_RETURN_IF_ERROR(WriteCapture(job, folder, absl::GetFlag(FLAGS_segments) ? Detail::kSegments : Detail::kDigests));
  NDT_RETURN_IF_ERROR(Rename(folder));
  NDT_ASSIGN_OR_RETURN(const double slowdown, config.fault.kind == Fault::kNone ? 1.0 : TrueSlowdown(job));

  std::vector<std::string> ranks;
  ranks.reserve(job.world_size());
  for (int rank = 0; rank < job.world_size(); ++rank) {
    ranks.push_back(absl::StrFormat(
        R"({"rank": %d, "coords": {"pp": %d, "dp": %d, "cp": %d, "tp": %d, "ep": %d}, "clock_offset_ns": %d})", rank,
        job.Coordinate(rank, kPp), job.Coordinate(rank, kDp), job.Coordinate(rank, kCp), job.Coordinate(rank, kTp),
        job.Coordinate(rank, kEp), job.ClockOffsetNs(rank)));
  }
  const Layout& layout = job.layout();
  std::cout << absl::StrFormat(R"({"layout": "%s",
 "mesh": {"pp": %d, "dp": %d, "cp": %d, "tp": %d, "ep": %d},
 "steps": {"count": %d, "microbatches": %d, "mean_ns": %d},
 "fault": {"kind": "%s", "ranks": [%s], "size": %.4f, "slowdown": %.4f},
 "ranks": [
  %s]}
)",
                               layout.ToString(), layout.pp, layout.dp, layout.cp, layout.tp, layout.ep,
                               job.WholeSteps().size(), layout.microbatches, job.MeanStepNs(),
                               std::string(kFaultNames[config.fault.kind]), absl::StrJoin(job.Culprits(), ", "),
                               config.fault.size, slowdown, absl::StrJoin(ranks, ",\n  "));
  return absl::OkStatus();
}

}  // namespace
}  // namespace ndtrace::sim

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("ndtrace-sim [FLAGS] FOLDER");
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  if (arguments.size() != 2) {
    std::cerr << "usage: " << absl::ProgramUsageMessage() << "; --helpfull lists the flags\n";
    return 2;
  }
  const absl::Status status = ndtrace::sim::Simulate(arguments[1]);
  if (!status.ok()) std::cerr << "ndtrace-sim: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
