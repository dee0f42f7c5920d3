// Reads the trace that torch.profiler writes for one rank, or several of those merged into one file.

#include <algorithm>
#include <map>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/importer.h"
#include "daemon/import/kineto/calls.h"
#include "daemon/import/wild_events.h"
#include "daemon/store/kernel_kinds.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxLabelLength = 200;
// Kineto names 16 GPUs beside each process.
constexpr size_t kMaxPids = size_t{1} << 17;

bool ContainsText(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Kineto writes a thread's id with or without its sign, and in old versions as a string.
uint32_t ThreadId(JsonText id) {
  const std::optional<int64_t> number = JsonText{id.text.substr(id.text.starts_with('-'))}.Integer();
  return number ? *number : std::hash<std::string_view>()(id.text);
}

// tensorboard_trace_handler names its files HOST_PID.TIME.pt.trace.json.
std::string_view HostInName(std::string_view file_name, int pid) {
  const size_t end = file_name.rfind(absl::StrCat("_", pid, "."));
  return end != std::string_view::npos && ContainsText(file_name, ".pt.trace.json") ? file_name.substr(0, end) : "";
}

// The events under one pid, which stands for a process or for a GPU. Names are the file's.
struct KinetoEvents {
  void Absorb(KinetoEvents other) {
    MoveToEnd(other.rank.activities, rank.activities);
    MoveToEnd(other.rank.launches, rank.launches);
    MoveToEnd(other.rank.ranges, rank.ranges);
    if (rank.process.pid() == 0) rank.process.set_pid(other.rank.process.pid());
    calls.Absorb(std::move(other.calls));
    thread_names.merge(other.thread_names);
    backward_threads.merge(other.backward_threads);
    main_threads.merge(other.main_threads);
  }

  RankTrace rank;
  KinetoCalls calls;
  std::map<uint32_t, std::string> thread_names;
  absl::flat_hash_set<uint32_t> backward_threads;
  absl::flat_hash_set<uint32_t> main_threads;
  std::optional<int64_t> named_rank;  // By the pid's own name, in a file that several ranks' traces were merged into.
};

class KinetoReader final : public ChromeEventReader {
 public:
  absl::StatusOr<bool> AddEvent(const JsonObject& event) override;
  void AddMetadata(const JsonObject& event, const JsonObject& args) override;
  void AddMember(const JsonObject& member) override;
  absl::StatusOr<Trace> Finish(std::string_view file_name) override;

 private:
  // Makes `own_` the events of that pid. Returns false if there are too many.
  bool Select(std::string_view pid);
  void AddDistributedInfo(const JsonObject& info);
  void AddActivity(const JsonObject& event, pb::ActivityKind kind);
  void AddRuntimeCall(const JsonObject& event);
  void AddOperator(const JsonObject& event);
  void AddAnnotation(const JsonObject& event);
  std::optional<HostEvent> ReadHostEvent(const JsonObject& event);

  // By the rank that their names give or, in the trace of one rank, under none.
  absl::StatusOr<std::map<std::optional<int64_t>, KinetoEvents>> GatherRanks();
  // These work on `own_`.
  absl::Status FinishRank(std::optional<int64_t> named_rank, std::string_view file_name);
  absl::Status SetRankAndHost(std::optional<int64_t> named_rank, std::string_view file_name);
  void NameThreads();
  absl::Status AddBaseTime();

  Trace trace_;
  KinetoEvents common_;  // The names, and what the top-level members say.
  std::map<std::string, KinetoEvents, std::less<>> by_pid_;
  std::string own_pid_;
  KinetoEvents* own_ = nullptr;
  JsonObject args_;
  const CommunicationNames communication_names_ = CommunicationNames::FromEnvironment();
  std::vector<bool> communicates_;  // By the name's id.
  std::optional<int64_t> stated_rank_;
  std::optional<int64_t> stated_world_size_;
  int64_t base_ns_ = 0;
};

bool KinetoReader::Select(std::string_view pid) {
  pid = pid.substr(0, kMaxLabelLength);
  if (own_ != nullptr && pid == own_pid_) return true;
  if (by_pid_.size() >= kMaxPids && !by_pid_.contains(pid)) return false;
  const auto [entry, is_new] = by_pid_.try_emplace(own_pid_ = pid);
  own_ = &entry->second;
  if (is_new) own_->named_rank = RankInName(pid);
  return true;
}

void KinetoReader::AddMember(const JsonObject& member) {
  base_ns_ = member["baseTimeNanoseconds"].Integer().value_or(base_ns_);
  if (const std::string_view host = member["host_name"].text; !host.empty())
    common_.rank.host = host.substr(0, kMaxLabelLength);
  if (args_.Parse(member["distributedInfo"].text)) AddDistributedInfo(args_);
  if (member["deviceProperties"].text.empty()) return;
  for (const std::string& text : member["deviceProperties"].Elements()) {
    if (!args_.Parse(text) || common_.rank.devices.size() == kMaxDevices) continue;
    const int64_t ordinal = args_["id"].Integer().value_or(-1);
    if (ordinal < 0 || ordinal >= kMaxDevices) continue;
    pb::Device& device = common_.rank.devices.emplace_back();
    device.set_ordinal(ordinal);
    device.set_name(std::string(args_["name"].text.substr(0, kMaxLabelLength)));
  }
}

void KinetoReader::AddDistributedInfo(const JsonObject& info) {
  stated_rank_ = info["rank"].Integer();
  stated_world_size_ = info["world_size"].Integer();
  JsonObject config;
  for (const std::string& text : info["pg_config"].Elements()) {
    if (config.Parse(text)) common_.calls.AddProcessGroup(config);
  }
}

void KinetoReader::AddMetadata(const JsonObject& event, const JsonObject& args) {
  const std::string_view kind = event["name"].text, label = args[kind == "process_labels" ? "labels" : "name"].text;
  if (kind == "process_name" || kind == "process_labels") {
    const std::optional<int64_t> rank = RankInName(label.substr(0, kMaxLabelLength));
    if (rank && Select(event["pid"].text)) own_->named_rank = rank;
  }
  if (kind != "thread_name" || !Select(event["pid"].text)) return;
  // "thread 1155 (pt_autograd_0)". A thread that was renamed is listed under both names.
  const size_t open = label.find('(');
  if (!label.starts_with("thread ") || open == std::string_view::npos || !label.ends_with(')')) return;
  std::string& name = own_->thread_names[ThreadId(event["tid"])];
  if (!IsAutogradThread(name)) name = label.substr(open + 1, std::min(label.size() - open - 2, kMaxLabelLength));
}

absl::StatusOr<bool> KinetoReader::AddEvent(const JsonObject& event) {
  // The capitalised categories are those of old versions.
  const std::string_view category = event["cat"].text;
  if (!Select(event["pid"].text)) return absl::ResourceExhaustedError("has events of over 131,072 processes");
  if (category == "cpu_op" || category == "Operator") {
    AddOperator(event);
  } else if (category == "cuda_runtime" || category == "cuda_driver" || category == "Runtime") {
    AddRuntimeCall(event);
  } else if (category == "kernel" || category == "Kernel") {
    AddActivity(event, pb::ACTIVITY_KERNEL);
  } else if (category == "gpu_memcpy" || category == "Memcpy") {
    AddActivity(event, pb::ACTIVITY_COPY);
  } else if (category == "gpu_memset" || category == "Memset") {
    AddActivity(event, pb::ACTIVITY_MEMSET);
  } else if (category == "user_annotation") {
    AddAnnotation(event);
  } else if (category != "python_function" && category != "gpu_user_annotation") {
    return false;
  }
  return true;
}

void KinetoReader::AddActivity(const JsonObject& event, pb::ActivityKind kind) {
  int64_t start = event["ts"].Nanoseconds().value_or(-1);
  int64_t duration = event["dur"].Nanoseconds().value_or(-1);
  if (start < 0 || start > kMaxTime || duration < 0 || duration > kMaxDuration) start = -1, duration = 0;
  args_.Parse(event["args"].text);
  const std::string_view name = event["name"].text;
  Activity activity{start, duration, static_cast<uint8_t>(kind), common_.rank.names.Id(name, trace_.counted_notes)};
  activity.device = args_["device"].Integer().value_or(event["pid"].Integer().value_or(0));
  activity.stream = args_["stream"].Integer().value_or(ThreadId(event["tid"]));
  activity.correlation = args_["correlation"].Integer().value_or(0);
  activity.graph_node = args_["graph node id"].Integer().value_or(0);
  if (kind != pb::ACTIVITY_KERNEL) {
    activity.size = std::max<int64_t>(args_["bytes"].Integer().value_or(0), 0);
  } else if (const auto grid = args_["grid"].Integers()) {
    activity.size = 1;
    for (const int64_t extent : *grid) activity.size *= extent;
  }
  own_->rank.activities.push_back(activity);

  while (communicates_.size() < common_.rank.names.names().size()) {
    const std::string& added = common_.rank.names.names()[communicates_.size()];
    communicates_.push_back(KindOfKernel(added, communication_names_) == KernelKind::kCommunication);
  }
  if (kind == pb::ACTIVITY_KERNEL && communicates_[activity.name] && activity.graph_node == 0) {
    own_->calls.AddKernel(activity, name, args_);
  }
}

std::optional<HostEvent> KinetoReader::ReadHostEvent(const JsonObject& event) {
  const int64_t begin_ns = event["ts"].Nanoseconds().value_or(-1);
  const int64_t duration_ns = event["dur"].Nanoseconds().value_or(-1);
  if (begin_ns < 0 || begin_ns > kMaxTime || duration_ns < 0 || duration_ns > kMaxDuration) {
    ++trace_.counted_notes["launch(es), call(s) or annotation(s) with no usable time were left out"];
    return std::nullopt;
  }
  if (own_->rank.process.pid() == 0) own_->rank.process.set_pid(event["pid"].Integer().value_or(0));
  // Time 0 stands for "unknown" in a capture.
  return HostEvent{std::max<int64_t>(begin_ns, 1), begin_ns + duration_ns, ThreadId(event["tid"])};
}

void KinetoReader::AddRuntimeCall(const JsonObject& event) {
  // Kineto calls an entry point that is newer than itself INVALID.
  const std::string_view name = event["name"].text;
  if (!ContainsText(name, "Launch") && !ContainsText(name, "Mem") && name != "INVALID") return;
  const std::optional<HostEvent> call = ReadHostEvent(event);
  if (!call || !args_.Parse(event["args"].text)) return;
  if (const uint32_t correlation = args_["correlation"].Integer().value_or(0); correlation != 0) {
    own_->rank.launches.push_back({call->begin_ns, call->thread, correlation});
  }
}

void KinetoReader::AddOperator(const JsonObject& event) {
  const std::string_view name = event["name"].text;
  if (name.starts_with("aten::")) return;
  if (name.starts_with("autograd::engine::") || name == "torch::autograd::AccumulateGrad") {
    own_->backward_threads.insert(ThreadId(event["tid"]));
  } else if (name == "record_param_comms") {
    const std::optional<HostEvent> call = ReadHostEvent(event);
    if (call && args_.Parse(event["args"].text)) own_->calls.AddParamComms(*call, args_);
  } else if (name == "c10d::barrier") {
    if (const std::optional<HostEvent> call = ReadHostEvent(event)) own_->calls.AddBarrier(*call);
  } else if (name.starts_with("ProfilerStep#") || name.starts_with("Optimizer.") || name.starts_with("nccl:")) {
    AddAnnotation(event);  // Old versions have no category for them.
  }
}

void KinetoReader::AddAnnotation(const JsonObject& event) {
  constexpr std::string_view kNccl = "nccl:";
  const std::string_view name = event["name"].text;
  if (name.starts_with("gloo:") || name.starts_with("ucc:")) return;
  const std::optional<HostEvent> range = ReadHostEvent(event);
  if (!range) return;
  if (name.starts_with(kNccl)) {
    args_.Parse(event["args"].text);
    own_->calls.AddAnnotation(*range, name.substr(kNccl.size()), args_);
    return;
  }
  if (name.starts_with("ProfilerStep#")) own_->main_threads.insert(range->thread);
  own_->rank.ranges.push_back({range->begin_ns, std::max<int64_t>(range->end_ns - range->begin_ns, 0), range->thread,
                               common_.rank.range_names.Id(name, trace_.counted_notes)});
}

absl::Status KinetoReader::SetRankAndHost(std::optional<int64_t> named_rank, std::string_view file_name) {
  // The name of a file or a process may have the rank on its host.
  const std::pair<std::optional<int64_t>, const char*> sources[] = {
      {named_rank ? std::nullopt : stated_rank_, nullptr},
      {own_->calls.RankByGroups(), named_rank ? nullptr : "rank(s) were worked out from their process groups"},
      {named_rank, "rank(s) were taken from the names of their processes"},
      {RankInName(file_name), "rank(s) were taken from the file's name"}};
  for (const auto& [rank, note] : sources) {
    if (!rank) continue;
    NDT_RETURN_IF_ERROR(CheckRank(*rank));
    own_->rank.process.set_rank(*rank);
    if (note != nullptr) ++trace_.counted_notes[note];
    break;
  }
  if (const int64_t world_size = stated_world_size_.value_or(own_->calls.WorldSize()); world_size > 0) {
    NDT_RETURN_IF_ERROR(CheckRank(world_size - 1));
    if (own_->rank.process.rank() >= world_size) {
      return absl::DataLossError(
          absl::StrCat("is of rank ", own_->rank.process.rank(), " in a job of only ", world_size, " ranks"));
    }
    own_->rank.process.set_world_size(world_size);
  }
  if (own_->rank.host.empty())
    own_->rank.host = HostInName(file_name, own_->rank.process.pid()).substr(0, kMaxLabelLength);
  return absl::OkStatus();
}

// Older versions of PyTorch do not name their autograd threads. The main thread runs autograd's work on CPU tensors.
void KinetoReader::NameThreads() {
  const auto is_named = [](const auto& thread) { return IsAutogradThread(thread.second); };
  if (std::ranges::none_of(own_->thread_names, is_named)) {
    for (const uint32_t thread : own_->backward_threads) {
      if (thread != own_->rank.process.pid() && !own_->main_threads.contains(thread))
        own_->thread_names[thread] = "pt_autograd";
    }
  }
  for (const auto& [id, name] : own_->thread_names) {
    pb::Thread& thread = own_->rank.threads.emplace_back();
    thread.set_id(id);
    thread.set_name(name);
  }
}

// Some versions state the base only after the events.
absl::Status KinetoReader::AddBaseTime() {
  bool fits = base_ns_ >= 0 && base_ns_ <= kMaxTime;
  const auto add = [&](int64_t& time_ns) {
    fits = fits && time_ns <= kMaxTime - 2 * kMaxDuration - base_ns_;
    if (fits) time_ns += base_ns_;
  };
  for (Activity& activity : own_->rank.activities) add(activity.start);
  for (Launch& launch : own_->rank.launches) add(launch.time_ns);
  for (Range& range : own_->rank.ranges) add(range.begin_ns);
  for (CommunicationCall& call : own_->rank.calls) {
    add(call.operation.time_ns);
    add(call.start_ns);
    add(call.end_ns);
  }
  return fits ? absl::OkStatus() : absl::DataLossError("has times out of range; check its baseTimeNanoseconds");
}

absl::StatusOr<std::map<std::optional<int64_t>, KinetoEvents>> KinetoReader::GatherRanks() {
  std::set<int64_t> named;
  size_t launching = 0;
  for (const auto& [pid, events] : by_pid_) {
    if (events.named_rank && !events.rank.activities.empty()) named.insert(*events.named_rank);
    launching += !events.rank.launches.empty();
  }
  const bool merged = named.size() > 1;
  std::map<std::optional<int64_t>, KinetoEvents> ranks;
  for (auto& [pid, events] : by_pid_) {
    const bool has_work = !events.rank.activities.empty() || !events.rank.launches.empty();
    if (merged ? has_work && !events.named_rank : launching > 1) {
      return absl::FailedPreconditionError(
          "holds the traces of several processes, and does not name the rank of each; import the ranks' own files, or "
          "put `rank N` into every process_name");
    }
    const std::optional<int64_t> rank = events.named_rank;
    if (!merged) {
      ranks[std::nullopt].Absorb(std::move(events));
    } else if (rank && named.contains(*rank)) {
      ranks[rank].Absorb(std::move(events));
    }
  }
  // In a merged file, the top-level members are those of one of the ranks.
  if (!merged) ranks[std::nullopt].rank.host = common_.rank.host;
  const auto described = ranks.find(merged ? stated_rank_ : std::nullopt);
  if (described != ranks.end()) {
    common_.calls.Absorb(std::move(described->second.calls));
    described->second.calls = std::move(common_.calls);
  }
  return ranks;
}

absl::StatusOr<Trace> KinetoReader::Finish(std::string_view file_name) {
  NDT_ASSIGN_OR_RETURN(auto ranks, GatherRanks());
  for (auto& [named_rank, events] : ranks) {
    own_ = &events;
    events.rank.names = common_.rank.names;
    events.rank.range_names = common_.rank.range_names;
    events.rank.devices = common_.rank.devices;
    NDT_RETURN_IF_ERROR(FinishRank(named_rank, file_name));
    trace_.ranks.push_back(std::move(events.rank));
  }
  return std::move(trace_);
}

absl::Status KinetoReader::FinishRank(std::optional<int64_t> named_rank, std::string_view file_name) {
  NDT_RETURN_IF_ERROR(SetRankAndHost(named_rank, file_name));
  std::ranges::stable_sort(own_->rank.activities, {}, &Activity::start);

  // A runtime call and the driver call within it share a correlation.
  std::vector<Launch>& launches = own_->rank.launches;
  std::ranges::sort(launches, {}, [](const Launch& launch) { return std::pair(launch.correlation, launch.time_ns); });
  absl::flat_hash_set<uint32_t> launched;
  for (const Activity& activity : own_->rank.activities) launched.insert(activity.correlation);
  size_t kept = 0;
  for (const Launch& launch : launches) {
    if (launched.erase(launch.correlation) != 0) launches[kept++] = launch;
  }
  launches.resize(kept);
  const std::vector<Activity> untimed = RemoveWildEvents(own_->rank, trace_.counted_notes);
  if (own_->rank.activities.empty()) {
    return absl::InvalidArgumentError("has no GPU activity (profile with ProfilerActivity.CUDA)");
  }

  NameThreads();
  own_->calls.Finish(own_->rank, untimed, trace_.counted_notes);
  for (CommunicationCall& call : own_->rank.calls) {
    const auto name = own_->thread_names.find(call.operation.thread);
    if (name != own_->thread_names.end() && IsAutogradThread(name->second))
      call.operation.flags |= pb::OPERATION_AUTOGRAD;
  }
  return AddBaseTime();
}

}  // namespace

Importer KinetoImporter() {
  return {.source = "kineto",
          .tool = "torch.profiler",
          .a_file = "a torch.profiler trace",
          .capabilities = {.counts_losses = false},
          .make_event_reader = []() -> std::unique_ptr<ChromeEventReader> { return std::make_unique<KinetoReader>(); },
          .event_writer = "Kineto"};
}

}  // namespace ndtrace
