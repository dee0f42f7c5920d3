#include "agent/core/outbox.h"

#include "agent/core/journal.h"
#include "base/limits.h"

namespace ndtrace {
namespace {

constexpr size_t kDefinitionBytesPerBatch = size_t{1} << 20;
// With no daemon, this much of the latest ledger waits for one.
constexpr size_t kWatchBacklogBytes = size_t{1} << 20;
constexpr size_t kMaxStackBytes = size_t{1} << 20;
constexpr size_t kQueuedOverheadBytes = 256;
constexpr size_t kMaxUnqueuedBytes = size_t{64} << 10;
constexpr std::string_view kTooManyNames = "(too many names)";

}  // namespace

Outbox::Name Outbox::Intern(std::string_view name) {
  const std::lock_guard lock(mutex_);
  const bool too_long = name.size() > kMaxNameBytes;
  name = name.substr(0, kMaxNameBytes);
  if (const auto known = name_ids_.find(name); known != name_ids_.end()) return {known->second, known->first};
  const bool too_many = names_.size() + 1 >= kMaxNames || name_bytes_ + 2 * kMaxNameBytes > kMaxNameTableBytes;
  if (too_long || too_many) ++journal.shortened_names;
  if (too_many) name = kTooManyNames;
  if (const auto known = name_ids_.find(name); known != name_ids_.end()) return {known->second, known->first};
  name_bytes_ += name.size();
  const std::string& kept = names_.emplace_back(name);
  return {name_ids_[kept] = names_.size() - 1, kept};
}

void Outbox::Define(pb::Communicator communicator) {
  const std::lock_guard lock(mutex_);
  if (communicators_.size() < kMaxCommunicators) communicators_.push_back(std::move(communicator));
}

void Outbox::Define(pb::Device device) {
  const std::lock_guard lock(mutex_);
  devices_.push_back(std::move(device));
}

void Outbox::EditProcess(const std::function<void(pb::Process&)>& edit) {
  const std::lock_guard lock(mutex_);
  edit(process_);
  sent_.process = false;
}

void Outbox::EditStatus(const std::function<void(pb::AgentStatus&)>& edit) {
  const std::lock_guard lock(mutex_);
  edit(status_);
}

void Outbox::BeginRecording(uint64_t recording) {
  const std::lock_guard lock(mutex_);
  recording_ = recording;
  unqueued_.Clear();
  for (int kind = 0; kind < tallies_.size(); ++kind) {
    tallies_[kind].Clear();
    tallies_[kind].set_kind(static_cast<pb::RecordKind>(kind));
  }
}

void Outbox::EndRecording(int64_t end_ns) {
  const std::lock_guard lock(mutex_);
  pb::Records last;
  last.mutable_meta()->set_end_ns(end_ns);
  Enqueue(std::move(last), /*must_fit=*/true);
  recording_ = 0;
}

void Outbox::Push(pb::Records records) {
  const std::lock_guard lock(mutex_);
  const bool must_fit = records.meta().begin_ns() != 0;
  Enqueue(std::move(records), must_fit);
}

void Outbox::CountLost(pb::RecordKind kind, const char* cause, uint64_t count) {
  if (count == 0) return;
  const std::lock_guard lock(mutex_);
  if (kind == pb::RECORD_OPERATION) ledger_lost_ += count;
  tallies_[kind].set_produced(tallies_[kind].produced() + count);
  (*tallies_[kind].mutable_lost())[cause] += count;
}

void Outbox::NoteUncountedLoss(pb::RecordKind kind) {
  const std::lock_guard lock(mutex_);
  (*tallies_[kind].mutable_lost())["uncounted"] = 0;
}

void Outbox::Enqueue(pb::Records records, bool must_fit) {
  const RecordCounts counts = CountRecords(records);
  const uint64_t operations = records.ledger().operations().time_ns_size();
  for (int kind = 0; kind < counts.size(); ++kind)
    tallies_[kind].set_produced(tallies_[kind].produced() + counts[kind]);

  if (!MakeRoom(records.ByteSizeLong()) && !must_fit) {
    for (int kind = 0; kind < counts.size(); ++kind) {
      if (counts[kind] > 0) (*tallies_[kind].mutable_lost())["agent_queue_full"] += counts[kind];
    }
    ledger_lost_ += operations;
    ++sequence_;
    if (unqueued_.ByteSizeLong() < kMaxUnqueuedBytes) unqueued_.MergeFrom(records.meta());
    return;
  }
  if (recording_ != 0) {
    pb::Meta& meta = *records.mutable_meta();
    meta.MergeFrom(std::exchange(unqueued_, {}));
    for (const pb::Tally& tally : tallies_) {
      if (tally.produced() > 0 || !tally.lost().empty()) *meta.add_tallies() = tally;
    }
  }
  pb::Batch batch;
  *batch.mutable_records() = std::move(records);
  queue_.push_back({batch.SerializeAsString(), recording_, operations, status_});
  queued_bytes_ += queue_.back().records.size() + kQueuedOverheadBytes;
}

bool Outbox::MakeRoom(size_t bytes) {
  const size_t budget = recording_ != 0 ? budget_bytes_ : std::min(budget_bytes_, kWatchBacklogBytes);
  while (!queue_.empty() && queue_.front().recording == 0 && queued_bytes_ + bytes > budget) {
    ledger_lost_ += queue_.front().operations;
    queued_bytes_ -= queue_.front().records.size() + kQueuedOverheadBytes;
    ++sequence_;
    queue_.pop_front();
  }
  return queue_.empty() || queued_bytes_ + bytes <= budget_bytes_;
}

void Outbox::SendStacks(pb::ProcessStacks stacks) {
  if (stacks.ByteSizeLong() > kMaxStackBytes) {
    stacks.clear_threads();
    stacks.clear_table();
    stacks.set_problem("its stacks are larger than 1 MiB");
  }
  const std::lock_guard lock(mutex_);
  stacks_ = std::move(stacks);
}

std::string Outbox::Hello(int64_t now_ns) {
  const std::lock_guard lock(mutex_);
  sent_ = {};
  sent_.process = true;
  pb::Batch batch;
  *batch.mutable_records()->mutable_meta()->mutable_process() = process_;
  const auto oldest = std::ranges::find_if(queue_, [](const Queued& queued) { return queued.recording != 0; });
  *batch.mutable_status() = oldest == queue_.end() ? status_ : oldest->status;
  batch.mutable_status()->set_exiting(false);
  return StampAndSerialize(batch, now_ns);
}

std::optional<std::string> Outbox::Next(int64_t now_ns, bool heartbeat) {
  const std::lock_guard lock(mutex_);
  pb::Batch batch;
  if (stacks_) *batch.mutable_stacks() = *std::exchange(stacks_, std::nullopt);
  pb::Meta definitions;
  const bool all_defined = AddUnsentDefinitions(definitions);
  if (definitions.ByteSizeLong() > 0) *batch.mutable_records()->mutable_meta() = std::move(definitions);
  if (queue_.empty()) {
    if (!heartbeat && !batch.has_records() && !batch.has_stacks()) return std::nullopt;
    batch.set_recording(recording_);
    *batch.mutable_status() = status_;
    return StampAndSerialize(batch, now_ns);
  }
  batch.set_recording(queue_.front().recording);
  *batch.mutable_status() = queue_.front().status;
  if (!all_defined) return StampAndSerialize(batch, now_ns);
  std::string bytes = StampAndSerialize(batch, now_ns) + queue_.front().records;
  queued_bytes_ -= queue_.front().records.size() + kQueuedOverheadBytes;
  queue_.pop_front();
  return bytes;
}

bool Outbox::AddUnsentDefinitions(pb::Meta& meta) {
  if (!std::exchange(sent_.process, true)) *meta.mutable_process() = process_;
  while (sent_.devices < devices_.size()) *meta.add_devices() = devices_[sent_.devices++];
  size_t bytes = 0;
  while (sent_.communicators < communicators_.size() && bytes < kDefinitionBytesPerBatch) {
    bytes += (*meta.add_communicators() = communicators_[sent_.communicators++]).ByteSizeLong();
  }
  while (sent_.names < names_.size() && bytes < kDefinitionBytesPerBatch) {
    if (meta.names().empty()) meta.set_first_name(sent_.names);
    meta.add_names(names_[sent_.names]);
    bytes += names_[sent_.names++].size() + 1;
  }
  return sent_.communicators == communicators_.size() && sent_.names == names_.size();
}

std::string Outbox::StampAndSerialize(pb::Batch& batch, int64_t now_ns) {
  batch.set_sequence(++sequence_);
  pb::AgentStatus& status = *batch.mutable_status();
  status.set_ledger_lost(ledger_lost_);
  status.set_monotonic_ns(now_ns);
  status.set_gives_stacks(true);
  if (journal.failed) {
    status.set_state(pb::AGENT_OFF);
    if (status.problem().empty()) status.set_problem("one of the agent's threads failed");
  }
  return batch.SerializeAsString();
}

}  // namespace ndtrace
