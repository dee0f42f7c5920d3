#include "daemon/import/nsys/nccl_ranges.h"

#include <algorithm>

#include "base/limits.h"
#include "daemon/import/communicators.h"

namespace ndtrace::nsys {

void NcclRanges::AddRange(std::string_view name, int64_t begin_ns, int64_t end_ns, uint32_t thread,
                          const NcclPayload& payload, CountedNotes& notes) {
  using enum NcclPayload::Field;
  constexpr uint64_t kMaxBytes = uint64_t{1} << 44;
  if (name.starts_with("ncclComm")) return AddPlace(payload);
  Event event{.begin_ns = begin_ns, .end_ns = end_ns, .thread = thread};
  if (name == "ncclGroupStart" || name == "ncclGroupEnd") {
    event.kind = name == "ncclGroupStart" ? Kind::kGroupStart : Kind::kGroupEnd;
    return events_.push_back(event);
  }
  event.function = name == "ncclSend"   ? pb::FUNCTION_SEND
                   : name == "ncclRecv" ? pb::FUNCTION_RECV
                                        : CollectiveInName(name);
  if (event.function == pb::FUNCTION_UNKNOWN) return;
  event.hash = payload[kCommunicator];
  event.bytes = payload[kBytes] <= kMaxBytes ? payload[kBytes] : 0;
  const uint64_t peer = payload.values[IsPointToPoint(event.function) ? kPeer : kRoot].value_or(kMaxRanks);
  if (peer < kMaxRanks && event.hash != 0) event.peer = peer;
  events_.push_back(event);
  if (!payload.values[kBytes]) {
    ++notes["NCCL call(s) have no size or communicator; export with --include-blobs=true"];
  } else if (event.hash == 0) {
    ++notes["NCCL call(s) name no communicator, which NCCL does from version 2.26"];
  }
}

// Making or destroying a communicator states the process's rank in it. A split states that in the parent. The hash is
// still 0 where a communicator is made in a group or without blocking.
void NcclRanges::AddPlace(const NcclPayload& payload) {
  using enum NcclPayload::Field;
  const uint64_t hash = payload.values[kParent].value_or(payload[kCommunicator]);
  if (hash == 0 || !payload.values[kRank] || payload[kRank] >= payload[kRanks] || payload[kRanks] > kMaxRanks) return;
  if (places_.size() == kMaxCommunicators) return;
  places_[{payload[kDevice], hash}] = {static_cast<int>(payload[kRank]), static_cast<int>(payload[kRanks])};
}

uint32_t NcclRanges::CommunicatorId(RankTrace& rank, uint32_t device, uint64_t hash) {
  if (const auto known = ids_.find({device, hash}); known != ids_.end()) return known->second;
  // One is left for the calls that have none.
  if (hash == 0 || rank.communicators.size() + 1 >= kMaxCommunicators) return 0;
  pb::Communicator& communicator = rank.communicators.emplace_back();
  communicator.set_id(rank.communicators.size());
  communicator.set_hash(hash);
  return ids_[{device, hash}] = communicator.id();
}

void NcclRanges::AddCall(const Event& event, const Kernel* kernel, const std::map<uint32_t, RankTrace*>& ranks) {
  if (kernel == nullptr && (ranks.size() > 1 || event.hash == 0)) return;
  const auto& [device, rank] = kernel == nullptr ? *ranks.begin() : *ranks.find(kernel->device);
  CommunicationCall& call = rank->calls.emplace_back();
  call.operation = {.time_ns = event.begin_ns,
                    .communicator = CommunicatorId(*rank, device, event.hash),
                    .function = event.function,
                    .bytes = event.bytes,
                    .peer = event.peer,
                    .thread = event.thread};
  // Payloads have no type. PyTorch's barrier reduces one byte or one float.
  if (event.function == pb::FUNCTION_ALL_REDUCE && event.bytes <= sizeof(float))
    call.operation.element_bytes = event.bytes;
  if (kernel == nullptr) return;
  call.operation.correlation = kernel->correlation;
  call.start_ns = kernel->start_ns;
  call.end_ns = kernel->end_ns;
}

// Both the kernels and the events are sorted by thread and time. Returns how many kernels got calls.
size_t NcclRanges::JoinKernels(std::span<const Kernel> kernels, const std::map<uint32_t, RankTrace*>& ranks) {
  size_t joined = 0, depth = 0, next = 0;
  std::vector<Event> pending;
  for (; !events_.empty(); events_.pop_front()) {
    const Event& event = events_.front();
    const bool ends_thread = events_.size() == 1 || events_[1].thread != event.thread;
    if (event.kind == Kind::kCall) pending.push_back(event);
    if (event.kind == Kind::kGroupStart) ++depth;
    if (event.kind == Kind::kGroupEnd && depth > 0) --depth;
    if (depth > 0 && !ends_thread) continue;
    const auto launched_before = [&](int64_t time_ns) {
      return next < kernels.size() &&
             std::pair(kernels[next].thread, kernels[next].launch_ns) < std::pair(event.thread, time_ns);
    };
    while (launched_before(event.begin_ns)) ++next;
    const size_t first = next;
    while (launched_before(event.end_ns + 1)) ++next;
    // Nothing says how a group's calls were divided among several kernels.
    const bool one_kernel = next - first == 1 && !pending.empty();
    joined += one_kernel;
    for (const Event& call : pending) AddCall(call, one_kernel ? &kernels[first] : nullptr, ranks);
    pending.clear();
    depth = 0;
  }
  return joined;
}

void NcclRanges::Finish(std::vector<Kernel> kernels, const std::map<uint32_t, RankTrace*>& ranks, CountedNotes& notes) {
  for (const auto& [key, place] : places_) {
    const auto rank = ranks.size() == 1 ? ranks.begin() : ranks.find(key.first);
    const uint32_t id = rank == ranks.end() ? 0 : CommunicatorId(*rank->second, rank->first, key.second);
    if (id == 0) continue;
    rank->second->communicators[id - 1].set_rank(place.rank);
    rank->second->communicators[id - 1].set_size(place.size);
  }
  if (events_.empty()) {
    std::ranges::sort(kernels, {}, &Kernel::correlation);
    for (const Kernel& kernel : kernels) {
      ++notes["communication kernel(s) are known only by name; profile with --trace=cuda,nvtx"];
      if (kernel.function == pb::FUNCTION_UNKNOWN) continue;
      const Event event{.begin_ns = kernel.launch_ns != 0 ? kernel.launch_ns : kernel.start_ns,
                        .thread = kernel.thread,
                        .function = static_cast<uint8_t>(kernel.function)};
      AddCall(event, &kernel, ranks);
    }
    return;
  }
  std::ranges::sort(kernels, {}, [](const Kernel& kernel) { return std::pair(kernel.thread, kernel.launch_ns); });
  std::ranges::sort(events_, {}, [](const Event& event) { return std::pair(event.thread, event.begin_ns); });
  if (ranks.size() == 1) ranks.begin()->second->calls.reserve(std::ranges::count(events_, Kind::kCall, &Event::kind));
  if (const size_t left = kernels.size() - JoinKernels(kernels, ranks); left > 0) {
    notes["communication kernel(s) could not be tied to an NCCL call"] += left;
  }
  for (const auto& [device, rank] : ranks) {
    std::ranges::sort(rank->calls, {}, [](const CommunicationCall& call) { return call.operation.time_ns; });
  }
}

}  // namespace ndtrace::nsys
