#pragma once

// One rank's spans on job time, labelled with their phases, steps and waits.

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/times.h"
#include "daemon/digest/digest.h"
#include "daemon/timeline/job/phase.h"
#include "daemon/timeline/matching/match_table.h"
#include "daemon/timeline/mesh/mesh.h"

namespace ndtrace {

struct SpanLabel {
  Phase phase = Phase::kCompute;
  Source source = Source::kInferred;
  Phase during = Phase::kCompute;  // For communication, the phase of the compute that launched it.
  Axis axis = kNoAxis;
  bool matched = false;  // Whether wait_ns means anything. The rest of the kernel is transfer.
  int step = -1;         // In JobSteps::steps.
  int microbatch = -1;
  int chunk = 0;
  int waited_for = -1;     // As Match::waited_for, over all its operations.
  int last_to_start = -1;  // Of the operation that it waited for. A broadcast may end before that rank starts.
  int64_t wait_ns = 0;
  uint32_t first_operation = 0;
  uint32_t operation_count = 0;
};

// One forward, backward or optimizer pass, from its first kernel's start to its last one's end.
struct Pass {
  // Which gradients a backward pass computes. Zero-bubble schedules run the two halves apart.
  enum Gradients : uint8_t { kAll, kInputs, kWeights };

  Phase phase;
  Source source;
  int step;
  int microbatch;
  JobTime start_ns;
  JobTime end_ns;
  uint32_t first_span;
  uint32_t end_span;  // Under DualPipe, spans of another pass may lie between these two.
  int chunk = 0;
  Gradients gradients = kAll;
};

inline std::string_view GradientsName(Pass::Gradients gradients) {
  return std::array{"all", "inputs", "weights"}[gradients];
}

// A step runs from the end of the one before, if that was recorded, to the end of its last span.
struct RankStep {
  int step;  // In JobSteps::steps.
  JobTime start_ns;
  JobTime end_ns;
  uint32_t first_span;
  uint32_t end_span;
};

// An NVTX range, and the GPU work that it launched.
struct ProjectedRange {
  uint32_t range;  // In Digest::ranges.
  JobTime start_ns;
  JobTime end_ns;
  int64_t busy_ns;  // Compute and exposed communication.
};

// One rank on job time: in full, or a stretch of it.
struct RankTimeline {
  Digest digest;                  // Without its head.
  size_t first_span = 0;          // The number in the whole digest of this one's first.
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
  // Of a communication span's mean kernel.
  double TransferNs(size_t span) const {
    return Share(digest.spans[span].duration_ns - labels[span].wait_ns, digest.spans[span].count());
  }
  bool MatchedOnAllRanks(size_t span) const {
    return std::ranges::all_of(MatchesOf(span), [](const Match& match) { return match.state == Match::kWhole; });
  }
};

}  // namespace ndtrace
