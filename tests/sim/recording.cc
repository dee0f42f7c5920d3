#include "tests/sim/recording.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "base/status.h"
#include "daemon/digest/digest_file.h"
#include "daemon/store/capture.h"
#include "daemon/store/spool.h"
#include "daemon/timeline/summary_writer.h"
#include "tests/sim/random.h"

namespace ndtrace::sim {
namespace {

constexpr uint32_t kMainThread = 4000;
constexpr uint32_t kAutogradThread = 4100;
constexpr uint32_t kFirstStream = 7;
constexpr int64_t kUnixEpochNs = 1'750'000'000 * kSecond;
constexpr size_t kRowsPerMessage = 16'384;

// By Instruction::Flavour.
constexpr size_t kNamesPerFlavour = 4;
constexpr std::array<std::array<std::string_view, kNamesPerFlavour>, 9> kComputeNames = {{
    {"gemm_bf16_tn_128x256", "rotary_embedding_kernel", "flash_fwd_kernel", "bias_dropout_add_kernel"},
    {"gemm_bf16_tn_256x128", "silu_kernel", "gemm_bf16_tn_128x256", "bias_dropout_add_kernel"},
    {"gemm_bf16_nn_128x256", "rotary_embedding_grad_kernel", "flash_bwd_kernel", "dropout_grad_kernel"},
    {"gemm_bf16_nt_256x128", "silu_backward_kernel", "gemm_bf16_nn_128x256", "dropout_grad_kernel"},
    {"elementwise_kernel", "reduce_kernel", "unrolled_elementwise_kernel", "elementwise_kernel"},
    {"fill_kernel", "fill_kernel", "fill_kernel", "fill_kernel"},
    {"multi_tensor_apply_kernel<L2Norm>", "reduce_kernel", "reduce_kernel", "reduce_kernel"},
    {"multi_tensor_apply_kernel<Adam>", "multi_tensor_apply_kernel<Adam>", "multi_tensor_apply_kernel<Adam>",
     "multi_tensor_apply_kernel<Adam>"},
    {"embedding_bag_kernel", "embedding_bag_kernel", "embedding_bag_kernel", "embedding_bag_kernel"},
}};
// By Instruction::Copy.
constexpr std::array<std::string_view, 3> kCopyNames = {"Memcpy", "Memcpy DtoH (Device -> Pageable)",
                                                        "Memcpy HtoD (Pageable -> Device)"};
// By pb::Function, up to the first that is not a collective.
constexpr std::array<std::string_view, 5> kNcclNames = {
    "ncclDevKernel_SendRecv", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "ncclDevKernel_AllGather_RING_LL",
    "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL", "ncclDevKernel_Broadcast_RING_LL"};

struct NameTable {
  std::vector<std::string> names = {""};
  std::vector<uint32_t> compute;
  std::vector<uint32_t> nccl;
  std::vector<uint32_t> copies;

  NameTable() {
    const auto intern = [&](std::string_view name) -> uint32_t {
      if (std::ranges::count(names, name) == 0) names.emplace_back(name);
      return std::ranges::find(names, name) - names.begin();
    };
    for (const auto& flavour : kComputeNames) std::ranges::transform(flavour, std::back_inserter(compute), intern);
    std::ranges::transform(kNcclNames, std::back_inserter(nccl), intern);
    std::ranges::transform(kCopyNames, std::back_inserter(copies), intern);
  }

  uint32_t Of(const Instruction& instruction, int kernel) const {
    if (instruction.kind == Instruction::kCopy) return copies[instruction.copy];
    if (!instruction.communicates()) return compute[instruction.flavour * kNamesPerFlavour + kernel % kNamesPerFlavour];
    return nccl[instruction.function == pb::FUNCTION_ALL_TO_ALL ? 0 : instruction.function];
  }
};

const NameTable& Names() {
  static const NameTable kTable;
  return kTable;
}

uint32_t ThreadOf(const Instruction& instruction) { return instruction.autograd ? kAutogradThread : kMainThread; }
uint32_t DeviceOf(const Job& job, int rank) { return rank % std::min(job.config().ranks_per_host, 16); }
uint64_t InstanceOf(const Job& job, int rank) {
  return Random({job.config().seed, 1, static_cast<uint64_t>(rank)}).Next() | 1;
}

// One rank's share of the recording, on its own clock.
struct Recording {
  pb::Meta meta;
  std::vector<Work> work;  // By start.
  Ledger ledger;
  std::vector<RangeEvent> range_events;
  RecordCounts counts{};
};

void RecordWork(const Job& job, int rank, Recording& recording) {
  const std::span<const Instruction> program = job.program(rank);
  const NameTable& names = Names();
  const uint32_t device = DeviceOf(job, rank);
  int64_t order = 1, graph_order = 0;
  for (size_t i = 0; i < program.size(); order += program[i++].kernels) {
    const Instruction& instruction = program[i];
    if (!job.Runs(rank, instruction)) continue;
    if (instruction.graph == i) graph_order = order;
    const auto add = [&](const Kernel& kernel) {
      if (!job.Recorded(kernel.launch_ns)) return;
      const bool copies = instruction.kind == Instruction::kCopy;
      // A graph's kernels share its launch. The custom collective's name follows the table's.
      const bool replayed = instruction.graph >= 0;
      const uint64_t node = replayed ? order + kernel.index - graph_order + 1 : 0;
      const uint32_t name = job.IsCustom(instruction) ? names.names.size() : names.Of(instruction, kernel.index);
      recording.work.push_back({job.OnClock(rank, kernel.start_ns), job.OnClock(rank, kernel.end_ns),
                                job.OnClock(rank, kernel.launch_ns), replayed ? graph_order : order + kernel.index,
                                copies ? instruction.bytes : kernel.blocks, node, name, device,
                                kFirstStream + instruction.stream, ThreadOf(instruction),
                                static_cast<uint8_t>(copies ? pb::ACTIVITY_COPY : pb::ACTIVITY_KERNEL), false});
    };
    const Timing& timing = job.timings(rank)[i];
    if (instruction.communicates()) {
      add({0, timing.launch_ns, timing.start_ns, timing.end_ns, 16});
    } else if (instruction.kernels > 0) {
      job.ForEachKernel(rank, i, std::cref(add));
    }
  }
  // The compute stream is in order already.
  const auto others = std::stable_partition(recording.work.begin(), recording.work.end(),
                                            [](const Work& work) { return work.stream == kFirstStream; });
  const auto earlier = [](const Work& a, const Work& b) { return a.start_ns < b.start_ns; };
  std::stable_sort(others, recording.work.end(), earlier);
  std::inplace_merge(recording.work.begin(), others, recording.work.end(), earlier);
}

// As with NVTX, a range that began before the recording is unknown.
void RecordRanges(const Job& job, int rank, Recording& recording) {
  Ledger& ledger = recording.ledger;
  std::vector<size_t> open;
  for (size_t i = 0; i < job.program(rank).size(); ++i) {
    const Instruction& instruction = job.program(rank)[i];
    if (!job.Recorded(job.timings(rank)[i].launch_ns)) continue;
    const int64_t time_ns = job.OnClock(rank, job.timings(rank)[i].launch_ns);
    if (instruction.kind == Instruction::kPushRange) {
      const uint32_t name = std::ranges::find(ledger.range_names, instruction.range) - ledger.range_names.begin();
      if (name == ledger.range_names.size()) ledger.range_names.push_back(instruction.range);
      recording.range_events.push_back({time_ns, kMainThread, name + 1, open.size(), true});
      open.push_back(ledger.ranges.size());
      ledger.ranges.push_back({time_ns, recording.meta.end_ns() - time_ns, kMainThread, name, true});
    } else if (instruction.kind == Instruction::kPopRange && !open.empty()) {
      Range& range = ledger.ranges[open.back()];
      open.pop_back();
      range = {range.begin_ns, time_ns - range.begin_ns, range.thread, range.name, false};
      recording.range_events.push_back({time_ns, kMainThread, 0, open.size(), true});
    }
  }
}

bool HasOwnLaunch(const Work& work) { return work.graph_node <= 1; }

Recording Record(const Job& job, int rank) {
  Recording recording{.meta = DefinitionsOf(job, rank)};
  recording.meta.set_begin_ns(job.OnClock(rank, job.record_from_ns()));
  recording.meta.set_end_ns(job.OnClock(rank, job.record_to_ns()));
  RecordWork(job, rank, recording);
  if (job.config().ranges) RecordRanges(job, rank, recording);
  Ledger& ledger = recording.ledger;
  for (const auto& [operation, instruction] : OperationsOf(job, rank)) {
    if (!job.Recorded(job.timings(rank)[instruction].launch_ns)) continue;
    ledger.operations.push_back(operation);
    if (operation.function == pb::FUNCTION_ALL_REDUCE && operation.bytes == operation.element_bytes) {
      const bool barrier = job.program(rank)[instruction].phase == Phase::kBarrier;
      ledger.call_sites.push_back({operation.time_ns, operation.group, barrier});
    }
  }
  recording.counts[pb::RECORD_ACTIVITY] = recording.work.size();
  recording.counts[pb::RECORD_LAUNCH] = std::ranges::count_if(recording.work, HasOwnLaunch);
  recording.counts[pb::RECORD_OPERATION] = ledger.operations.size() + ledger.call_sites.size();
  recording.counts[pb::RECORD_RANGE] = recording.range_events.size();
  for (size_t kind = 0; kind < recording.counts.size(); ++kind) {
    pb::Tally& tally = *recording.meta.add_tallies();
    tally.set_kind(static_cast<pb::RecordKind>(kind));
    tally.set_produced(recording.counts[kind]);
  }
  return recording;
}

absl::Status WriteSegments(const Recording& recording, const std::filesystem::path& part) {
  Definitions definitions;
  NDT_RETURN_IF_ERROR(definitions.Merge(recording.meta));
  Spool spool(part, definitions, {});
  pb::Records records;
  *records.mutable_meta() = recording.meta;
  pb::Ledger& ledger = *records.mutable_ledger();
  EncodeRows(recording.ledger.operations, *ledger.mutable_operations());
  EncodeRows(recording.ledger.call_sites, *ledger.mutable_call_sites());
  EncodeRows(recording.range_events, *ledger.mutable_ranges());
  for (const std::string& name : recording.ledger.range_names) ledger.mutable_ranges()->add_names(name);
  NDT_RETURN_IF_ERROR(spool.Append(records, recording.meta.begin_ns()));

  for (size_t first = 0; first < recording.work.size(); first += kRowsPerMessage) {
    std::vector<Activity> activities;
    std::vector<Launch> launches;
    for (size_t i = first; i < std::min(first + kRowsPerMessage, recording.work.size()); ++i) {
      const Work& work = recording.work[i];
      activities.push_back({work.start_ns, work.end_ns - work.start_ns, work.kind, work.name, work.device, work.stream,
                            work.correlation(), work.size, work.graph_node});
      if (HasOwnLaunch(work)) launches.push_back({work.launch_ns, work.thread, work.correlation()});
    }
    records.Clear();
    EncodeRows(launches, *records.mutable_launches());
    EncodeRows(activities, *records.mutable_device()->mutable_activities());
    NDT_RETURN_IF_ERROR(spool.Append(records, recording.meta.begin_ns()));
  }
  return absl::OkStatus();
}

Digest Reduce(const Recording& recording) {
  Definitions definitions;
  definitions.Merge(recording.meta).IgnoreError();  // Validate has kept the job within the bounds.
  Digest digest = std::move(BuildDigests(
      definitions, recording.ledger, [&](const auto& consume) { consume(recording.work); },
      CommunicationNames::FromEnvironment())[0]);
  pb::Meta& meta = *digest.head.mutable_meta();
  meta.set_begin_ns(recording.meta.begin_ns());
  meta.set_end_ns(recording.meta.end_ns());
  *meta.mutable_tallies() = recording.meta.tallies();
  digest.head.mutable_stored()->Assign(recording.counts.begin(), recording.counts.end());
  return digest;
}

pb::Manifest ManifestOf(const Job& job, int first_rank) {
  const Config& config = job.config();
  const int host = job.HostOf(first_rank);
  const bool own_clock = config.clock_offset_ns != 0 || config.clock_drift_ppm != 0;
  Random random({config.seed, 2, static_cast<uint64_t>(host)});
  pb::Manifest manifest;
  manifest.set_host(absl::StrFormat("sim%04d", host));
  manifest.set_job("simulated");
  manifest.set_recording(config.seed + 1);
  manifest.set_source("agent");
  manifest.set_part(random.Next());
  manifest.set_clock_id(own_clock ? manifest.host() : "shared");
  manifest.set_begin_ns(job.OnClock(first_rank, job.record_from_ns()));
  manifest.set_end_ns(job.OnClock(first_rank, job.record_to_ns()));
  // NTP leaves wall clocks a millisecond or two apart.
  const auto wall_error_ns = static_cast<int64_t>(own_clock ? random.Uniform(-2, 2) * kMillisecond : 0);
  manifest.set_host_to_wall_ns(kUnixEpochNs + job.record_from_ns() - manifest.begin_ns() + wall_error_ns);
  return manifest;
}

absl::Status WritePart(const Job& job, int first_rank, const std::filesystem::path& folder, Detail detail) {
  pb::Manifest manifest = ManifestOf(job, first_rank);
  const std::filesystem::path part = folder / PartName(manifest.part());
  for (int rank = first_rank; rank < std::min(first_rank + job.config().ranks_per_host, job.world_size()); ++rank) {
    if (job.IsMissing(rank)) continue;
    std::error_code error;
    std::filesystem::create_directories(part, error);
    if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot make ", part.string()));
    const Recording recording = Record(job, rank);
    pb::ProcessEntry& entry = *manifest.add_processes();
    entry.set_instance(InstanceOf(job, rank));
    entry.set_rank(rank);
    entry.set_finished(true);
    *entry.mutable_tallies() = recording.meta.tallies();
    NDT_RETURN_IF_ERROR(detail == Detail::kSegments
                            ? WriteSegments(recording, part)
                            : WriteDigestFile(DigestPath(part, entry.instance()), std::array{Reduce(recording)}));
  }
  if (manifest.processes().empty()) return absl::OkStatus();
  NDT_RETURN_IF_ERROR(WriteManifest(part, manifest));
  NDT_RETURN_IF_ERROR(WriteDigests(part));
  return WriteSummaries(part);
}

}  // namespace

pb::Meta DefinitionsOf(const Job& job, int rank) {
  pb::Meta meta;
  pb::Process& process = *meta.mutable_process();
  process.set_instance(InstanceOf(job, rank));
  process.set_job("simulated");
  process.set_rank(rank);
  process.set_world_size(job.world_size());
  process.set_pid(kMainThread);
  process.set_command("ndtrace-sim");
  process.set_nccl_interface(job.config().plugin && job.world_size() > 1 ? 5 : 0);
  if (job.config().fault.kind == Fault::kLostOverlap) {
    for (const char* name : {"CUDA_DEVICE_MAX_CONNECTIONS", "TORCH_NCCL_ENABLE_TIMING"}) {
      pb::Setting& setting = *process.add_settings();
      setting.set_name(name);
      setting.set_value("1");
    }
  }
  meta.mutable_names()->Assign(Names().names.begin(), Names().names.end());
  if (!job.config().custom_collective.empty()) meta.add_names(job.config().custom_collective);
  pb::Device& device = *meta.add_devices();
  device.set_ordinal(DeviceOf(job, rank));
  device.set_uuid(absl::StrFormat("GPU-00000000-0000-0000-0000-%012x", rank));
  device.set_name("Simulated GPU");
  for (const uint32_t id : {kMainThread, kAutogradThread}) {
    pb::Thread& thread = *meta.add_threads();
    thread.set_id(id);
    thread.set_name(id == kMainThread ? "python" : absl::StrCat("pt_autograd_", device.ordinal()));
  }
  for (int role = 0; role < kRoleCount && job.config().plugin; ++role) {
    const Communicator* communicator = job.communicator(rank, static_cast<Role>(role));
    if (communicator == nullptr) continue;
    pb::Communicator& definition = *meta.add_communicators();
    definition.set_id(1 + role);
    definition.set_hash(communicator->hash);
    definition.set_rank(communicator->RankOf(rank));
    definition.set_size(communicator->members.size());
    definition.set_device(device.ordinal());
  }
  return meta;
}

std::vector<HostOperation> OperationsOf(const Job& job, int rank) {
  std::vector<HostOperation> operations;
  absl::flat_hash_map<std::tuple<Role, pb::Function, int, bool>, uint64_t> sequences;
  const std::span<const Instruction> program = job.program(rank);
  uint32_t correlation = 1;
  for (size_t i = 0; i < program.size() && job.config().plugin; correlation += program[i++].kernels) {
    const Instruction& instruction = program[i];
    if (!instruction.communicates() || job.IsCustom(instruction)) continue;
    const Communicator& communicator = *job.communicator(rank, instruction.role);
    const auto add = [&](pb::Function function, int peer, uint64_t bytes) {
      const auto plan = static_cast<uint32_t>(i + 1);
      const uint8_t ring = IsPointToPoint(function) ? 0 : 1;
      // The graph was captured before the recording, and NCCL reports each operation just before it is replayed.
      const bool replayed = instruction.graph >= 0;
      const Timing& timing = job.timings(rank)[i];
      operations.push_back(
          {{.time_ns = job.OnClock(rank, replayed ? timing.start_ns - kMicrosecond : timing.launch_ns + 1),
            .communicator = 1U + instruction.role,
            .function = static_cast<uint8_t>(function),
            .flags = static_cast<uint8_t>(replayed               ? pb::OPERATION_REPLAYED
                                          : instruction.autograd ? pb::OPERATION_AUTOGRAD
                                                                 : pb::OPERATION_PLAIN),
            .sequence = sequences[{instruction.role, function, peer, replayed}]++,
            .bytes = bytes,
            .element_bytes = instruction.element_bytes,
            .peer = peer,
            .algorithm = ring,
            .protocol = static_cast<uint8_t>(ring * (bytes < 65'536 ? 1 : 3)),
            .thread = ThreadOf(instruction),
            .correlation = replayed ? 0 : correlation,
            .plan = plan,
            .group = plan},
           i});
    };
    for (const Instruction::Transfer& transfer : instruction.transfers) {
      const int peer = communicator.RankOf(Neighbour(job.layout(), rank, instruction.axis, transfer.steps));
      add(transfer.sends ? pb::FUNCTION_SEND : pb::FUNCTION_RECV, peer, instruction.bytes);
    }
    if (instruction.function == pb::FUNCTION_ALL_TO_ALL) {
      for (int peer = 0; peer < communicator.members.size(); ++peer) {
        add(pb::FUNCTION_SEND, peer, job.RoutedBytes(rank, communicator.members[peer], i));
        add(pb::FUNCTION_RECV, peer, job.RoutedBytes(communicator.members[peer], rank, i));
      }
    } else if (instruction.kind == Instruction::kCollective) {
      add(instruction.function, instruction.function == pb::FUNCTION_BROADCAST ? 0 : -1, instruction.bytes);
    }
  }
  return operations;
}

Digest DigestOf(const Job& job, int rank) { return Reduce(Record(job, rank)); }

absl::Status WriteCapture(const Job& job, const std::filesystem::path& folder, Detail detail) {
  const int per_host = job.config().ranks_per_host;
  return ParallelFor(job.HostOf(job.world_size() - 1) + 1,
                     [&](size_t host) { return WritePart(job, host * per_host, folder, detail); });
}

}  // namespace ndtrace::sim
