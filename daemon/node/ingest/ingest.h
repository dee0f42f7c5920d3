#pragma once

#include "daemon/node/jobs/write_queue.h"
#include "daemon/node/recording/disk_keeper.h"

namespace ndtrace {

// One stream from an agent. It belongs to the thread that reads that stream.
struct AgentStream {
  uid_t uid = 0;
  pid_t pid = 0;
  uint64_t instance = 0;
  JobTable::Attached attached;
  std::optional<std::string> directive;  // The latest that was sent, serialised.
  size_t memory_bytes = 0;               // The process's, after the latest batch,
  size_t checked_bytes = 0;              // and when its user's limit was last checked.
};

// Takes in the agents' batches, none of which is trusted. Thread-safe. A batch goes into memory first, and its records
// then wait for the disk in a bounded queue, so a slow disk delays no heartbeat and no ledger.
class Ingest {
 public:
  Ingest(JobTable& jobs, DiskKeeper& disk, WriteQueue& writes) : jobs_(jobs), disk_(disk), writes_(writes) {}

  // Returns the directive to send, if there is a new one. After an error, the stream must be closed.
  absl::StatusOr<std::optional<pb::Directive>> Receive(AgentStream& stream, const pb::Batch& batch) const;
  void Close(const AgentStream& stream) const;

 private:
  // Where a batch's records go.
  struct WriteTarget {
    std::shared_ptr<Job> job;
    uint64_t instance = 0;
    std::shared_ptr<ProcessData> data;
    std::shared_ptr<PartFolder> folder;
    int64_t keep_ns = 0;
  };

  absl::Status Store(AgentStream& stream, const pb::Batch& batch) const;
  void QueueWrite(const WriteTarget& target, const pb::Records& records) const;
  void Write(const WriteTarget& target, const pb::Records& records, HostTime arrived_at) const;
  void ChargeDisk(uid_t uid, int64_t bytes, Recording& recording) const;

  JobTable& jobs_;
  DiskKeeper& disk_;
  WriteQueue& writes_;
};

}  // namespace ndtrace
