#pragma once

// Finds out, from a snapshot, which ranks caused a hang (its roots) and which only wait for them (its victims).
// A process's ledger is its daemon's record of the NCCL calls that it has enqueued, like PyTorch's Flight Recorder.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/ranks.h"
#include "daemon/analysis/hang/folded_stacks.h"
#include "daemon/store/kernel_kinds.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// A job counts as making progress until no rank has enqueued an operation for this long, and for two steps.
inline constexpr int64_t kLeastHangNs = 2 * kSecond;

struct HangOperation {
  std::string function;
  uint64_t communicator = 0;  // Its hash.
  uint64_t sequence = 0;
  std::optional<uint64_t> bytes;
  std::optional<GlobalRank> peer;
  std::vector<GlobalRank> group;  // The communicator's known members.
};

struct HangRoot {
  GlobalRank rank = kNoRank;
  std::string host;
  std::string gpu;
  int pid = 0;
  std::optional<HangOperation> operation;
  std::string kernel;
  std::vector<FoldedThread> threads;  // Its main thread, and then the Python threads that only roots have the like of.
  std::optional<uint32_t> gpu_index;  // As nvidia-smi numbers it.
  std::string pci_address;
  std::optional<uint32_t> xid;  // The first of Hang::events on its GPU.

  // Null unless its main thread stands in a data loader. Then a worker that stands in the user's code, or else the main
  // thread.
  const FoldedThread* ThreadInLoader() const;
};

// A hardware event at about the time at which the job fell silent.
struct HangEvent {
  std::string host;
  pb::HardwareEvent event;
  int64_t after_last_operation_ns = 0;
  std::vector<GlobalRank> ranks;  // Of that GPU, or for a port of that host.
};

struct HangFinding {
  std::string cause;                   // As docs/hangs.md lists them.
  std::vector<GlobalRank> ranks;       // Roots only.
  std::vector<GlobalRank> candidates;  // Some of these may be victims.
  std::string summary;
  std::vector<HangRoot> roots;  // Those of `ranks` that have a process.
};

struct Hang {
  std::string job;
  uint32_t attempt = 0;
  std::string state;  // "hung", "progressing", "paused", "inconclusive" or "ended".
  std::string summary;
  bool of_dumps = false;  // It rests on Flight Recorder dumps, which do not say how long the job was silent.
  int64_t quiet_ns = 0;
  int64_t threshold_ns = 0;
  // In Unix time, or 0: when the snapshot was taken, and when the last operation arrived. AnalyseHang leaves them out.
  int64_t taken_wall_ns = 0;
  int64_t last_operation_wall_ns = 0;
  int ranks = 0;
  std::vector<HangFinding> findings;
  std::vector<GlobalRank> victims;
  std::vector<FoldedThread> other_threads;  // The main threads of the ranks that are no roots, if the job is silent.
  std::vector<HangEvent> events;

  std::vector<GlobalRank> missing_ranks;
  std::vector<std::pair<std::string, std::string>> failed_hosts;  // With their problems.
  uint64_t lost_operations = 0;
  std::vector<std::string> warnings;
};

// Fails if the snapshot is malformed.
absl::StatusOr<Hang> AnalyseHang(const pb::JobSnapshot& snapshot,
                                 const CommunicationNames& names = CommunicationNames::FromEnvironment());

}  // namespace ndtrace
