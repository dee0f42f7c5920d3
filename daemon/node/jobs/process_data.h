#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/ranks.h"
#include "daemon/node/jobs/gpu_progress.h"
#include "daemon/node/jobs/recent_operations.h"
#include "daemon/store/spool.h"
#include "proto/ingest.pb.h"

namespace ndtrace {

// The folder that holds this host's part of a recording. Its address identifies the recording while no job is locked.
struct PartFolder {
  const std::filesystem::path path;
  std::atomic<bool> discarded = false;  // Nothing may be written any more.
  absl::Mutex digest_mutex;             // Admits one writer of the digests at a time.
  absl::Mutex manifest_mutex;           // Admits one writer of the manifest or snapshot, or the folder's removal.
};

// A process's place in a communicator.
struct CommunicatorPlace {
  uint64_t hash = 0;
  int rank = 0;
  int size = 0;  // 0 if unknown.

  bool operator==(const CommunicatorPlace&) const = default;
};

// The totals of what a process has sent so far.
struct LedgerSummary {
  uint64_t operations = 0;
  uint64_t operation_bytes = 0;
  bool from_start = false;  // The ledger begins with the process's first operation.
  bool has_communicators = false;
  std::optional<CommunicatorPlace> widest;  // Absent if the process has none, or is several ranks.
  pb::NcclUse nccl;
  size_t memory_bytes = 0;
  StepProgress progress;
  std::optional<HostTime> gpu_finished_at;  // When its GPU last finished work, unless some is known to be unfinished.
};

// What one process has sent: its definitions and ledger in memory, and its records on disk. Thread-safe.
class ProcessData {
 public:
  struct Destination {
    std::shared_ptr<PartFolder> folder;
    int64_t keep_ns = 0;
    bool has_room = true;
    std::function<void()> save_manifest;  // Called before the first segment, which must not exist without an owner.
  };
  struct Appended {
    LedgerSummary ledger;
    std::optional<GlobalRank> rank;  // The launcher's,
    int world_size = 0;              // and its world size.
    std::string gpus;                // Empty unless the batch may have changed them.
    bool recorded = false;           // The batch's records are to be given to Write or Drop.
  };
  struct Written {
    int64_t bytes = 0;
    RecordCounts lost{};
    absl::Status status;  // Why those records were lost.
  };

  // Takes a batch into memory, and never waits for the disk. `folder` is null if the batch belongs to no recording.
  // Fails only if the batch's definitions are invalid.
  absl::StatusOr<Appended> Append(uint64_t instance, const pb::Batch& batch, const std::shared_ptr<PartFolder>& folder,
                                  HostTime now) ABSL_LOCKS_EXCLUDED(mutex_);
  // Writes records that Append has taken, in the same order.
  Written Write(uint64_t instance, const pb::Records& records, const Destination& to, HostTime now)
      ABSL_LOCKS_EXCLUDED(write_mutex_, mutex_);
  // Stands in for Write where the records cannot be written.
  void Drop(const pb::Records& records);
  // Closes the open segment, unless a batch is being written. It never waits.
  void CloseSegmentIfIdle() ABSL_LOCKS_EXCLUDED(write_mutex_);
  // Waits for any write in progress, and closes the files that are open in this folder.
  void CloseFilesIn(const PartFolder& folder) ABSL_LOCKS_EXCLUDED(write_mutex_);

  // Adds the communicators and the ledger to `snapshot`, and with `flushed`, which says that the process has just sent
  // all its records, the state of the GPU. It never waits for the disk.
  void AddToSnapshot(size_t max_operations, bool flushed, pb::ProcessSnapshot& snapshot) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  // It never waits for the disk either.
  pb::RankEnqueues DescribeEnqueues(ProcessTime now) const ABSL_LOCKS_EXCLUDED(mutex_);
  // The threads that have launched work in any recording, by their ids in the process's pid namespace.
  std::set<uint32_t> LaunchingThreads() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void NoteCommunicators() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Admits one batch at a time. It is held while segments are written, so no query takes it.
  absl::Mutex write_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::optional<Spool> spool_ ABSL_GUARDED_BY(write_mutex_);
  std::shared_ptr<PartFolder> spool_folder_ ABSL_GUARDED_BY(write_mutex_);
  std::atomic<bool> segment_lacks_definitions_ = false;

  mutable absl::Mutex mutex_;
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;                        // That of the latest batch with records.
  std::shared_ptr<PartFolder> recorded_folder_ ABSL_GUARDED_BY(mutex_);  // Null between recordings.
  Definitions definitions_ ABSL_GUARDED_BY(mutex_);
  RecentOperations ledger_ ABSL_GUARDED_BY(mutex_);
  std::optional<CommunicatorPlace> widest_ ABSL_GUARDED_BY(mutex_);
  GpuProgress gpu_ ABSL_GUARDED_BY(mutex_);  // Covers the latest recording only.
};

bool HasDefinitions(const pb::Meta& meta);

// The rank that a message about a process states, if any.
std::optional<GlobalRank> RankOf(const auto& process) {
  return process.has_rank() ? std::optional(GlobalRank{process.rank()}) : std::nullopt;
}

}  // namespace ndtrace
