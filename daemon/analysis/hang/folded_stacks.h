#pragma once

// A snapshot's threads, with those folded together that stand in the same place on several ranks.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"
#include "daemon/analysis/hang/snapshot_ranks.h"
#include "proto/stack_table.h"

namespace ndtrace {

struct FoldedThread {
  // In the order in which they are shown.
  enum Role : uint8_t { kMain, kPython, kChildPython, kNative, kChildNative };

  Role role = kMain;
  std::vector<GlobalRank> ranks;  // Ascending.
  size_t threads = 0;             // On all of those together.
  std::vector<StackFrame> stack;  // Innermost first. Empty without Python.
  // Threads with a stack are folded by that alone, and these are then of the first.
  std::string name;
  std::string state;  // "running", "sleeping"...
  std::string blocked_in;
  bool holds_gil = false;
  bool collects_garbage = false;
};

struct FoldedStacks {
  std::string job;
  uint32_t attempt = 0;
  std::vector<GlobalRank> ranks;      // All that were asked for and have a process.
  std::vector<FoldedThread> threads;  // By role, and then those of the fewest ranks first.
  std::vector<std::pair<std::vector<GlobalRank>, std::string>> problems;
  std::vector<GlobalRank> missing_ranks;
  std::vector<std::pair<std::string, std::string>> failed_hosts;  // With their problems.
  bool saved = false;  // They are from evidence that was kept, and the job has changed since.
};

// Of the ranks in `chosen`, which is ascending, or of all if it is empty.
absl::StatusOr<FoldedStacks> FoldStacks(const pb::JobSnapshot& snapshot, const std::vector<int>& chosen);
std::vector<FoldedThread> FoldThreads(const SnapshotRanks& job);

// The main thread of `rank`, and then its Python threads that none but ranks in `roots` have the like of.
std::vector<FoldedThread> ThreadsOfRoot(const std::vector<FoldedThread>& threads, GlobalRank rank,
                                        const std::vector<GlobalRank>& roots);
// The main threads of all other ranks, those of the most ranks first.
std::vector<FoldedThread> MainThreadsBeside(const std::vector<FoldedThread>& threads,
                                            const std::vector<GlobalRank>& roots);

}  // namespace ndtrace
