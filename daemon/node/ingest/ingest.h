#pragma once

#include "daemon/node/recording/disk_keeper.h"

namespace ndtrace {

// One stream from an agent. It belongs to the thread that reads that stream.
struct AgentStream {
  uid_t uid = 0;
  pid_t pid = 0;
  uint64_t instance = 0;
  JobTable::Attached attached;
  std::optional<std::string> directive;  // The latest that was sent, serialised.
};

// Takes in the agents' batches, none of which is trusted. Thread-safe. A batch is written with no job locked, so a slow
// disk delays only the streams that are being recorded.
class Ingest {
 public:
  Ingest(JobTable& jobs, DiskKeeper& disk) : jobs_(jobs), disk_(disk) {}

  // Returns the directive to send, if there is a new one. After an error, the stream must be closed.
  absl::StatusOr<std::optional<pb::Directive>> Receive(AgentStream& stream, const pb::Batch& batch) const;
  void Close(const AgentStream& stream) const;

 private:
  absl::Status Store(const AgentStream& stream, const pb::Batch& batch) const;
  void ChargeDisk(uid_t uid, int64_t bytes, Recording& recording) const;

  JobTable& jobs_;
  DiskKeeper& disk_;
};

}  // namespace ndtrace
