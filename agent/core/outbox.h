#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/ingest.pb.h"
#include "proto/records.h"

namespace ndtrace {

// The bounded queue of batches for the daemon, with counts of the records that were produced and lost.
//
// Shared by the agent's own threads; the job's never touch it. Definitions are kept apart from the queue and attached
// when a batch is sent, so that dropping a batch or losing a connection loses none.
class Outbox {
 public:
  Outbox(pb::Process process, size_t budget_bytes) : budget_bytes_(budget_bytes), process_(std::move(process)) {}

  struct Name {
    uint32_t id = 0;
    std::string_view text;  // The outbox's own copy, which ends in a null and never moves.
  };
  Name Intern(std::string_view name);
  void Define(pb::Communicator communicator);
  void Define(pb::Device device);
  void EditProcess(const std::function<void(pb::Process&)>& edit);
  void EditStatus(const std::function<void(pb::AgentStatus&)>& edit);

  // Records that are pushed from now on belong to `recording`, and the totals start from zero.
  void BeginRecording(uint64_t recording);
  // Queues the recording's last batch.
  void EndRecording(int64_t end_ns);

  // Drops the records, and counts them, if the queue is full.
  void Push(pb::Records records);
  // Counts records that will never be pushed.
  void CountLost(pb::RecordKind kind, const char* cause, uint64_t count);
  // Says that this recording lacks records of that kind, and that nobody knows how many.
  void NoteUncountedLoss(pb::RecordKind kind);

  // They go with the next batch, ahead of the queue, and replace any that have not.
  void SendStacks(pb::ProcessStacks stacks);

  // The first batch of a new connection, serialized.
  std::string Hello(int64_t now_ns);
  // The next batch, serialized. With nothing to send, it is a bare status if `heartbeat` is set.
  std::optional<std::string> Next(int64_t now_ns, bool heartbeat);

 private:
  struct Queued {
    std::string records;  // A serialized Batch with that field alone, as serialized messages merge when joined.
    uint64_t recording = 0;
    uint64_t operations = 0;
    pb::AgentStatus status;  // As of the push, so that no status overtakes the records that it speaks of.
  };

  // These need `mutex_`.
  void Enqueue(pb::Records records, bool must_fit);
  bool MakeRoom(size_t bytes);
  bool AddUnsentDefinitions(pb::Meta& meta);
  std::string StampAndSerialize(pb::Batch& batch, int64_t now_ns);

  const size_t budget_bytes_;
  std::mutex mutex_;

  pb::Process process_;
  std::deque<std::string> names_ = {""};
  absl::flat_hash_map<std::string_view, uint32_t> name_ids_ = {{"", 0}};
  size_t name_bytes_ = 0;
  std::vector<pb::Communicator> communicators_;
  std::vector<pb::Device> devices_;
  struct {
    bool process = false;
    size_t names = 0;
    size_t communicators = 0;
    size_t devices = 0;
  } sent_;

  pb::AgentStatus status_;
  std::optional<pb::ProcessStacks> stacks_;
  uint64_t ledger_lost_ = 0;
  uint64_t sequence_ = 0;
  uint64_t recording_ = 0;
  std::array<pb::Tally, pb::RecordKind_ARRAYSIZE> tallies_;
  pb::Meta unqueued_;  // Thread names, clock samples and notes of dropped batches.
  std::deque<Queued> queue_;
  size_t queued_bytes_ = 0;
};

}  // namespace ndtrace
