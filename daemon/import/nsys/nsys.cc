// Reads what `nsys export --type=sqlite` writes: one process or many, each with one GPU or several.

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/import/communicators.h"
#include "daemon/import/importer.h"
#include "daemon/import/nsys/database.h"
#include "daemon/import/nsys/nccl_ranges.h"
#include "daemon/import/sorted_rows.h"
#include "daemon/store/kernel_kinds.h"

namespace ndtrace::nsys {
namespace {

using Row = NsysDatabase::Row;

constexpr std::string_view kReportMagic = "NVIDIA Tegra Profiler Report";
constexpr size_t kMaxLabelLength = 200;
constexpr size_t kMaxGpusInFile = 1024;
constexpr size_t kMaxFileNameBytes = size_t{64} << 20;
constexpr size_t kMaxCacheBytes = size_t{16} << 20;
constexpr size_t kMaxCopiedRanges = size_t{1} << 21;

bool ContainsText(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// A global id has 24 bits each for the thread and the process, below those of the machine.
uint32_t ThreadOf(int64_t global_id) { return global_id & 0xffffff; }
uint64_t ProcessOf(int64_t global_id) { return static_cast<uint64_t>(global_id) >> 24; }
int PidOf(uint64_t process) { return process & 0xffffff; }

// PyTorch's emit_nvtx makes a range of each operator and annotation, and appends its numbers: "aten::mm, seq = 7, op_id
// = 9". Returns an annotation's name without them, and nothing of an operator's.
std::string_view AnnotationName(std::string_view name) {
  const size_t numbers = std::min(name.find(", op_id = "), name.find(", seq = "));
  if (numbers == std::string_view::npos) return name;
  for (const char* prefix : {"aten::", "autograd::", "torch::", "c10d::", "nccl:", "record_param_comms", "detach"}) {
    if (name.starts_with(prefix)) return {};
  }
  return ContainsText(name, ", seq = ") ? std::string_view() : name.substr(0, numbers);
}

// By CUpti_ActivityMemcpyKind.
std::string_view CopyName(uint64_t kind) {
  constexpr std::array<std::string_view, 14> kNames = {
      "Memcpy",      "Memcpy HtoD", "Memcpy DtoH", "Memcpy HtoA", "Memcpy AtoH", "Memcpy AtoA", "Memcpy AtoD",
      "Memcpy DtoA", "Memcpy DtoD", "Memcpy HtoH", "Memcpy PtoP", "Memcpy HtoD", "Memcpy DtoH", "Memcpy DtoD"};
  return kNames[kind < kNames.size() ? kind : 0];
}

class NsysReader {
 public:
  absl::StatusOr<Trace> Read(const TraceInput& input);

 private:
  struct KernelName {
    uint32_t id = 0;
    bool communicates = false;
    pb::Function function = pb::FUNCTION_UNKNOWN;
  };
  struct Gpu {
    size_t list = 0;
    uint64_t kernels = 0;
    bool communicates = false;
    absl::flat_hash_map<int64_t, KernelName> names;  // By the id in StringIds.
    RankTrace rank;
  };
  struct Process {
    size_t list = 0;
    std::map<uint32_t, Gpu> gpus;
    std::vector<NcclRanges::Kernel> communication;  // By correlation, once all kernels are read.
    NcclRanges nccl;
    std::map<uint32_t, std::string> threads;
  };

  absl::Status ReadSession();
  absl::Status ReadKernels();
  absl::Status ChooseRanks();
  absl::Status ReadTransfers();
  absl::Status ReadLaunches();
  absl::Status ReadRanges();
  absl::Status ReadThreads();
  absl::Status ReadDevices();
  absl::Status ReadDiagnostics();
  void FinishProcess(uint64_t id, Process& process);
  absl::Status SetRank(std::string_view file_name);

  absl::Status AddActivity(Gpu& gpu, const Row& row, Activity& activity);
  absl::StatusOr<uint32_t> NameId(NameTable& table, std::string_view name);
  absl::StatusOr<std::string_view> CachedString(int64_t id);
  Process* FindProcess(int64_t global_id);
  Gpu* FindGpu(int64_t global_id, int64_t device);
  int64_t TimeAt(const Row& row, int column) const;

  NsysDatabase database_;
  Trace trace_;
  std::string host_;
  int64_t session_start_ns_ = kSecond;
  std::map<std::string, int64_t> variables_;
  std::map<uint64_t, Process> processes_;
  SortedRows<Activity> activities_;
  SortedRows<Launch> launches_;
  absl::flat_hash_map<int64_t, std::string> strings_;
  size_t cache_bytes_ = 0;
  size_t name_bytes_ = 0;
};

// Times count from the session's start, unless the export had --ts-normalize. Gives 0 for one that is out of range.
int64_t NsysReader::TimeAt(const Row& row, int column) const {
  const int64_t time = row.Integer(column);
  if (time > kMaxDuration) return time <= kMaxTime - kMaxDuration ? time : 0;
  return time > -session_start_ns_ ? session_start_ns_ + time : 0;
}

NsysReader::Process* NsysReader::FindProcess(int64_t global_id) {
  const auto found = processes_.find(ProcessOf(global_id));
  return found == processes_.end() ? nullptr : &found->second;
}

NsysReader::Gpu* NsysReader::FindGpu(int64_t global_id, int64_t device) {
  Process* process = FindProcess(global_id);
  if (process == nullptr) return nullptr;
  const auto found = process->gpus.find(device);
  return found == process->gpus.end() ? nullptr : &found->second;
}

// The result is valid until the next call.
absl::StatusOr<std::string_view> NsysReader::CachedString(int64_t id) {
  constexpr size_t kMaxCachedBytes = 1024;
  if (const auto found = strings_.find(id); found != strings_.end()) return found->second;
  if (cache_bytes_ > kMaxCacheBytes) {
    strings_.clear();
    cache_bytes_ = 0;
  }
  NDT_ASSIGN_OR_RETURN(const std::string text, database_.String(id));
  cache_bytes_ += std::min(text.size(), kMaxCachedBytes) + 2 * sizeof(std::string);
  return strings_[id] = text.substr(0, kMaxCachedBytes);
}

absl::StatusOr<uint32_t> NsysReader::NameId(NameTable& table, std::string_view name) {
  const size_t known = table.names().size();
  const uint32_t id = table.Id(Printable(name), trace_.counted_notes);
  if (table.names().size() > known) name_bytes_ += table.names().back().size() + sizeof(std::string);
  if (name_bytes_ > kMaxFileNameBytes) return absl::ResourceExhaustedError("has more than 64 MiB of names");
  return id;
}

absl::Status NsysReader::ReadSession() {
  NDT_RETURN_IF_ERROR(database_.Scan("TARGET_INFO_SESSION_START_TIME", {"utcEpochNs"}, [&](const Row& row) {
    if (row.Integer(0) > 0 && row.Integer(0) < kMaxTime - 2 * kMaxDuration) session_start_ns_ = row.Integer(0);
    return absl::OkStatus();
  }));
  NDT_RETURN_IF_ERROR(database_.Scan("TARGET_INFO_SYSTEM_ENV", {"name", "value"}, [&](const Row& row) {
    if (row.Bytes(0) == "Hostname") host_ = Printable(row.Bytes(1)).substr(0, kMaxLabelLength);
    return absl::OkStatus();
  }));
  // The variables of the process that nsys started, as NAME="VALUE".
  return database_.Scan("META_DATA_CAPTURE", {"name", "value"}, [&](const Row& row) {
    const std::string_view text = row.Bytes(1);
    if (row.Bytes(0) != "PROCESS_0:ENVIRONMENT_VARIABLE" || !text.ends_with('"')) return absl::OkStatus();
    for (const std::string name : {"RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK",
                                   "PMI_SIZE", "SLURM_PROCID", "SLURM_NTASKS"}) {
      if (!text.starts_with(name + "=\"")) continue;
      const JsonText value{text.substr(name.size() + 2, text.size() - name.size() - 3)};
      if (const std::optional<int64_t> number = value.Integer()) variables_[name] = *number;
    }
    return absl::OkStatus();
  });
}

// The tables of activities are all scanned with these columns first.
#define NDT_ACTIVITY_COLUMNS "globalPid", "deviceId", "start", "end", "streamId", "correlationId", "graphNodeId?"

// Leaves the activity's start 0 if it has no usable time.
absl::Status NsysReader::AddActivity(Gpu& gpu, const Row& row, Activity& activity) {
  const int64_t start = TimeAt(row, 2), end = TimeAt(row, 3);
  if (row.Integer(2) == 0 || start == 0 || end < start || end - start > kMaxDuration) {
    ++gpu.rank.lost_activities;
    return absl::OkStatus();
  }
  activity.start = start;
  activity.duration = end - start;
  activity.device = row.Integer(1);
  activity.stream = row.Integer(4);
  activity.correlation = row.Integer(5);
  activity.graph_node = row.Integer(6);
  return activities_.Add(gpu.list, activity);
}

absl::Status NsysReader::ReadKernels() {
  const CommunicationNames communication_names = CommunicationNames::FromEnvironment();
  size_t gpus = 0;
  const auto add = [&](const Row& row) -> absl::Status {
    const uint64_t device = row.Integer(1);
    if (device >= kMaxDevices) return absl::DataLossError(absl::StrCat("has a kernel on GPU ", row.Integer(1)));
    Process& process = processes_[ProcessOf(row.Integer(0))];
    const auto [entry, is_new] = process.gpus.try_emplace(device);
    Gpu& gpu = entry->second;
    if (is_new) gpu.list = process.list = gpus++;
    if (gpus > kMaxGpusInFile) {
      return absl::ResourceExhaustedError(absl::StrCat("has more than ", kMaxGpusInFile, " processes that use a GPU"));
    }
    const auto [name, is_new_name] = gpu.names.try_emplace(row.Integer(7));
    if (is_new_name) {
      NDT_ASSIGN_OR_RETURN(const std::string text, database_.String(row.Integer(7)));
      name_bytes_ += sizeof(*name);
      NDT_ASSIGN_OR_RETURN(const uint32_t id, NameId(gpu.rank.names, text));
      const std::string& kept = gpu.rank.names.names()[id];
      name->second = {id, KindOfKernel(kept, communication_names) == KernelKind::kCommunication,
                      CollectiveInName(kept)};
    }
    Activity kernel{.kind = pb::ACTIVITY_KERNEL, .name = name->second.id, .size = 1};
    for (const int column : {8, 9, 10}) kernel.size *= row.Integer(column);
    NDT_RETURN_IF_ERROR(AddActivity(gpu, row, kernel));
    ++gpu.kernels;
    gpu.communicates |= name->second.communicates;
    if (name->second.communicates && kernel.start != 0 && kernel.graph_node == 0 && kernel.correlation != 0) {
      process.communication.push_back({.start_ns = kernel.start,
                                       .end_ns = kernel.start + kernel.duration,
                                       .correlation = kernel.correlation,
                                       .device = kernel.device,
                                       .function = name->second.function});
    }
    return absl::OkStatus();
  };
  return database_.Scan("CUPTI_ACTIVITY_KIND_KERNEL",
                        {NDT_ACTIVITY_COLUMNS, "demangledName", "gridX?", "gridY?", "gridZ?"}, add);
}

// Where some GPUs communicate, the rest is the work of helpers, or what a rank ran before it chose its GPU.
absl::Status NsysReader::ChooseRanks() {
  if (processes_.empty()) {
    return absl::InvalidArgumentError("has no kernels (profile with --trace=cuda,nvtx --cuda-graph-trace=node)");
  }
  bool communicates = false;
  for (const auto& [id, process] : processes_) {
    for (const auto& [device, gpu] : process.gpus) communicates |= gpu.communicates;
  }
  for (auto& [id, process] : processes_) {
    std::erase_if(process.gpus, [&](const auto& entry) {
      if (!communicates || entry.second.communicates) return false;
      trace_.counted_notes["kernel(s) were left out, since their process never communicates on their GPU"] +=
          entry.second.kernels;
      return true;
    });
    std::ranges::sort(process.communication, {}, &NcclRanges::Kernel::correlation);
  }
  std::erase_if(processes_, [](const auto& entry) { return entry.second.gpus.empty(); });
  return absl::OkStatus();
}

absl::Status NsysReader::ReadTransfers() {
  const auto add = [&](const Row& row, pb::ActivityKind kind, std::string_view name) {
    Gpu* gpu = FindGpu(row.Integer(0), row.Integer(1));
    if (gpu == nullptr) return absl::OkStatus();
    Activity activity{.kind = static_cast<uint8_t>(kind),
                      .name = gpu->rank.names.Id(name, trace_.counted_notes),
                      .size = static_cast<uint64_t>(std::max<int64_t>(row.Integer(7), 0))};
    return AddActivity(*gpu, row, activity);
  };
  NDT_RETURN_IF_ERROR(
      database_.Scan("CUPTI_ACTIVITY_KIND_MEMCPY", {NDT_ACTIVITY_COLUMNS, "bytes", "copyKind"},
                     [&](const Row& row) { return add(row, pb::ACTIVITY_COPY, CopyName(row.Integer(8))); }));
  NDT_RETURN_IF_ERROR(database_.Scan("CUPTI_ACTIVITY_KIND_MEMSET", {NDT_ACTIVITY_COLUMNS, "bytes"},
                                     [&](const Row& row) { return add(row, pb::ACTIVITY_MEMSET, "Memset"); }));
  // By default a CUDA graph is one record. As a kernel, it would make the waits within it look like compute.
  return database_.Scan("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", {"globalPid", "deviceId"}, [&](const Row& row) {
    if (Gpu* gpu = FindGpu(row.Integer(0), row.Integer(1))) gpu->rank.lacks_activities = true;
    ++trace_.counted_notes["CUDA graph launch(es) lack their kernels; profile with --cuda-graph-trace=node"];
    return absl::OkStatus();
  });
}

// The table holds the driver's calls too.
absl::Status NsysReader::ReadLaunches() {
  const auto add = [&](const Row& row) -> absl::Status {
    Process* process = FindProcess(row.Integer(0));
    const Launch launch{TimeAt(row, 1), ThreadOf(row.Integer(0)), static_cast<uint32_t>(row.Integer(2))};
    if (process == nullptr || launch.time_ns == 0 || launch.correlation == 0) return absl::OkStatus();
    NDT_ASSIGN_OR_RETURN(const std::string_view name, CachedString(row.Integer(3)));
    if (!ContainsText(name, "Launch") && !ContainsText(name, "Memcpy") && !ContainsText(name, "Memset")) {
      return absl::OkStatus();
    }
    const auto kernel =
        std::ranges::lower_bound(process->communication, launch.correlation, {}, &NcclRanges::Kernel::correlation);
    if (kernel != process->communication.end() && kernel->correlation == launch.correlation) {
      kernel->launch_ns = launch.time_ns;
      kernel->thread = launch.thread;
    }
    return launches_.Add(process->list, launch);
  };
  return database_.Scan("CUPTI_ACTIVITY_KIND_RUNTIME", {"globalTid", "start", "correlationId", "nameId"}, add);
}

absl::Status NsysReader::ReadRanges() {
  constexpr int kPushPopRange = 59, kStartEndRange = 60;
  size_t copies = 0;
  NcclPayloadReader payloads;
  NDT_RETURN_IF_ERROR(payloads.ReadSchemas(database_));
  const auto add = [&](const Row& row) -> absl::Status {
    Process* process = FindProcess(row.Integer(0));
    const int64_t type = row.Integer(1), begin_ns = TimeAt(row, 2), end_ns = TimeAt(row, 3);
    if (process == nullptr || (type != kPushPopRange && type != kStartEndRange)) return absl::OkStatus();
    if (row.IsNull(3) || begin_ns == 0 || end_ns < begin_ns || end_ns - begin_ns > kMaxDuration) {
      ++trace_.counted_notes["NVTX range(s) with no end or no usable time were left out"];
      return absl::OkStatus();
    }
    std::string_view name = row.Bytes(4);
    if (!row.IsNull(5)) {
      NDT_ASSIGN_OR_RETURN(name, CachedString(row.Integer(5)));
    }
    const uint32_t thread = type == kPushPopRange ? ThreadOf(row.Integer(0)) : 0;
    if (row.Integer(6) != 0 && name.starts_with("nccl")) {
      NcclPayload payload = payloads.FromBlob(row.Bytes(7));
      if (row.IsNull(7) && !row.IsNull(8)) payload = payloads.FromJson(row.Bytes(8));
      process->nccl.AddRange(name, begin_ns, end_ns, thread, payload, trace_.counted_notes);
      return absl::OkStatus();
    }
    name = AnnotationName(name);
    // Each GPU of a process gets a copy, so of those with several only the user's own ranges are kept.
    if (name.empty() || (process->gpus.size() > 1 && row.Integer(6) != 0)) return absl::OkStatus();
    copies += process->gpus.size() - 1;
    if (copies > kMaxCopiedRanges) return absl::ResourceExhaustedError("has too many NVTX ranges; profile fewer steps");
    for (auto& [device, gpu] : process->gpus) {
      NDT_ASSIGN_OR_RETURN(const uint32_t id, NameId(gpu.rank.range_names, name));
      gpu.rank.ranges.push_back({begin_ns, end_ns - begin_ns, thread, id});
    }
    return absl::OkStatus();
  };
  return database_.Scan(
      "NVTX_EVENTS",
      {"globalTid", "eventType", "start", "end", "text", "textId?", "domainId?", "binaryData?", "jsonText?"}, add);
}

absl::Status NsysReader::ReadThreads() {
  return database_.Scan("ThreadNames", {"globalTid", "nameId"}, [&](const Row& row) -> absl::Status {
    Process* process = FindProcess(row.Integer(0));
    if (process == nullptr || process->threads.size() >= kMaxThreads / process->gpus.size()) return absl::OkStatus();
    NDT_ASSIGN_OR_RETURN(const std::string_view text, CachedString(row.Integer(1)));
    // A thread that was renamed is listed under both names.
    std::string& name = process->threads[ThreadOf(row.Integer(0))];
    if (!IsAutogradThread(name)) name = Printable(text.substr(0, 32));
    return absl::OkStatus();
  });
}

absl::Status NsysReader::ReadDevices() {
  std::map<int64_t, pb::Device> devices;
  NDT_RETURN_IF_ERROR(database_.Scan("TARGET_INFO_GPU", {"id?", "name?", "uuid?"}, [&](const Row& row) {
    if (devices.size() == kMaxDevices) return absl::OkStatus();
    pb::Device& device = devices[row.Integer(0)];
    device.set_name(Printable(row.Bytes(1)).substr(0, kMaxLabelLength));
    const std::string uuid = Printable(row.Bytes(2)).substr(0, kMaxLabelLength);
    if (!uuid.empty()) device.set_uuid(uuid.starts_with("GPU-") ? uuid : "GPU-" + uuid);
    return absl::OkStatus();
  }));
  // Each process has its own numbers for the GPUs.
  std::map<std::pair<int64_t, int64_t>, Gpu*> gpus;
  for (auto& [id, process] : processes_) {
    for (auto& [device, gpu] : process.gpus) gpus[{PidOf(id), device}] = &gpu;
  }
  return database_.Scan("TARGET_INFO_CUDA_DEVICE", {"pid?", "cudaId?", "gpuId?"}, [&](const Row& row) {
    const auto gpu = gpus.find({row.Integer(0), row.Integer(1)});
    const auto device = devices.find(row.Integer(2));
    if (gpu == gpus.end() || row.IsNull(2) || device == devices.end()) return absl::OkStatus();
    gpu->second->rank.devices = {device->second};
    gpu->second->rank.devices[0].set_ordinal(row.Integer(1));
    return absl::OkStatus();
  });
}

absl::Status NsysReader::ReadDiagnostics() {
  constexpr int kWarning = 2, kError = 3;
  constexpr size_t kMaxShown = 4;
  std::set<std::string> shown;
  return database_.Scan("DIAGNOSTIC_EVENT", {"globalPid?", "severity?", "text?"}, [&](const Row& row) {
    const std::string_view text = row.Bytes(2);
    if (FindProcess(row.Integer(0)) == nullptr || (row.Integer(1) != kWarning && row.Integer(1) != kError))
      return absl::OkStatus();
    if (shown.size() == kMaxShown ||
        !(ContainsText(text, "CUDA") || ContainsText(text, "CUPTI") || ContainsText(text, "NVTX"))) {
      return absl::OkStatus();
    }
    const std::string& kept = *shown.insert(Printable(text.substr(0, kMaxLabelLength))).first;
    ++trace_.counted_notes[absl::StrCat("warning(s) of Nsight Systems say: ", kept)];
    return absl::OkStatus();
  });
}

void NsysReader::FinishProcess(uint64_t id, Process& process) {
  std::map<uint32_t, RankTrace*> ranks;
  for (auto& [device, gpu] : process.gpus) {
    RankTrace& rank = *(ranks[device] = &gpu.rank);
    rank.host = host_;
    rank.process.set_pid(PidOf(id));
    rank.launch_stream = launches_.Stream(process.list);
    const absl::flat_hash_set<uint32_t> wild = StreamActivities(activities_, gpu.list, rank, trace_.counted_notes);
    std::erase_if(process.communication,
                  [&](const NcclRanges::Kernel& each) { return wild.contains(each.correlation); });
    for (const auto& [thread, name] : process.threads) {
      rank.threads.emplace_back().set_id(thread);
      rank.threads.back().set_name(name);
    }
  }
  process.nccl.Finish(std::move(process.communication), ranks, trace_.counted_notes);
  for (const auto& [device, rank] : ranks) {
    for (CommunicationCall& call : rank->calls) {
      const auto name = process.threads.find(call.operation.thread);
      if (name != process.threads.end() && IsAutogradThread(name->second))
        call.operation.flags |= pb::OPERATION_AUTOGRAD;
    }
    trace_.ranks.push_back(std::move(*rank));
  }
}

// Where nsys ran a launcher, its variables and the file's name number the launchers and not the ranks.
absl::Status NsysReader::SetRank(std::string_view file_name) {
  if (trace_.ranks.size() > 1) return absl::OkStatus();
  pb::Process& process = trace_.ranks[0].process;
  const auto set_rank = [&](int64_t rank) {
    process.set_rank(rank);
    return CheckRank(rank);
  };
  if (const std::optional<int64_t> named = RankInName(file_name); named && !variables_.contains("RANK")) {
    ++trace_.counted_notes["rank(s) were taken from the file's name"];
    return set_rank(*named);
  }
  for (const auto& [rank_name, size_name] : {std::pair("RANK", "WORLD_SIZE"),
                                             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                             {"PMI_RANK", "PMI_SIZE"},
                                             {"SLURM_PROCID", "SLURM_NTASKS"}}) {
    if (!variables_.contains(rank_name)) continue;
    const int64_t rank = variables_[rank_name], size = variables_[size_name];
    if (size > rank && size > 0 && size <= kMaxRanks) process.set_world_size(size);
    return set_rank(rank);
  }
  return absl::OkStatus();
}

absl::StatusOr<Trace> NsysReader::Read(const TraceInput& input) {
  NDT_RETURN_IF_ERROR(database_.Open(input.path, input.head));
  NDT_ASSIGN_OR_RETURN(const bool is_export, database_.HasTable("StringIds"));
  if (!is_export) return absl::InvalidArgumentError("is a database, but no export of Nsight Systems");
  for (const auto read : {&NsysReader::ReadSession, &NsysReader::ReadKernels, &NsysReader::ChooseRanks,
                          &NsysReader::ReadTransfers, &NsysReader::ReadLaunches, &NsysReader::ReadRanges,
                          &NsysReader::ReadThreads, &NsysReader::ReadDevices, &NsysReader::ReadDiagnostics}) {
    NDT_RETURN_IF_ERROR((this->*read)());
  }
  for (auto& [id, process] : processes_) FinishProcess(id, process);
  NDT_RETURN_IF_ERROR(SetRank(input.path.filename().string()));
  return std::move(trace_);
}

std::string ShellWord(const std::filesystem::path& path) {
  const std::string text = path.string().starts_with('-') ? "./" + path.string() : path.string();
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || ContainsText("/._-+", {&c, 1}); };
  return std::ranges::all_of(text, is_plain) ? text : "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
}

absl::StatusOr<Trace> ReadNsysFile(const TraceInput& input) {
  if (input.head.starts_with(kSqliteMagic)) return NsysReader().Read(input);
  if (kSqliteMagic.starts_with(input.head)) return absl::DataLossError("is cut off; copy or export it again");
  const std::filesystem::path output = std::filesystem::path(input.path).replace_extension(".sqlite");
  return absl::InvalidArgumentError(absl::StrCat(
      "is a report of Nsight Systems, which only nsys can read; run `nsys export --type=sqlite --include-blobs=true "
      "--force-overwrite=true --output=",
      ShellWord(output), " ", ShellWord(input.path), "` and import the result"));
}

bool IsNsysFile(const std::filesystem::path& path, std::string_view head) {
  return head.starts_with(kSqliteMagic) || head.starts_with(kReportMagic) || path.extension() == ".nsys-rep" ||
         (path.extension() == ".sqlite" && kSqliteMagic.starts_with(head));
}

}  // namespace
}  // namespace ndtrace::nsys

namespace ndtrace {

Importer NsysImporter() {
  return {.source = "nsys",
          .tool = "Nsight Systems",
          .a_file = "an export of Nsight Systems",
          .capabilities = {.counts_losses = false},
          .recognises = nsys::IsNsysFile,
          .read = nsys::ReadNsysFile,
          .needs_plain_file = true};
}

}  // namespace ndtrace
