#include "daemon/node/jobs/process_data.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "daemon/store/kernel_kinds.h"
#include "daemon/store/rank_numbers.h"

namespace ndtrace {
namespace {

// The GPUs of a process's communicators. A process that sees a single device can only be using that one.
std::string GpusOf(const Definitions& definitions) {
  std::string gpus;
  for (const auto& device : definitions.devices()) {
    const auto uses = [&](const auto& each) {
      return each.second.has_device() && each.second.device() == device.first;
    };
    if (definitions.devices().size() == 1 || std::ranges::any_of(definitions.communicators(), uses)) {
      absl::StrAppend(&gpus, gpus.empty() ? "" : ",", device.second.uuid());
    }
  }
  return gpus;
}

// The state of one GPU or of them all, just after a flush. `history` is the length of the snapshot's.
pb::GpuSnapshot DescribeGpu(const std::optional<Activity>& earliest, const Definitions& definitions,
                            const RecentOperations& ledger, size_t history) {
  pb::GpuSnapshot gpu;
  gpu.set_state(pb::GpuSnapshot::IDLE);
  if (!earliest) return gpu;
  gpu.set_kernel(definitions.name(earliest->name));
  const bool communicates =
      KindOfKernel(gpu.kernel(), CommunicationNames::FromEnvironment()) == KernelKind::kCommunication;
  gpu.set_state(communicates ? pb::GpuSnapshot::COMMUNICATING : pb::GpuSnapshot::STUCK);
  const std::optional<size_t> after = ledger.CountAfter(earliest->correlation);
  if (after && *after < history) gpu.set_operation(history - *after - 1);
  return gpu;
}

}  // namespace

bool HasDefinitions(const pb::Meta& meta) {
  return meta.has_process() || !meta.names().empty() || !meta.communicators().empty() || !meta.devices().empty() ||
         !meta.threads().empty();
}

ProcessData::Written ProcessData::Write(uint64_t instance, const pb::Records& records, const Destination& to,
                                        HostTime now) {
  const absl::MutexLock lock(&write_mutex_);
  if (to.folder->discarded) return {};
  if (!spool_ || spool_folder_ != to.folder) {
    to.save_manifest();
    const auto copy_definitions = [this](pb::Meta& meta) {
      const absl::MutexLock reading(&mutex_);
      definitions_.CopyTo(meta);
    };
    spool_.emplace(to.folder->path, copy_definitions, Spool::Options::Keeping(to.keep_ns));
    for (const ProcessFiles& files : ListProcesses(to.folder->path).value_or(std::vector<ProcessFiles>())) {
      if (files.instance == instance) spool_->TakeOver(files, now);
    }
    spool_folder_ = to.folder;
  }
  if (segment_lacks_definitions_.exchange(false)) spool_->CloseSegment();
  const RecordCounts before = spool_->stored();
  const uint64_t bytes_before = spool_->bytes();
  Written written{.status = to.has_room ? spool_->Append(records, now)
                                        : absl::OutOfRangeError("the disk space that it may use is used up")};
  written.bytes = spool_->bytes() - bytes_before;
  if (!written.status.ok()) {
    written.lost = CountRecords(records);
    for (size_t kind = 0; kind < before.size(); ++kind) written.lost[kind] -= spool_->stored()[kind] - before[kind];
    Drop(records);
  }
  if (records.meta().end_ns() != 0) spool_.reset();
  return written;
}

void ProcessData::Drop(const pb::Records& records) {
  if (HasDefinitions(records.meta())) segment_lacks_definitions_ = true;
}

absl::StatusOr<ProcessData::Appended> ProcessData::Append(uint64_t instance, const pb::Batch& batch,
                                                          const std::shared_ptr<PartFolder>& folder, HostTime now) {
  const pb::Records& records = batch.records();
  if (records.meta().has_process() && records.meta().process().instance() != instance) {
    return absl::InvalidArgumentError("a process cannot change its instance id");
  }
  const absl::MutexLock lock(&mutex_);
  // An agent may send a batch again if its connection broke.
  const bool repeated = CountRecords(records) != RecordCounts{} && batch.sequence() <= sequence_;
  const bool recorded = folder && !folder->discarded && !repeated;
  absl::Status merged = definitions_.Merge(records.meta());
  if (!merged.ok() || !recorded) Drop(records);
  if (!merged.ok()) return merged;
  if (!records.meta().communicators().empty()) NoteCommunicators();
  if (records.meta().begin_ns() != 0 && !repeated) ledger_.steps().Mark();
  if (CountRecords(records) != RecordCounts{} && !repeated) {
    sequence_ = batch.sequence();
    ledger_.Add(records.ledger().operations()).IgnoreError();  // The spool finds and counts the same fault.
    ledger_.Add(records.ledger().plan_launches()).IgnoreError();
  }
  if (recorded && std::exchange(recorded_folder_, records.meta().end_ns() == 0 ? folder : nullptr) != folder) gpu_ = {};
  if (recorded) gpu_.Add(records.device().activities(), ledger_.total(), now);
  const bool new_gpus = !records.meta().devices().empty() || !records.meta().communicators().empty();
  return Appended{.ledger = {.operations = ledger_.total(),
                             .operation_bytes = ledger_.total_bytes(),
                             .from_start = ledger_.from_start(),
                             .has_communicators = !definitions_.communicators().empty(),
                             .widest = widest_,
                             .nccl = definitions_.process().nccl(),
                             .memory_bytes = sizeof *this + definitions_.bytes() + ledger_.bytes() + gpu_.bytes(),
                             .progress = ledger_.steps().progress(),
                             .gpu_finished_at = gpu_.Earliest(ledger_.total()) ? std::nullopt : gpu_.finished_at()},
                  .rank = RankOf(definitions_.process()),
                  .world_size = std::clamp(definitions_.process().world_size(), 0, kMaxRanks),
                  .gpus = new_gpus ? GpusOf(definitions_) : "",
                  .recorded = recorded};
}

void ProcessData::NoteCommunicators() {
  std::vector<const pb::Communicator*> communicators;
  widest_.reset();
  for (const auto& [id, each] : definitions_.communicators()) {
    communicators.push_back(&each);
    if (each.rank() < 0 || each.rank() >= kMaxRanks || (widest_ && each.size() <= widest_->size)) continue;
    widest_ = {each.hash(), each.rank(), std::clamp(each.size(), 0, kMaxRanks)};
  }
  ledger_.SetGpus(GpusOfSeveralRanks(communicators));
  if (!ledger_.gpus().empty()) widest_.reset();
}

std::set<uint32_t> ProcessData::LaunchingThreads() const {
  const absl::MutexLock lock(&mutex_);
  std::set<uint32_t> ids;
  for (const auto& [id, name] : definitions_.threads()) ids.insert(id);
  return ids;
}

void ProcessData::CloseSegmentIfIdle() {
  if (!write_mutex_.TryLock()) return;
  if (spool_) spool_->CloseSegment();
  write_mutex_.Unlock();  // Abseil has no scoped form of TryLock.
}

void ProcessData::CloseFilesIn(const PartFolder& folder) {
  const absl::MutexLock lock(&write_mutex_);
  if (spool_folder_.get() == &folder) spool_.reset();
}

pb::RankEnqueues ProcessData::DescribeEnqueues(ProcessTime now) const {
  const absl::MutexLock lock(&mutex_);
  pb::RankEnqueues result = ledger_.pauses().Describe(definitions_, now);
  if (!ledger_.gpus().empty()) result.set_problem("shares its process with other ranks");
  return result;
}

void ProcessData::AddToSnapshot(size_t max_operations, bool flushed, pb::ProcessSnapshot& snapshot) const {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [id, communicator] : definitions_.communicators()) {
    (*snapshot.add_communicators() = communicator).clear_members();
  }
  const size_t history = (*snapshot.mutable_ledger() = ledger_.Snapshot(max_operations)).history_size();
  if (!flushed || !gpu_.finished_at()) return;
  *snapshot.mutable_device() = DescribeGpu(gpu_.Earliest(ledger_.total()), definitions_, ledger_, history);
  for (const auto& [communicator, ordinal] : ledger_.gpus()) {
    if (snapshot.gpus().count(ordinal) > 0) continue;
    (*snapshot.mutable_gpus())[ordinal] =
        DescribeGpu(gpu_.Earliest(ledger_.total(), ordinal), definitions_, ledger_, history);
  }
}

}  // namespace ndtrace
