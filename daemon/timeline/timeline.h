#pragma once

// A job's timeline: all ranks on one clock, with their operations matched, their mesh, steps and phases.
//
// Only what concerns the whole job is held in memory. Each rank's spans are read and labelled when asked for, so memory
// grows with the number of matched operations, not with that of kernels or ranks' rows.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/clock/clock_map.h"
#include "daemon/digest/digest_file.h"
#include "daemon/store/capabilities.h"
#include "daemon/store/capture.h"
#include "daemon/timeline/mesh.h"
#include "daemon/timeline/phase.h"

namespace ndtrace {

// What became of one kind of record: produced = stored + aged_out + the losses.
struct Account {
  uint64_t produced = 0;
  uint64_t stored = 0;
  uint64_t aged_out = 0;  // Removed on purpose by a rolling recording.
  std::map<std::string, uint64_t> losses;

  uint64_t lost() const;
};

// One GPU of one process. In vectors and as `index`, ranks go by their place in Timeline::ranks.
struct Rank {
  int rank = 0;             // Global. Two processes may claim the same one.
  std::string rank_source;  // "launcher", "communicators" or "order".
  int stage = -1;           // Its coordinate on the pp axis.
  std::string host;
  std::string gpu_uuid;
  std::string gpu_name;
  size_t part = 0;  // In Timeline::capture.
  ProcessFiles files;
  LazyDigest digest;  // Times in its head are on the rank's own clock.
  RankClock clock;
  std::array<Account, pb::RecordKind_ARRAYSIZE> accounts;
  bool complete = false;                        // Its recording ended in good order, so the accounts are final.
  absl::flat_hash_map<uint32_t, int> group_of;  // By the process's id for a communicator.

  const pb::DigestHead& head() const { return digest.head; }
  const pb::Process& process() const { return digest.head.meta().process(); }
  // For Span::name and KernelTotal::name; mangled.
  const std::string& name(uint32_t id) const;
  // Empty if it was not set.
  std::string_view setting(std::string_view variable) const;
};

// A communicator, as all its members see it.
struct Group {
  uint64_t hash = 0;
  std::string name;
  std::vector<int> members;  // Global ranks by communicator rank; -1 where unknown.
  bool size_known = true;    // Otherwise there may be more members.
  Axis axis = kNoAxis;       // What its collectives serve.
  bool embedding = false;    // It joins the first and last stage.

  int size() const { return members.size(); }
  int member(int communicator_rank) const {
    return communicator_rank >= 0 && communicator_rank < size() ? members[communicator_rank] : -1;
  }
};

// A step that was recorded whole.
struct JobStep {
  int64_t start_ns = 0;     // The earliest over the ranks,
  int64_t end_ns = 0;       // the latest,
  int64_t duration_ns = 0;  // and the median.
  bool warm_up = false;
};

// What the ranks of one operation did together.
struct Match {
  enum State : uint8_t {
    kUnmatched,  // No peer's record of it was found, or the peers' records contradict each other.
    kPartial,    // Some ranks are missing, so the wait is a lower bound.
    kWhole,
  };

  int group = -1;
  int peer = -1;  // The global rank of the peer or root.
  State state = kUnmatched;
  uint64_t id = 0;             // Equal on all its ranks, and for a send and its receive. 0 if unmatched.
  int waited_for = -1;         // The index of the last rank that this one needed, which may be itself.
  int64_t all_started_ns = 0;  // When that rank started.
  int64_t lead_ns = 0;         // How long the last rank of all started after the one before it.
  bool needs_last = false;     // Whether this rank needed the last of all.
};

struct SpanLabel {
  Phase phase = Phase::kCompute;
  Source source = Source::kInferred;
  Phase during = Phase::kCompute;  // For communication, the phase of the compute that launched it.
  Axis axis = kNoAxis;
  bool matched = false;  // Whether wait_ns means anything. The rest of the kernel is transfer.
  int step = -1;         // In Timeline::steps.
  int microbatch = -1;
  int waited_for = -1;
  int64_t wait_ns = 0;
  uint32_t first_operation = 0;
  uint32_t operation_count = 0;
};

// One forward, backward or optimizer pass, from its first kernel's start to its last one's end.
struct Pass {
  Phase phase;
  Source source;
  int step;
  int microbatch;
  int64_t start_ns;
  int64_t end_ns;
  uint32_t first_span;
  uint32_t end_span;
};

// A step runs from the end of the one before, if that was recorded, to the end of its last span.
struct RankStep {
  int step;  // In Timeline::steps.
  int64_t start_ns;
  int64_t end_ns;
  uint32_t first_span;
  uint32_t end_span;
};

// An NVTX range, and the GPU work that it launched.
struct ProjectedRange {
  uint32_t range;  // In Digest::ranges.
  int64_t start_ns;
  int64_t end_ns;
  int64_t busy_ns;  // Compute and exposed communication.
};

// One rank on job time: in full, or a stretch of it.
struct RankTimeline {
  Digest digest;                  // Without its head.
  std::vector<SpanLabel> labels;  // By span.
  std::vector<Match> matches;     // By operation.
  std::vector<Pass> passes;
  std::vector<RankStep> steps;
  std::vector<ProjectedRange> ranges;

  std::span<const SpanOperation> OperationsOf(size_t span) const {
    return std::span(digest.operations).subspan(labels[span].first_operation, labels[span].operation_count);
  }
  std::span<const Match> MatchesOf(size_t span) const {
    return std::span(matches).subspan(labels[span].first_operation, labels[span].operation_count);
  }
};

// In bytes a second, as nccl-tests defines them, for a kernel's operations together.
struct Bandwidth {
  double algorithm = 0;
  double bus = 0;
};

struct TimelineOptions {
  std::string mesh;  // Empty: infer it.
  bool ignore_ranges = false;
  std::optional<uint32_t> attempt;  // By default the last.
  bool correct_clocks = true;
  size_t stretch_spans = size_t{1} << 16;  // In how many of a rank's spans at a time steps are looked for.
};

class MatchTable;
struct StepBounds;

struct Timeline {
  // Fails if the capture holds no rank, or the declared mesh contradicts it.
  static absl::StatusOr<Timeline> Build(Capture capture, const TimelineOptions& options);
  static absl::StatusOr<Timeline> Open(const std::filesystem::path& folder, const TimelineOptions& options);

  // Thread-safe.
  absl::StatusOr<RankTimeline> Load(size_t index) const;
  // The same in bounded memory, as stretches of whole steps. A range may be in several, with the work that each has.
  absl::Status ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit) const;

  // Nothing for a kernel that is not matched on all its ranks.
  std::optional<Bandwidth> BandwidthOf(const RankTimeline& rank, size_t span) const;

  TimelineOptions options;
  Capture capture;
  Capabilities capabilities;
  std::vector<Rank> ranks;  // By global rank.
  std::vector<Group> groups;
  Mesh mesh;  // Its world_size counts missing ranks too.
  std::vector<int> missing_ranks;

  std::vector<JobStep> steps;
  std::string step_source;  // "ranges", "optimizer", "period" or "none".
  int microbatches = 0;     // 0 if unknown.
  int chunks = 1;           // Model chunks on each rank of an interleaved pipeline.

  // Matched operations in which a rank finished before the last had started, by more than the clocks' bounds.
  uint64_t impossible_operations = 0;
  uint64_t matched_operations = 0;
  std::vector<std::string> warnings;

  std::shared_ptr<const MatchTable> match_table;
  std::shared_ptr<const std::vector<StepBounds>> step_bounds;  // By rank.
};

}  // namespace ndtrace
