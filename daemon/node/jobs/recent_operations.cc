#include "daemon/node/jobs/recent_operations.h"

#include <algorithm>

#include "base/status.h"

namespace ndtrace {
namespace {

// An all-to-all of routed tokens has a new size each time.
constexpr size_t kMaxSizedKinds = 512;

}  // namespace

absl::Status RecentOperations::Add(const pb::Operations& operations) {
  std::vector<Operation> rows;
  NDT_RETURN_IF_ERROR(DecodeRows(operations, rows));
  for (const Operation& row : rows) {
    if (row.flags & pb::OPERATION_REPEATED) {
      NoteLaunch(row.correlation, row.group);
      continue;
    }
    if (total_++ == 0) from_start_ = row.sequence <= 1;
    if (row.flags & pb::OPERATION_WITHOUT_KERNEL) {
      unlisted_ = true;
      continue;
    }
    total_bytes_ += row.bytes;
    if (!first_communicator_) first_communicator_ = row.communicator;
    if (GpuOf(row.communicator) == GpuOf(*first_communicator_)) steps_.Add(row);
    pauses_.Add(row, steps_.progress());
    const bool in_graph = (row.flags & (pb::OPERATION_CAPTURED | pb::OPERATION_REPLAYED)) != 0;
    const bool unnumbered = (row.flags & pb::OPERATION_UNNUMBERED) != 0;
    graphs_ |= in_graph || unnumbered;
    if (!in_graph && (row.flags & pb::OPERATION_CALL_ONLY) == 0) unnumbered ? ForgetChannel(ChannelOf(row)) : Keep(row);
  }
  return absl::OkStatus();
}

size_t RecentOperations::bytes() const {
  constexpr size_t kEmptyBytes = 2048, kMapNodeBytes = 48;
  // A deque's blocks and their index add an eighth at most.
  return kEmptyBytes + (sizeof(Entry) * ring_.size() + sizeof(launches_[0]) * launches_.size()) * 9 / 8 +
         sizeof(Channel) * (channels_.capacity() + channel_indices_.capacity()) + kMapNodeBytes * gpus_.size() +
         steps_.bytes() + pauses_.bytes();
}

uint32_t RecentOperations::GpuOf(uint32_t communicator) const {
  const auto found = gpus_.find(communicator);
  return found != gpus_.end() ? found->second : 0;
}

absl::Status RecentOperations::Add(const pb::PlanLaunches& launches) {
  std::vector<PlanLaunch> rows;
  NDT_RETURN_IF_ERROR(DecodeRows(launches, rows));
  for (const PlanLaunch& row : rows) NoteLaunch(row.correlation, row.group);
  return absl::OkStatus();
}

void RecentOperations::NoteLaunch(uint32_t correlation, uint32_t group) {
  if (correlation == 0 || group == 0 || (!launches_.empty() && launches_.back().first == correlation)) return;
  if (launches_.size() == 2 * kRingSize) launches_.pop_front();
  launches_.emplace_back(correlation, group);
}

RecentOperations::ChannelKey RecentOperations::ChannelOf(const Operation& operation) {
  return {operation.communicator, operation.function, IsPointToPoint(operation.function) ? operation.peer : -1};
}

// A count that stood still would make this rank seem to lag behind its peers.
void RecentOperations::ForgetChannel(const ChannelKey& key) {
  partial_ = true;
  const auto found = channel_indices_.extract(key);
  if (found.empty()) return;
  ring_.clear();
  channels_[found.mapped()] = channels_.back();
  channels_.pop_back();
  if (found.mapped() < channels_.size()) channel_indices_[channels_[found.mapped()].key] = found.mapped();
}

void RecentOperations::Keep(const Operation& operation) {
  const ChannelKey key = ChannelOf(operation);
  auto found = channel_indices_.find(key);
  if (found == channel_indices_.end() && channels_.size() < kMaxChannels) {
    found = channel_indices_.emplace(key, channels_.size()).first;
    channels_.push_back({key});
    partial_ |= operation.sequence != 0;
  } else if (found == channel_indices_.end() || channels_[found->second].count != operation.sequence) {
    partial_ = true;
    ring_.clear();
    if (found == channel_indices_.end()) return;
  }
  channels_[found->second].count = operation.sequence + 1;
  if (ring_.size() == kRingSize) ring_.pop_front();
  ring_.push_back({found->second, operation.group, operation.correlation, operation.bytes});
}

pb::LedgerSnapshot RecentOperations::Snapshot(size_t most) const {
  pb::LedgerSnapshot snapshot;
  snapshot.set_partial(partial_ || total_ == 0);
  snapshot.set_graphs(graphs_);
  snapshot.set_unlisted(unlisted_);
  for (const Channel& each : channels_) {
    pb::LedgerSnapshot::Channel& channel = *snapshot.add_channels();
    channel.set_communicator(std::get<0>(each.key));
    channel.set_function(std::get<1>(each.key));
    channel.set_peer(std::get<2>(each.key));
    channel.set_count(each.count);
  }
  // Newest first, so that it is the oldest operations that lose their sizes.
  absl::flat_hash_map<std::pair<uint32_t, std::optional<uint64_t>>, uint32_t> kinds;
  const size_t first = ring_.size() - std::min(most, ring_.size());
  snapshot.mutable_history()->Resize(ring_.size() - first, 0);
  for (size_t i = ring_.size(); i-- > first;) {
    const Entry& entry = ring_[i];
    std::pair key(entry.channel, std::optional(entry.bytes));
    if (kinds.size() >= kMaxSizedKinds && !kinds.contains(key)) key.second.reset();
    const auto [kind, is_new] = kinds.try_emplace(key, kinds.size());
    if (is_new) {
      pb::LedgerSnapshot::Kind& added = *snapshot.add_kinds();
      added.set_channel(entry.channel);
      if (key.second) added.set_bytes(entry.bytes);
    }
    snapshot.set_history(i - first, 2 * kind->second);
  }
  absl::flat_hash_map<uint32_t, uint32_t> last_groups;  // By GPU.
  for (size_t i = first; i < ring_.size(); ++i) {
    const Entry& entry = ring_[i];
    const uint32_t last_group =
        std::exchange(last_groups[GpuOf(std::get<0>(channels_[entry.channel].key))], entry.group);
    if (entry.group != 0 && entry.group == last_group) snapshot.set_history(i - first, snapshot.history(i - first) + 1);
  }
  return snapshot;
}

std::optional<size_t> RecentOperations::CountAfter(uint32_t correlation) const {
  const auto launch = std::ranges::find(launches_, correlation, &std::pair<uint32_t, uint32_t>::first);
  const auto found = std::ranges::find_if(ring_, [&](const Entry& entry) {
    return entry.correlation == correlation ||
           (entry.correlation == 0 && launch != launches_.end() && entry.group == launch->second);
  });
  if (correlation == 0 || found == ring_.end()) return std::nullopt;
  return ring_.end() - found - 1;
}

}  // namespace ndtrace
