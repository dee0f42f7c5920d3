// Reads the XSpace that XLA's profiler writes for one process. The messages are in tsl/profiler/protobuf/xplane.proto,
// and xla/backends/profiler/gpu/cupti_collector.cc fills them.

#include <algorithm>
#include <charconv>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/import/communicators.h"
#include "daemon/import/importer.h"
#include "daemon/import/sorted_rows.h"
#include "daemon/import/xplane/programs.h"
#include "daemon/store/kernel_kinds.h"

namespace ndtrace::xplane {
namespace {

constexpr size_t kMaxLabelLength = 200;
constexpr size_t kMaxStatText = 256;
constexpr size_t kMaxPlanes = 4096;
constexpr size_t kMaxSteps = size_t{1} << 16;
constexpr size_t kMaxStepsOfAllGpus = 8 * kMaxSteps;
constexpr size_t kMaxMetadataBytes = size_t{64} << 20;
constexpr std::string_view kGpuPlane = "/device:GPU:";

enum SpaceField : uint8_t { kPlanes = 1, kErrors = 2, kWarnings = 3, kHostnames = 4 };
enum PlaneField : uint8_t { kPlaneName = 2, kLines = 3, kEventMetadata = 4, kStatMetadata = 5, kPlaneStats = 6 };
enum LineField : uint8_t { kLineId = 1, kLineName = 2, kTimestampNs = 3, kEvents = 4 };
enum EventField : uint8_t { kMetadataId = 1, kOffsetPs = 2, kDurationPs = 3, kEventStats = 4, kOccurrences = 5 };

// The stats that are read, and their names.
enum Stat : uint8_t {
  kCorrelation,
  kDeviceId,
  kKernelDetails,
  kCopyDetails,
  kMemsetDetails,
  kGraphId,
  kGraphNode,
  kWholeGraph,
  kProgram,
  kInstruction,
  kStep,
  kGlobalDevice,
  kHloProto,
  kProfileStart,
  kProcessId,
  kGpuName,
  kStats
};
constexpr std::string_view kStatNames[kStats] = {
    "correlation_id", "device_id",          "kernel_details",     "memcpy_details",     "memset_details",
    "cuda_graph_id",  "cuda_graph_node_id", "cuda_graph_exec_id", "program_id",         "hlo_op",
    "step_num",       "global_device_id",   "Hlo Proto",          "profile_start_time", "process_id",
    "gpu_device_name"};

// The stats of an event or a plane.
struct Stats {
  enum ValueField : uint8_t { kUnsigned = 3, kSigned = 4, kReference = 7 };

  bool has(Stat stat) const { return fields[stat].number != 0; }
  uint64_t operator[](Stat stat) const { return fields[stat].number == kReference ? 0 : fields[stat].value; }

  ProtoField fields[kStats];
};

struct Event {
  uint64_t metadata = 0;
  int64_t start_ns = 0;  // 0 if it has no usable time.
  int64_t duration_ns = 0;
  Stats stats;
};

// The product of the numbers in "grid:4,2,1" or "size:512".
uint64_t NumberAfter(std::string_view text, std::string_view key) {
  const size_t at = text.find(key);
  if (at == std::string_view::npos) return 0;
  uint64_t product = 1;
  for (const char *next = text.data() + at + key.size(), *end = text.data() + text.size();; ++next) {
    uint64_t number = 0;
    next = std::from_chars(next, end, number).ptr;
    product *= number;
    if (next == end || *next != ',') return product;
  }
}

// The names that CUPTI's other users give to copies.
std::string_view UsualCopyName(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kNames[] = {{"MemcpyH2D", "Memcpy HtoD"},
                                                                      {"MemcpyD2H", "Memcpy DtoH"},
                                                                      {"MemcpyD2D", "Memcpy DtoD"},
                                                                      {"MemcpyP2P", "Memcpy PtoP"}};
  for (const auto& [xla, usual] : kNames) {
    if (name == xla) return usual;
  }
  return name;
}

class XplaneReader {
 public:
  absl::StatusOr<Trace> Read(const std::filesystem::path& path);

 private:
  struct EventName {
    uint32_t id = 0;
    bool communicates = false;
    pb::Function function = pb::FUNCTION_UNKNOWN;
  };
  struct Gpu {
    RankTrace rank;
    uint64_t kernels = 0;
    std::vector<XlaPrograms::Kernel> communication;
  };

  void AddMessage(const std::string& text);
  void ReadStatMetadata(ProtoBytes plane, bool keep_texts);
  void AddStat(ProtoBytes stat, Stats& stats);
  std::string TextOf(const Stats& stats, Stat stat);
  Stats ReadPlaneStats(ProtoBytes plane);
  void ForEachEvent(ProtoBytes plane, std::string_view line_prefix,
                    absl::FunctionRef<void(uint32_t, const Event&)> visit);
  void ReadPrograms(ProtoBytes plane);
  absl::flat_hash_map<uint64_t, EventName> ReadEventNames(ProtoBytes plane, NameTable& table);
  void ReadGpu(ProtoBytes plane, uint32_t ordinal);
  void ReadHost(ProtoBytes plane);
  void AddRanks();
  void Hold(size_t bytes, size_t& held);

  ProtoFile file_;
  Trace trace_;
  std::string host_;
  int pid_ = 0;
  int64_t profile_start_ns_ = kSecond;
  bool dropped_activities_ = false;
  size_t messages_ = 0;
  size_t name_bytes_ = 0;
  const std::shared_ptr<XlaPrograms> programs_ = std::make_shared<XlaPrograms>();
  std::map<uint32_t, Gpu> gpus_;
  SortedRows<Activity> activities_;  // By GPU.
  SortedRows<Launch> launches_;      // Likewise, and at kMaxDevices those that name none.
  std::map<uint64_t, TimeRange> steps_;
  std::set<uint64_t> global_devices_;
  // Of the plane that is being read, by id.
  absl::flat_hash_map<uint64_t, Stat> stat_ids_;
  absl::flat_hash_map<uint64_t, std::string> texts_;
};

void XplaneReader::Hold(size_t bytes, size_t& held) {
  held += bytes + 2 * sizeof(std::string);
  if (held > kMaxMetadataBytes) file_.Fail(absl::ResourceExhaustedError("has more than 64 MiB of names"));
}

void XplaneReader::AddMessage(const std::string& text) {
  constexpr size_t kMaxShown = 4;
  dropped_activities_ |= text.find("device(activity) events") != std::string::npos;
  if (++messages_ <= kMaxShown) ++trace_.counted_notes["warning(s) of XLA's profiler say: " + Printable(text)];
}

// These entries name the stats, and also hold the texts that stats refer to.
void XplaneReader::ReadStatMetadata(ProtoBytes plane, bool keep_texts) {
  stat_ids_ = {};
  texts_ = {};
  size_t held = 0;
  ForEachProtoField(file_, plane, [&](const ProtoField& entry) {
    if (entry.number != kStatMetadata) return;
    const uint64_t id = file_.Find(entry.bytes, 1).value;
    std::string name = file_.Text(file_.Find(file_.Find(entry.bytes, 2).bytes, 2).bytes, kMaxStatText);
    const auto stat = static_cast<Stat>(std::ranges::find(kStatNames, name) - kStatNames);
    if (stat != kStats) stat_ids_[id] = stat;
    if (stat != kStats || keep_texts) Hold(name.size(), held);
    if (keep_texts) texts_[id] = std::move(name);
  });
}

void XplaneReader::AddStat(ProtoBytes stat, Stats& stats) {
  uint64_t id = 0;
  ProtoField value;
  for (ProtoField field; file_.Next(stat, field);) {
    if (field.number == 1) {
      id = field.value;
    } else {
      value = field;
    }
  }
  if (const auto known = stat_ids_.find(id); known != stat_ids_.end()) stats.fields[known->second] = value;
}

std::string XplaneReader::TextOf(const Stats& stats, Stat stat) {
  const ProtoField& field = stats.fields[stat];
  if (field.number != Stats::kReference) return file_.Text(field.bytes, kMaxStatText);
  const auto text = texts_.find(field.value);
  return text == texts_.end() ? "" : text->second;
}

Stats XplaneReader::ReadPlaneStats(ProtoBytes plane) {
  Stats stats;
  ForEachProtoField(file_, plane, [&](const ProtoField& field) {
    if (field.number == kPlaneStats) AddStat(field.bytes, stats);
  });
  return stats;
}

// Gives each event with the id of its line, which is a stream or a thread.
void XplaneReader::ForEachEvent(ProtoBytes plane, std::string_view line_prefix,
                                absl::FunctionRef<void(uint32_t, const Event&)> visit) {
  ForEachProtoField(file_, plane, [&](const ProtoField& line) {
    if (line.number != kLines) return;
    uint32_t id = 0;
    std::string name;
    uint64_t line_ns = 0;
    ForEachProtoField(file_, line.bytes, [&](const ProtoField& field) {
      if (field.number == kLineId) id = field.value;
      if (field.number == kLineName) name = file_.Text(field.bytes, line_prefix.size());
      if (field.number == kTimestampNs) line_ns = field.value;
    });
    if (name != line_prefix) return;
    // Older versions give Unix time here, and newer ones the time since the profile's start.
    if (static_cast<int64_t>(line_ns) <= kMaxDuration) line_ns += profile_start_ns_;
    ForEachProtoField(file_, line.bytes, [&](const ProtoField& entry) {
      if (entry.number != kEvents) return;
      Event event;
      int64_t offset_ps = 0, duration_ps = 0;
      bool aggregated = false;
      ForEachProtoField(file_, entry.bytes, [&](const ProtoField& field) {
        if (field.number == kMetadataId) event.metadata = field.value;
        if (field.number == kOffsetPs) offset_ps = field.value;
        if (field.number == kDurationPs) duration_ps = field.value;
        if (field.number == kEventStats) AddStat(field.bytes, event.stats);
        aggregated |= field.number == kOccurrences;
      });
      const uint64_t start_ns = line_ns + offset_ps / 1000;
      event.duration_ns = duration_ps / 1000;
      if (!aggregated && start_ns <= kMaxTime - kMaxDuration && duration_ps >= 0 && event.duration_ns <= kMaxDuration) {
        event.start_ns = start_ns;
      }
      visit(id, event);
    });
  });
}

// Each program is a kind of event, named as in "jit_step(12)". The number in the name is its id.
void XplaneReader::ReadPrograms(ProtoBytes plane) {
  constexpr int kName = 2, kMetadataStats = 5;
  ForEachProtoField(file_, plane, [&](const ProtoField& entry) {
    if (entry.number != kEventMetadata) return;
    Stats stats;
    std::string name;
    ForEachProtoField(file_, file_.Find(entry.bytes, 2).bytes, [&](const ProtoField& field) {
      if (field.number == kName) name = file_.Text(field.bytes, kMaxNameBytes);
      if (field.number == kMetadataStats) AddStat(field.bytes, stats);
    });
    const size_t open = name.rfind('(');
    if (!stats.has(kHloProto) || open == std::string::npos) return;
    programs_->Add(file_, NumberAfter(std::string_view(name).substr(open), "("), stats.fields[kHloProto].bytes);
  });
}

absl::flat_hash_map<uint64_t, XplaneReader::EventName> XplaneReader::ReadEventNames(ProtoBytes plane,
                                                                                    NameTable& table) {
  const CommunicationNames communication_names = CommunicationNames::FromEnvironment();
  absl::flat_hash_map<uint64_t, EventName> names;
  ForEachProtoField(file_, plane, [&](const ProtoField& entry) {
    if (entry.number != kEventMetadata) return;
    const std::string text =
        Printable(file_.Text(file_.Find(file_.Find(entry.bytes, 2).bytes, 2).bytes, kMaxNameBytes + 1));
    Hold(text.size(), name_bytes_);
    names[file_.Find(entry.bytes, 1).value] = {table.Id(UsualCopyName(text), trace_.counted_notes),
                                               KindOfKernel(text, communication_names) == KernelKind::kCommunication,
                                               CollectiveInName(text)};
  });
  return names;
}

void XplaneReader::ReadGpu(ProtoBytes plane, uint32_t ordinal) {
  Gpu& gpu = gpus_[ordinal];
  ReadStatMetadata(plane, /*keep_texts=*/true);
  gpu.rank.devices.resize(1);
  gpu.rank.devices[0].set_ordinal(ordinal);
  gpu.rank.devices[0].set_name(Printable(TextOf(ReadPlaneStats(plane), kGpuName)).substr(0, kMaxLabelLength));
  const absl::flat_hash_map<uint64_t, EventName> names = ReadEventNames(plane, gpu.rank.names);
  // The other lines hold CUPTI's overhead, or what a viewer has derived from the streams.
  ForEachEvent(plane, "Stream #", [&](uint32_t stream, const Event& event) {
    const Stats& stats = event.stats;
    const auto found = names.find(event.metadata);
    const EventName name = found == names.end() ? EventName() : found->second;
    Activity activity{event.start_ns, event.duration_ns, pb::ACTIVITY_KERNEL, name.id, ordinal, stream};
    if (stats.has(kKernelDetails)) {
      activity.size = NumberAfter(TextOf(stats, kKernelDetails), "grid:");
    } else if (stats.has(kCopyDetails)) {
      activity.kind = pb::ACTIVITY_COPY;
      activity.size = NumberAfter(TextOf(stats, kCopyDetails), "size:");
    } else if (stats.has(kMemsetDetails)) {
      activity.kind = pb::ACTIVITY_MEMSET;
      activity.size = NumberAfter(TextOf(stats, kMemsetDetails), "num_bytes:");
    } else {
      if (!stats.has(kWholeGraph)) return;
      gpu.rank.lacks_activities = true;
      ++trace_.counted_notes
            ["CUDA graph launch(es) lack their kernels; profile without gpu_enable_cupti_activity_graph_trace"];
      return;
    }
    if (event.start_ns == 0) {
      ++gpu.rank.lost_activities;
      return;
    }
    activity.correlation = stats[kCorrelation];
    activity.graph_node = stats[kGraphNode] != 0 ? stats[kGraphNode] : stats[kGraphId];
    file_.Fail(activities_.Add(ordinal, activity));
    if (activity.kind != pb::ACTIVITY_KERNEL) return;
    ++gpu.kernels;
    if (!name.communicates) return;
    if (activity.graph_node != 0) {
      ++trace_.counted_notes
            ["communication kernel(s) in CUDA graphs have no operation; profile with "
             "XLA_FLAGS=--xla_gpu_enable_command_buffer="];
    } else if (activity.correlation != 0) {
      gpu.communication.push_back({activity.start, activity.start + activity.duration,
                                   programs_->Find(stats[kProgram], TextOf(stats, kInstruction)), activity.correlation,
                                   name.function});
    }
  });
}

void XplaneReader::ReadHost(ProtoBytes plane) {
  ReadStatMetadata(plane, /*keep_texts=*/false);
  if (const uint64_t pid = ReadPlaneStats(plane)[kProcessId]; pid != 0) pid_ = static_cast<int>(pid);
  ForEachEvent(plane, "", [&](uint32_t thread, const Event& event) {
    const Stats& stats = event.stats;
    if (stats.has(kGlobalDevice) && global_devices_.size() <= kMaxDevices) global_devices_.insert(stats[kGlobalDevice]);
    if (event.start_ns == 0) return;
    if (const uint32_t correlation = stats[kCorrelation]; correlation != 0) {
      const size_t list = stats.has(kDeviceId) && stats[kDeviceId] < kMaxDevices ? stats[kDeviceId] : kMaxDevices;
      file_.Fail(launches_.Add(list, {event.start_ns, thread, correlation}));
    } else if (stats.has(kStep)) {
      // A step may be named on several threads, or in several pieces.
      TimeRange& times = steps_[stats[kStep]];
      times.Add(event.start_ns);
      times.Add(event.start_ns + event.duration_ns);
      if (steps_.size() > kMaxSteps)
        file_.Fail(absl::ResourceExhaustedError(absl::StrCat("has more than ", kMaxSteps, " steps")));
    }
  });
}

void XplaneReader::AddRanks() {
  // A process's global ids rise with its GPUs' ordinals.
  const bool numbered = global_devices_.size() == gpus_.size() && *global_devices_.rbegin() < kMaxRanks;
  auto global_device = global_devices_.begin();
  const int64_t budget = std::min<int64_t>(1 << 20, (1 << 23) / gpus_.size());
  for (auto& [ordinal, gpu] : gpus_) {
    RankTrace& rank = gpu.rank;
    rank.host = host_;
    rank.process.set_pid(pid_);
    if (numbered) rank.process.set_rank(*global_device++);
    rank.lacks_activities |= dropped_activities_;
    rank.launch_stream = launches_.Stream(launches_.Has(ordinal) ? ordinal : kMaxDevices);
    const absl::flat_hash_set<uint32_t> wild = StreamActivities(activities_, ordinal, rank, trace_.counted_notes);
    // XLA launches from threads of its own, so a step covers the whole process.
    for (const auto& [number, times] : steps_) {
      const uint32_t name = rank.range_names.Id(absl::StrCat("step ", number), trace_.counted_notes);
      rank.ranges.push_back({times.earliest, std::min(times.latest - times.earliest, kMaxDuration), 0, name});
    }
    std::erase_if(gpu.communication, [&](const XlaPrograms::Kernel& each) { return wild.contains(each.correlation); });
    std::ranges::sort(gpu.communication, {}, &XlaPrograms::Kernel::correlation);
    rank.add_calls = [programs = programs_, kernels = std::move(gpu.communication), numbered, budget](
                         RankCalls& calls, size_t ranks, CountedNotes& notes) {
      const size_t devices = programs->devices();
      if (devices > static_cast<size_t>(calls.process.rank()) && devices >= ranks)
        calls.process.set_world_size(devices);
      // Ranks that were numbered in order are global ids only if none is missing.
      AddXlaCalls(kernels, numbered || devices <= ranks ? std::max(devices, ranks) : 0, budget, calls, notes);
    };
    trace_.ranks.push_back(std::move(rank));
  }
}

absl::StatusOr<Trace> XplaneReader::Read(const std::filesystem::path& path) {
  NDT_RETURN_IF_ERROR(file_.Open(path));
  if (file_.whole().size() == 0) return absl::DataLossError("is empty; copy it again");
  std::vector<std::pair<std::string, ProtoBytes>> planes;
  ForEachProtoField(file_, file_.whole(), [&](const ProtoField& field) {
    if (field.number == kPlanes)
      planes.emplace_back(file_.Text(file_.Find(field.bytes, kPlaneName).bytes, kMaxLabelLength), field.bytes);
    if (field.number == kErrors || field.number == kWarnings) AddMessage(file_.Text(field.bytes, 2 * kMaxLabelLength));
    if (field.number == kHostnames)
      host_ = Printable(file_.Text(field.bytes, kMaxLabelLength)).substr(0, kMaxLabelLength);
    if (planes.size() > kMaxPlanes)
      file_.Fail(absl::ResourceExhaustedError(absl::StrCat("has more than ", kMaxPlanes, " planes")));
  });
  // The other planes need these two, wherever they lie.
  for (const auto& [name, plane] : planes) {
    if (name != "Task Environment" && name != "/host:metadata") continue;
    ReadStatMetadata(plane, /*keep_texts=*/false);
    ReadPrograms(plane);
    const uint64_t start_ns = ReadPlaneStats(plane)[kProfileStart];
    if (start_ns > 0 && start_ns <= kMaxTime) profile_start_ns_ = start_ns;
  }
  for (const auto& [name, plane] : planes) {
    if (name.starts_with(kGpuPlane)) {
      const uint64_t ordinal = NumberAfter(name, kGpuPlane);
      if (ordinal >= kMaxDevices) return absl::DataLossError(absl::StrCat("has a GPU ", ordinal));
      ReadGpu(plane, ordinal);
    } else if (name.starts_with("/host:") && name != "/host:metadata") {
      ReadHost(plane);
    }
  }
  NDT_RETURN_IF_ERROR(file_.status());
  // The process has a plane for every GPU that it can see.
  std::erase_if(gpus_, [](const auto& entry) { return entry.second.kernels == 0; });
  if (gpus_.empty()) return absl::InvalidArgumentError("has no GPU kernels (profiles of TPUs and CPUs are not read)");
  if (host_.empty())
    ++trace_.counted_notes["profile(s) lack the host's name, which comes last, so they may be cut off and lack GPUs"];
  if (steps_.size() * gpus_.size() > kMaxStepsOfAllGpus)
    return absl::ResourceExhaustedError("has too many steps for its GPUs; profile fewer");
  AddRanks();
  return std::move(trace_);
}

// By its name, or by its first plane, which begins with an optional id and a name.
bool IsXplaneFile(const std::filesystem::path& path, std::string_view head) {
  if (path.filename().string().ends_with(".xplane.pb")) return true;
  const size_t name = head.substr(0, 32).find('/');
  return head.starts_with('\x0a') && name != std::string_view::npos && name >= 4 && head[name - 2] == '\x12' &&
         (head.substr(name).starts_with("/host:") || head.substr(name).starts_with("/device:"));
}

}  // namespace
}  // namespace ndtrace::xplane

namespace ndtrace {

Importer XplaneImporter() {
  return {.source = "xplane",
          .tool = "JAX",
          .a_file = "an XLA profile",
          .capabilities = {.counts_losses = false},
          .recognises = xplane::IsXplaneFile,
          .read = [](const TraceInput& input) { return xplane::XplaneReader().Read(input.path); },
          .needs_plain_file = true};
}

}  // namespace ndtrace
