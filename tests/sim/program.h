#pragma once

// What a rank's host does, in order. All ranks of a stage run one program.

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/timeline/job/phase.h"
#include "proto/records.pb.h"
#include "tests/sim/config.h"
#include "tests/sim/grid.h"

namespace ndtrace::sim {

struct Instruction {
  enum Kind : uint8_t {
    kKernels,
    kCopy,
    kCollective,
    kTransfers,  // Sends and receives in one kernel.
    kHostWait,   // For `after`. One with work_ns concerns only a slow host, which then pauses in proportion to that.
    kBeginStep,  // The host fetches a batch.
    kPushRange,
    kPopRange,
  };
  // Which kernel names a run of kernels takes in turn.
  enum Flavour : uint8_t { kAttention, kMlp, kAttentionGrad, kMlpGrad, kElementwise, kFill, kNorm, kAdam, kLookup };
  enum Copy : uint8_t { kUnnamed, kToHost, kToDevice };
  enum Gradients : uint8_t { kAll, kInputs, kWeights };
  enum Interlude : uint8_t { kInStep, kEvaluation, kCheckpoint };
  struct Transfer {
    bool sends;
    int steps;  // From this rank to the peer, along `axis`.
  };

  Kind kind = kKernels;
  Phase phase = Phase::kCompute;
  Axis axis = kNoAxis;
  int step = -1;  // -1 during start-up. An interlude has that of the step before it.
  Interlude interlude = kInStep;
  int microbatch = -1;
  int chunk = 0;
  Gradients gradients = kAll;
  int only_rank = -1;  // If not -1, all other ranks pass over it.
  int graph = -1;      // If a graph's replay runs it, the replay's first instruction.
  bool autograd = false;
  int stream = 0;
  std::vector<int> after;  // Earlier instructions that must end first, by the order of a stream or by an event.

  int kernels = 0;  // Activities that it launches.
  int64_t work_ns = 0;
  Flavour flavour = kElementwise;
  Copy copy = kUnnamed;
  int64_t pause_ns = 0;  // How long the host works by itself after a wait.

  Role role = kWorldGroup;
  pb::Function function = pb::FUNCTION_UNKNOWN;  // An all-to-all is recorded as sends and receives.
  uint64_t bytes = 0;
  uint8_t element_bytes = 2;
  std::vector<Transfer> transfers;
  bool to_next_only = false;  // An all-to-all that is empty but for what goes to the next member.

  std::string range;

  bool communicates() const { return kind == kCollective || kind == kTransfers; }
};

std::vector<Instruction> BuildProgram(const Config& config, int stage);

// Whether a server's step is the first of a request.
bool IsPrefill(const Config& config, int step);

}  // namespace ndtrace::sim
