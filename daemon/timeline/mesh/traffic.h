#pragma once

// How each rank uses its communicators in a step: the evidence for the mesh. Only large operations count.

#include <cstdint>
#include <map>
#include <span>

#include "daemon/timeline/job/declarations.h"
#include "daemon/timeline/job/job.h"
#include "daemon/timeline/steps/rank_steps.h"

namespace ndtrace {

// Counts are for one step, on average.
struct GroupTraffic {
  // All-reduces, reduce-scatters and reduces that are certainly part of a forward pass, and the others.
  double forward_reductions = 0;
  double backward_reductions = 0;
  // The same where backward work cannot be told, by whether they interrupt the whole step's compute or only some.
  double spread_reductions = 0;
  double bunched_reductions = 0;
  double unclear_reductions = 0;
  double forward_gathers = 0;
  double backward_gathers = 0;
  double all_to_alls = 0;
  double uneven_all_to_alls = 0;     // Those that give peers different amounts.
  double padded_all_to_alls = 0;     // Those of one size with compute between them, as with experts of fixed capacity.
  double attention_all_to_alls = 0;  // Three in a row alternate with one: queries, keys and values, then the output.
  // Other sends and receives. A pipeline's come alone or only between passes; a ring's come together and within them.
  double stage_transfers = 0;
  double exchanges = 0;
  double unclear_exchanges = 0;

  GroupTraffic& operator+=(const GroupTraffic& other);
};

struct PeerTraffic {
  double sends = 0;
  double send_batches = 0;  // Sends with no compute between them count once.
};

// A send, a receive, or the forward or backward work between such.
struct PipelineEvent {
  enum Kind : uint8_t { kForward, kBackward, kSend, kReceive };

  Kind kind;
  int group = -1;
  GlobalRank peer = kNoRank;
  JobTime start_ns{};
  int64_t busy_ns = 0;
};

struct RankTraffic {
  std::map<int, GroupTraffic> groups;
  std::map<std::pair<int, GlobalRank>, PeerTraffic> peers;  // By group and peer, which may be kNoRank.
  std::map<int, bool> sends_first;       // By group: whether a step's first transfer on it is a send.
  std::vector<PipelineEvent> last_step;  // Empty if it has no send.
  uint64_t communication_kernels = 0;
  uint64_t unattributed_kernels = 0;
  int backward_passes = 0;  // In the usual step.
  bool has_steps = false;
  // Otherwise this is the traffic of a repetition, which may be a mere microbatch or layer, or of part of a step.
  bool whole_steps = false;
  bool unexplained_transfers = false;  // The scheduling thread launched sends or receives with no known operation.
};

RankTraffic MeasureTraffic(const RecordedJob& job, const Rank& rank, const Digest& digest,
                           std::span<const Declaration> declarations, const StepBounds& bounds);

// Whether a kernel with no known operation sends or receives, as its name tells.
bool IsUnexplainedTransfer(const Rank& rank, const Span& span, std::span<const SpanOperation> operations);

// Whether one kernel's operations send to every rank of their communicator. Ring attention calls an all-to-all to pass
// a tensor to one neighbour, with nothing for the others; that is none.
bool IsAllToAll(std::span<const SpanOperation> operations, const Group& group, GlobalRank own_rank);

}  // namespace ndtrace
