#pragma once

// The first stage of a timeline: the ranks and communicators that a capture holds. Only digests' heads are read.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/ranks.h"
#include "base/statistics.h"
#include "daemon/digest/digest_file.h"
#include "daemon/store/capabilities.h"
#include "daemon/store/capture.h"

namespace ndtrace {

struct TimelineOptions {
  std::string mesh;  // Empty: infer it.
  bool ignore_ranges = false;
  std::optional<uint32_t> attempt;  // By default the last.
  bool correct_clocks = true;
  std::vector<int> steps;                  // Those to analyse, ascending. Empty: all but warm-up.
  size_t stretch_spans = size_t{1} << 16;  // How many of a rank's spans are searched for steps at a time,
  // and how many at most, where its steps go by period or it has none.
  size_t most_stretch_spans = size_t{1} << 19;
  // Of a larger job, the hosts' summaries are read, and only some replicas are replayed.
  int most_ranks_in_full = 512;
};

// What became of one kind of record: produced = stored + aged_out + the losses.
struct Account {
  uint64_t produced = 0;
  uint64_t stored = 0;
  uint64_t aged_out = 0;  // Removed on purpose by a rolling recording.
  std::map<std::string, uint64_t> losses;

  uint64_t lost() const;
};

// One GPU of one process.
struct Rank {
  // Its place in RecordedJob::ranks, by which vectors of ranks are indexed. It differs from the global rank if ranks
  // are missing, or two processes claim the same one.
  int index = 0;
  GlobalRank rank = kNoRank;
  std::string rank_source;  // "launcher", "communicators" or "order".
  std::string host;
  std::string gpu_uuid;
  std::string gpu_name;
  size_t part = 0;  // In RecordedJob::capture.
  ProcessFiles files;
  LazyDigest digest;  // Times in its head are ProcessTime.
  std::array<Account, pb::RecordKind_ARRAYSIZE> accounts;
  bool complete = false;                        // Its recording ended in good order, so the accounts are final.
  bool classified_alike = true;                 // Its digest counts the same kernels as communication as the others'.
  absl::flat_hash_map<uint32_t, int> group_of;  // From the process's id for a communicator to RecordedJob::groups.

  const pb::DigestHead& head() const { return digest.head; }
  const pb::Process& process() const { return digest.head.meta().process(); }
  uint64_t lost_records() const {
    uint64_t lost = 0;
    for (const Account& account : accounts) lost += account.lost();
    return lost;
  }
  int64_t span_ns() const { return head().last_end_ns() - head().first_start_ns(); }
  // Whether its times can be held against other ranks'. A loss too small to change them does not prevent that.
  bool comparable() const;
  // The share of its communication that compute overlaps.
  double overlap_ratio() const { return Share(head().hidden_ns(), head().communication_ns()); }
  // For Span::name and KernelTotal::name; mangled.
  const std::string& name(uint32_t id) const;
  // The value of an environment variable; empty if it was not set.
  std::string_view setting(std::string_view variable) const;
};

// An NCCL communicator, or PyTorch's process group, as all its members see it.
struct Group {
  uint64_t hash = 0;
  std::string name;
  std::vector<GlobalRank> members;  // By CommRank; kNoRank where unknown.
  bool size_known = true;           // Otherwise there may be more members.

  int size() const { return members.size(); }
  GlobalRank member(CommRank rank) const { return rank >= 0 && rank < size() ? members[rank] : kNoRank; }
};

struct RecordedJob {
  TimelineOptions options;
  Capture capture;  // The parts of one attempt.
  Capabilities capabilities;
  std::vector<Rank> ranks;  // In order of global rank.
  std::vector<Group> groups;
  int world_size = 1;  // As far as launchers and communicators tell. It counts missing ranks too.

  CommunicationNames communication_names;
  std::vector<std::string> inferred_kernels;    // They count as communication for their behaviour alone.
  std::vector<std::string> miscounted_kernels;  // They communicate, but count as compute for lack of segments.

  // Those below `size` that the capture lacks.
  std::vector<GlobalRank> MissingRanks(int size) const;
};

}  // namespace ndtrace
