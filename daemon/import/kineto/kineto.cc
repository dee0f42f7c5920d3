// Reads the trace that torch.profiler writes for one rank.

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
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

bool ContainsText(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Kineto writes a thread's id with or without its sign, and in old versions as a string.
uint32_t ThreadId(JsonText id) {
  const std::optional<int64_t> number = JsonText{id.text.substr(id.text.starts_with('-'))}.Integer();
  return number ? *number : std::hash<std::string_view>()(id.text);
}

std::string_view LeadingDigits(std::string_view text) { return text.substr(0, text.find_first_not_of("0123456789")); }

// As in "rank3_trace.json", "trace_rank-3.json" or "worker3.pt.trace.json".
std::optional<int64_t> RankInName(std::string_view file_name) {
  const std::string lower = absl::AsciiStrToLower(std::string(file_name));
  for (const std::string_view word : {"rank", "worker"}) {
    for (size_t at = lower.find(word); at != std::string::npos; at = lower.find(word, at + 1)) {
      std::string_view rest = lower;
      rest.remove_prefix(at + word.size());
      if (rest.starts_with('_') || rest.starts_with('-') || rest.starts_with('=')) rest.remove_prefix(1);
      if (const std::optional<int64_t> rank = JsonText{LeadingDigits(rest)}.Integer()) return rank;
    }
  }
  return std::nullopt;
}

// tensorboard_trace_handler names its files HOST_PID.TIME.pt.trace.json.
std::string_view HostInName(std::string_view file_name, int pid) {
  const size_t end = file_name.rfind(absl::StrCat("_", pid, "."));
  return end != std::string_view::npos && ContainsText(file_name, ".pt.trace.json") ? file_name.substr(0, end) : "";
}

class KinetoReader final : public ChromeEventReader {
 public:
  absl::StatusOr<bool> AddEvent(const JsonObject& event) override;
  void NameThread(JsonText thread, std::string_view label) override;
  void AddMember(const JsonObject& member) override;
  absl::StatusOr<Trace> Finish(std::string_view file_name) override;

 private:
  void AddDistributedInfo(const JsonObject& info);
  void AddActivity(const JsonObject& event, pb::ActivityKind kind);
  void AddRuntimeCall(const JsonObject& event);
  void AddOperator(const JsonObject& event);
  void AddAnnotation(const JsonObject& event);
  std::optional<HostEvent> ReadHostEvent(const JsonObject& event);

  absl::Status SetRankAndHost(std::string_view file_name);
  void NameThreads();
  absl::Status AddBaseTime();

  Trace trace_;
  RankTrace rank_;
  KinetoCalls calls_;
  JsonObject args_;
  const CommunicationNames communication_names_ = CommunicationNames::FromEnvironment();
  std::vector<bool> communicates_;  // By the name's id.
  std::map<uint32_t, std::string> thread_names_;
  absl::flat_hash_set<uint32_t> backward_threads_;
  absl::flat_hash_set<uint32_t> main_threads_;
  std::optional<int64_t> stated_rank_;
  std::optional<int64_t> stated_world_size_;
  int64_t base_ns_ = 0;
};

void KinetoReader::AddMember(const JsonObject& member) {
  base_ns_ = member["baseTimeNanoseconds"].Integer().value_or(base_ns_);
  if (const std::string_view host = member["host_name"].text; !host.empty())
    rank_.host = host.substr(0, kMaxLabelLength);
  if (args_.Parse(member["distributedInfo"].text)) AddDistributedInfo(args_);
  if (member["deviceProperties"].text.empty()) return;
  for (const std::string& text : member["deviceProperties"].Elements()) {
    if (!args_.Parse(text) || rank_.devices.size() == kMaxDevices) continue;
    const int64_t ordinal = args_["id"].Integer().value_or(-1);
    if (ordinal < 0 || ordinal >= kMaxDevices) continue;
    pb::Device& device = rank_.devices.emplace_back();
    device.set_ordinal(ordinal);
    device.set_name(std::string(args_["name"].text.substr(0, kMaxLabelLength)));
  }
}

void KinetoReader::AddDistributedInfo(const JsonObject& info) {
  stated_rank_ = info["rank"].Integer();
  stated_world_size_ = info["world_size"].Integer();
  JsonObject config;
  for (const std::string& text : info["pg_config"].Elements()) {
    if (config.Parse(text)) calls_.AddProcessGroup(config);
  }
}

void KinetoReader::NameThread(JsonText thread, std::string_view label) {
  // "thread 1155 (pt_autograd_0)". A thread that was renamed is listed under both names.
  const size_t open = label.find('(');
  if (!label.starts_with("thread ") || open == std::string_view::npos || !label.ends_with(')')) return;
  std::string& name = thread_names_[ThreadId(thread)];
  if (!IsAutogradThread(name)) name = label.substr(open + 1, std::min(label.size() - open - 2, kMaxLabelLength));
}

absl::StatusOr<bool> KinetoReader::AddEvent(const JsonObject& event) {
  // The capitalised categories are those of old versions.
  const std::string_view category = event["cat"].text;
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
  Activity activity{start, duration, static_cast<uint8_t>(kind), rank_.names.Id(name, trace_.counted_notes)};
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
  rank_.activities.push_back(activity);

  while (communicates_.size() < rank_.names.names().size()) {
    const std::string& added = rank_.names.names()[communicates_.size()];
    communicates_.push_back(KindOfKernel(added, communication_names_) == KernelKind::kCommunication);
  }
  if (kind == pb::ACTIVITY_KERNEL && communicates_[activity.name] && activity.graph_node == 0) {
    calls_.AddKernel(activity, name, args_);
  }
}

std::optional<HostEvent> KinetoReader::ReadHostEvent(const JsonObject& event) {
  const int64_t begin_ns = event["ts"].Nanoseconds().value_or(-1);
  const int64_t duration_ns = event["dur"].Nanoseconds().value_or(-1);
  if (begin_ns < 0 || begin_ns > kMaxTime || duration_ns < 0 || duration_ns > kMaxDuration) {
    ++trace_.counted_notes["launch(es), call(s) or annotation(s) with no usable time were left out"];
    return std::nullopt;
  }
  if (rank_.process.pid() == 0) rank_.process.set_pid(event["pid"].Integer().value_or(0));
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
    rank_.launches.push_back({call->begin_ns, call->thread, correlation});
  }
}

void KinetoReader::AddOperator(const JsonObject& event) {
  const std::string_view name = event["name"].text;
  if (name.starts_with("aten::")) return;
  if (name.starts_with("autograd::engine::") || name == "torch::autograd::AccumulateGrad") {
    backward_threads_.insert(ThreadId(event["tid"]));
  } else if (name == "record_param_comms") {
    const std::optional<HostEvent> call = ReadHostEvent(event);
    if (call && args_.Parse(event["args"].text)) calls_.AddParamComms(*call, args_);
  } else if (name == "c10d::barrier") {
    if (const std::optional<HostEvent> call = ReadHostEvent(event)) calls_.AddBarrier(*call);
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
    calls_.AddAnnotation(*range, name.substr(kNccl.size()), args_);
    return;
  }
  if (name.starts_with("ProfilerStep#")) main_threads_.insert(range->thread);
  rank_.ranges.push_back({range->begin_ns, std::max<int64_t>(range->end_ns - range->begin_ns, 0), range->thread,
                          rank_.range_names.Id(name, trace_.counted_notes)});
}

absl::Status KinetoReader::SetRankAndHost(std::string_view file_name) {
  if (const std::optional<int64_t> rank = stated_rank_ ? stated_rank_ : RankInName(file_name)) {
    NDT_RETURN_IF_ERROR(CheckRank(*rank));
    rank_.process.set_rank(*rank);
    if (!stated_rank_) ++trace_.counted_notes["rank(s) were taken from the file's name"];
  }
  if (stated_world_size_.value_or(0) > 0) {
    NDT_RETURN_IF_ERROR(CheckRank(*stated_world_size_ - 1));
    if (rank_.process.rank() >= *stated_world_size_) {
      return absl::DataLossError(
          absl::StrCat("is of rank ", rank_.process.rank(), " in a job of only ", *stated_world_size_, " ranks"));
    }
    rank_.process.set_world_size(*stated_world_size_);
  }
  if (rank_.host.empty()) rank_.host = HostInName(file_name, rank_.process.pid()).substr(0, kMaxLabelLength);
  return absl::OkStatus();
}

// Older versions of PyTorch do not name their autograd threads. The main thread runs autograd's work on CPU tensors.
void KinetoReader::NameThreads() {
  const auto is_named = [](const auto& thread) { return IsAutogradThread(thread.second); };
  if (std::ranges::none_of(thread_names_, is_named)) {
    for (const uint32_t thread : backward_threads_) {
      if (thread != rank_.process.pid() && !main_threads_.contains(thread)) thread_names_[thread] = "pt_autograd";
    }
  }
  for (const auto& [id, name] : thread_names_) {
    pb::Thread& thread = rank_.threads.emplace_back();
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
  for (Activity& activity : rank_.activities) add(activity.start);
  for (Launch& launch : rank_.launches) add(launch.time_ns);
  for (Range& range : rank_.ranges) add(range.begin_ns);
  for (CommunicationCall& call : rank_.calls) {
    add(call.operation.time_ns);
    add(call.start_ns);
    add(call.end_ns);
  }
  return fits ? absl::OkStatus() : absl::DataLossError("has times out of range; check its baseTimeNanoseconds");
}

absl::StatusOr<Trace> KinetoReader::Finish(std::string_view file_name) {
  NDT_RETURN_IF_ERROR(SetRankAndHost(file_name));
  std::ranges::stable_sort(rank_.activities, {}, &Activity::start);

  // A runtime call and the driver call within it share a correlation.
  std::vector<Launch>& launches = rank_.launches;
  std::ranges::sort(launches, {}, [](const Launch& launch) { return std::pair(launch.correlation, launch.time_ns); });
  absl::flat_hash_set<uint32_t> launched;
  for (const Activity& activity : rank_.activities) launched.insert(activity.correlation);
  size_t kept = 0;
  for (const Launch& launch : launches) {
    if (launched.erase(launch.correlation) != 0) launches[kept++] = launch;
  }
  launches.resize(kept);
  const std::vector<Activity> untimed = RemoveWildEvents(rank_, trace_.counted_notes);
  if (rank_.activities.empty()) {
    return absl::InvalidArgumentError("has no GPU activity (profile with ProfilerActivity.CUDA)");
  }

  NameThreads();
  calls_.Finish(rank_, untimed, trace_.counted_notes);
  for (CommunicationCall& call : rank_.calls) {
    const auto name = thread_names_.find(call.operation.thread);
    if (name != thread_names_.end() && IsAutogradThread(name->second)) call.operation.flags |= pb::OPERATION_AUTOGRAD;
  }
  NDT_RETURN_IF_ERROR(AddBaseTime());
  trace_.ranks.push_back(std::move(rank_));
  return std::move(trace_);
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
