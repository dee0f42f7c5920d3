#include "daemon/import/kineto/calls.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "base/limits.h"
#include "daemon/import/torch_names.h"

namespace ndtrace {
namespace {

void SetSize(Operation& operation, int64_t elements, std::string_view type) {
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  operation.element_bytes = ElementBytes(type);
  operation.bytes = elements >= 0 && elements <= kMaxElements ? elements * operation.element_bytes : 0;
}

// PyTorch gives a barrier no size. It reduces one element.
void MakeBarrier(CommunicationCall& call) {
  call.barrier = CommunicationCall::kYes;
  call.operation.bytes = call.operation.element_bytes = 1;
}

// Empty if the list was shortened with "...", or has an entry that is not a valid rank.
std::vector<GlobalRank> RankList(JsonText text) {
  std::vector<GlobalRank> ranks;
  for (const int64_t rank : text.Integers().value_or(std::vector<int64_t>())) {
    if (ranks.size() == kMaxRanks || !CheckRank(rank).ok()) return {};
    ranks.push_back(static_cast<GlobalRank>(rank));
  }
  return ranks;
}

std::vector<GlobalRank> StridedRanks(int64_t start, int64_t stride, int64_t size) {
  std::vector<GlobalRank> ranks;
  if (start < 0 || stride <= 0 || size <= 0 || std::max({start, stride, size}) > kMaxRanks) return ranks;
  if (start + stride * (size - 1) >= kMaxRanks) return ranks;
  for (int64_t i = 0; i < size; ++i) ranks.push_back(static_cast<GlobalRank>(start + i * stride));
  return ranks;
}

std::pair<uint32_t, int64_t> ThreadAndTime(const HostEvent& event) { return {event.thread, event.begin_ns}; }

// The last of `events`, which are sorted and do not nest, to begin on the thread by that time.
const HostEvent* LatestEvent(const std::vector<HostEvent>& events, uint32_t thread, int64_t time_ns) {
  const auto after = std::ranges::upper_bound(events, std::pair(thread, time_ns), {}, ThreadAndTime);
  return after == events.begin() || after[-1].thread != thread ? nullptr : &after[-1];
}

}  // namespace

KinetoCalls::Group& KinetoCalls::GroupNamed(std::string_view key) {
  const auto [index, is_new] = group_indexes_.try_emplace(std::string(key), groups_.size());
  if (is_new) groups_.push_back({index->first});
  return groups_[index->second];
}

void KinetoCalls::AddProcessGroup(const JsonObject& config) {
  const std::string_view backend = config["backend_config"].text;
  if (config["pg_name"].text.empty() || (!backend.empty() && backend.find("nccl") == std::string_view::npos)) return;
  Group& group = GroupNamed(config["pg_name"].text);
  if (!config["pg_desc"].text.empty()) group.description = config["pg_desc"].text;
  group.size = config["pg_size"].Integer().value_or(group.size);
  if (std::vector<GlobalRank> members = RankList(config["ranks"]); !members.empty()) group.members = std::move(members);
}

std::optional<KinetoCalls::Call> KinetoCalls::ParseCall(const JsonObject& args) {
  const std::string_view name = args["Collective name"].text;
  Call call;
  Operation& operation = call.operation;
  operation.function = FunctionNamed(name);
  if (operation.function == pb::FUNCTION_UNKNOWN) return std::nullopt;
  const bool scatters = operation.function == pb::FUNCTION_REDUCE_SCATTER;
  SetSize(operation, args[scatters ? "Out msg nelems" : "In msg nelems"].Integer().value_or(0), args["dtype"].text);
  if (name.ends_with("barrier")) MakeBarrier(call);
  call.group_size = std::clamp<int64_t>(args["Group size"].Integer().value_or(0), 0, kMaxRanks);

  // "Rank" is the root or the peer in the group, for the functions that have one.
  const bool rooted = operation.function == pb::FUNCTION_BROADCAST || operation.function == pb::FUNCTION_REDUCE;
  if (rooted || IsPointToPoint(operation.function)) {
    operation.peer = std::clamp<int64_t>(args["Rank"].Integer().value_or(-1), -1, kMaxRanks);
  }
  if (IsPointToPoint(operation.function)) {
    call.stated_peer = args[operation.function == pb::FUNCTION_SEND ? "Dst Rank" : "Src Rank"].Integer();
  } else if (const std::optional<int64_t> number = args["Seq"].Integer(); number && *number >= 0) {
    // A send's Seq counts the sends to all peers, so it differs from its receive's and is not used.
    call.stated_sequence = number;
  }

  if (const std::string_view key = args["Process Group Name"].text; !key.empty()) {
    Group& group = GroupNamed(key);
    call.group = &group - groups_.data();
    // Of these functions, "Rank" is the caller's own.
    if (NeedsEveryRank(operation.function) || operation.function == pb::FUNCTION_ALL_TO_ALL)
      group.own_rank = args["Rank"].Integer().value_or(group.own_rank);
    if (group.description.empty()) group.description = args["Process Group Description"].text;
    if (group.size == 0) group.size = call.group_size;
    if (group.members.empty()) group.members = RankList(args["Process Group Ranks"]);
    if (group.members.empty()) {
      group.members = StridedRanks(args["Global rank start"].Integer().value_or(-1),
                                   args["Global rank stride"].Integer().value_or(-1), call.group_size);
    }
  }
  return call;
}

void KinetoCalls::Absorb(KinetoCalls other) {
  std::vector<int> indexes;
  for (Group& theirs : other.groups_) {
    Group& ours = GroupNamed(theirs.key);
    indexes.push_back(&ours - groups_.data());
    if (ours.description.empty()) ours.description = std::move(theirs.description);
    if (ours.size == 0) ours.size = theirs.size;
    if (ours.members.empty()) ours.members = std::move(theirs.members);
    ours.own_rank = std::max(ours.own_rank, theirs.own_rank);
  }
  const auto renumber = [&](Call& call) { call.group = call.group < 0 ? -1 : indexes[call.group]; };
  std::ranges::for_each(other.described_, renumber);
  for (Kernel& kernel : other.kernels_) {
    if (kernel.call) renumber(*kernel.call);
  }
  MoveToEnd(other.described_, described_);
  MoveToEnd(other.annotated_, annotated_);
  MoveToEnd(other.batches_, batches_);
  MoveToEnd(other.barriers_, barriers_);
  MoveToEnd(other.kernels_, kernels_);
}

std::optional<int> KinetoCalls::RankByGroups() const {
  std::optional<std::set<GlobalRank>> possible;
  for (const Group& group : groups_) {
    const bool is_world = group.members.empty() && group.description == "default_pg";
    const std::vector<GlobalRank> members = is_world ? StridedRanks(0, 1, group.size) : group.members;
    if (members.empty()) continue;
    const bool stated = group.own_rank >= 0 && group.own_rank < std::ssize(members);
    const std::set<GlobalRank> own =
        stated ? std::set{members[group.own_rank]} : std::set(members.begin(), members.end());
    if (!possible) possible = own;
    std::erase_if(*possible, [&](GlobalRank rank) { return !own.contains(rank); });
  }
  return possible && possible->size() == 1 ? std::optional<int>(*possible->begin()) : std::nullopt;
}

int64_t KinetoCalls::WorldSize() const {
  const auto world = std::ranges::find(groups_, "default_pg", &Group::description);
  return world != groups_.end() ? world->size : 0;
}

void KinetoCalls::AddParamComms(const HostEvent& event, const JsonObject& args) {
  std::optional<Call> call = ParseCall(args);
  if (!call) return;
  call->event = event;
  // A barrier would have an event of its own around this one.
  if (call->barrier == Call::kUndecided) call->barrier = Call::kNo;
  described_.push_back(*call);
}

void KinetoCalls::AddAnnotation(const HostEvent& event, std::string_view function, const JsonObject& args) {
  if (function == "coalesced") batches_.push_back(event);
  Call call;
  call.event = event;
  call.operation.function = FunctionNamed(function);
  if (call.operation.function == pb::FUNCTION_UNKNOWN) return;
  // With record_shapes, the first input is the buffer: [[64, 8], ...] and ["float", ...].
  const std::string_view shapes = args["Input Dims"].text;
  const std::string_view types = args["Input type"].text;
  if (const size_t open = shapes.find('[', 1); open != std::string_view::npos) {
    if (const auto shape = JsonText{shapes.substr(open, shapes.find(']', open) + 1 - open)}.Integers()) {
      const uint64_t elements = std::accumulate(shape->begin(), shape->end(), uint64_t{1}, std::multiplies<uint64_t>());
      SetSize(call.operation, static_cast<int64_t>(elements), types.substr(0, types.find(',')));
    }
  }
  call.whole_buffer = call.operation.function == pb::FUNCTION_REDUCE_SCATTER;
  if (function.ends_with("barrier")) MakeBarrier(call);
  annotated_.push_back(call);
}

void KinetoCalls::AddKernel(const Activity& kernel, std::string_view name, const JsonObject& args) {
  const size_t separator = name.find('_');
  const pb::Function function = FunctionNamed(name.substr(separator == std::string_view::npos ? 0 : separator));
  if (kernel.correlation != 0) kernels_.push_back({kernel, function, ParseCall(args)});
}

// Some versions record the all-reduce within a barrier too. It is the same call.
void KinetoCalls::MarkBarriers(std::vector<Call>& calls) {
  std::ranges::sort(barriers_, {}, ThreadAndTime);
  std::vector<Call> kept;
  for (Call& call : calls) {
    if (call.operation.function == pb::FUNCTION_ALL_REDUCE) {
      const HostEvent& event = call.event;
      if (!kept.empty() && kept.back().barrier == Call::kYes && kept.back().event.thread == event.thread &&
          kept.back().event.end_ns >= event.end_ns) {
        continue;
      }
      const HostEvent* barrier = LatestEvent(barriers_, event.thread, event.begin_ns);
      if (barrier != nullptr && barrier->end_ns >= event.end_ns) MakeBarrier(call);
    }
    kept.push_back(call);
  }
  calls = std::move(kept);
}

void KinetoCalls::JoinThread(std::span<Call> calls, std::span<const std::pair<Launch, Kernel*>> launched) const {
  size_t next = 0;
  for (const auto& [launch, kernel] : launched) {
    size_t first = next;
    while (next < calls.size() && calls[next].event.begin_ns <= launch.time_ns) ++next;
    if (first == next) continue;
    const bool enclosed = calls[next - 1].event.end_ns >= launch.time_ns;
    const HostEvent* batch = LatestEvent(batches_, launch.thread, launch.time_ns);
    const bool in_batch = batch != nullptr && batch->end_ns >= launch.time_ns;
    // The calls before an earlier batch's end had a kernel of their own, which the trace lacks.
    if (in_batch) batch = LatestEvent(batches_, launch.thread, batch->begin_ns - 1);
    for (size_t i = enclosed ? next - 1 : first; i < next; ++i) {
      Call& call = calls[i];
      const bool sends = IsPointToPoint(call.operation.function);
      if (!enclosed) {
        const bool fits = sends ? kernel->function == pb::FUNCTION_SEND || kernel->function == pb::FUNCTION_UNKNOWN
                                : in_batch && kernel->function == call.operation.function;
        if (!fits || (batch != nullptr && call.event.end_ns < batch->end_ns)) continue;
      }
      kernel->joined = true;
      call.operation.correlation = launch.correlation;
      call.start_ns = kernel->activity.start;
      call.end_ns = call.start_ns + kernel->activity.duration;
    }
  }
}

// `calls` are sorted by thread and time. Kernels that none of them launched add their own.
void KinetoCalls::JoinKernels(std::vector<Call>& calls, const std::vector<Launch>& launches) {
  std::ranges::sort(batches_, {}, ThreadAndTime);
  // The kernels of a graph's replay share a correlation, by which they would all get each other's operations.
  absl::flat_hash_map<uint32_t, int> sharing;
  for (const Kernel& kernel : kernels_) ++sharing[kernel.activity.correlation];
  std::erase_if(kernels_, [&](const Kernel& kernel) { return sharing[kernel.activity.correlation] > 1; });
  const auto launch_of = [&](const Kernel& kernel) {
    const auto launch = std::ranges::lower_bound(launches, kernel.activity.correlation, {}, &Launch::correlation);
    const bool found = launch != launches.end() && launch->correlation == kernel.activity.correlation;
    return found ? &*launch : nullptr;
  };
  std::map<uint32_t, std::vector<std::pair<Launch, Kernel*>>> by_thread;
  for (Kernel& kernel : kernels_) {
    if (const Launch* launch = launch_of(kernel)) by_thread[launch->thread].emplace_back(*launch, &kernel);
  }
  for (auto& [thread, launched] : by_thread) {
    std::ranges::stable_sort(launched, {}, [](const auto& entry) { return entry.first.time_ns; });
    const auto thread_of = [](const Call& call) { return call.event.thread; };
    JoinThread({std::ranges::lower_bound(calls, thread, {}, thread_of),
                std::ranges::upper_bound(calls, thread, {}, thread_of)},
               launched);
  }

  const bool only_kernels = calls.empty();
  for (const Kernel& kernel : kernels_) {
    if (kernel.joined) continue;
    std::optional<Call> call = kernel.call;
    if (!call && only_kernels && kernel.function != pb::FUNCTION_UNKNOWN && kernel.function != pb::FUNCTION_SEND) {
      call = Call{};
      call->operation.function = kernel.function;
    }
    if (!call) continue;
    const Launch* launch = launch_of(kernel);
    // One whose launch is missing was launched before the trace began.
    call->event = launch == nullptr ? HostEvent{} : HostEvent{launch->time_ns, launch->time_ns, launch->thread};
    call->operation.correlation = kernel.activity.correlation;
    call->start_ns = kernel.activity.start;
    call->end_ns = call->start_ns + kernel.activity.duration;
    calls.push_back(*call);
  }
}

// Returns each group's communicator, or 0 if its members are unknown or the rank is not among them.
std::vector<uint32_t> KinetoCalls::AddCommunicators(RankTrace& rank) {
  std::vector<uint32_t> ids;
  for (Group& group : groups_) {
    // The ranks of a group that holds them all are often left out.
    if (group.members.empty() && group.size == rank.process.world_size())
      group.members = StridedRanks(0, 1, group.size);
    const bool usable =
        rank.process.has_rank() && std::ranges::count(group.members, GlobalRank{rank.process.rank()}) == 1;
    const std::string_view name = group.description == "undefined" ? std::string_view() : group.description;
    ids.push_back(usable ? AddCommunicator(rank, group.key, name, group.members) : 0);
  }
  return ids;
}

void KinetoCalls::Finish(RankTrace& rank, std::span<const Activity> untimed, CountedNotes& notes) {
  // Without CPU events, only the kernels describe the calls.
  const bool described = !described_.empty() ||
                         std::ranges::any_of(kernels_, [](const Kernel& kernel) { return kernel.call.has_value(); });
  std::vector<Call> calls = std::move(described ? described_ : annotated_);
  std::ranges::stable_sort(calls, {}, [](const Call& call) {
    return std::tuple(call.event.thread, call.event.begin_ns, -call.event.end_ns);
  });
  MarkBarriers(calls);
  JoinKernels(calls, rank.launches);
  std::ranges::stable_sort(calls, {}, [](const Call& call) {
    return std::pair(call.event.begin_ns, call.event.begin_ns == 0 ? call.operation.correlation : 0);
  });

  absl::flat_hash_set<uint32_t> lost;
  for (const Activity& activity : untimed) lost.insert(activity.correlation);
  const std::vector<uint32_t> ids = AddCommunicators(rank);
  for (Call& call : calls) {
    Operation& operation = call.operation;
    if (lost.contains(operation.correlation)) call.start_ns = call.end_ns = operation.correlation = 0;
    operation.thread = call.event.thread;
    operation.time_ns = call.event.begin_ns != 0 ? call.event.begin_ns : call.start_ns;
    operation.communicator = call.group < 0 ? 0 : ids[call.group];
    if (operation.communicator != 0) {
      const std::vector<GlobalRank>& members = groups_[call.group].members;
      if (operation.peer >= std::ssize(members)) operation.peer = -1;
    } else {
      operation.peer = -1;
      call.stated_sequence.reset();
      if (call.group >= 0) ++notes["operation(s) are on a process group whose ranks the trace does not give"];
    }
    if (operation.communicator != 0 || call.has_kernel()) rank.calls.push_back(call);
  }
}

}  // namespace ndtrace
