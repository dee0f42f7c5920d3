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
  enum Flavour : uint8_t { kAttention, kMlp, kAttentionGrad, kMlpGrad, kElementwise, kFill, kNorm, kAdam };
  struct Transfer {
    bool sends;
    int steps;  // From this rank to the peer, along `axis`.
  };

  Kind kind = kKernels;
  Phase phase = Phase::kCompute;
  Axis axis = kNoAxis;
  int step = -1;  // -1 during start-up.
  int microbatch = -1;
  bool autograd = false;
  int stream = 0;
  std::vector<int> after;  // Earlier instructions that must end first, by the order of a stream or by an event.

  int kernels = 0;  // Activities that it launches.
  int64_t work_ns = 0;
  Flavour flavour = kElementwise;

  Role role = kWorldGroup;
  pb::Function function = pb::FUNCTION_UNKNOWN;  // An all-to-all is recorded as sends and receives.
  uint64_t bytes = 0;
  uint8_t element_bytes = 2;
  std::vector<Transfer> transfers;

  std::string range;

  bool communicates() const { return kind == kCollective || kind == kTransfers; }
};

std::vector<Instruction> BuildProgram(const Config& config, int stage);

}  // namespace ndtrace::sim
