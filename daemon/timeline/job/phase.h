#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ndtrace {

enum class Phase : uint8_t {
  kCompute,  // Neither forward nor backward, as far as can be told.
  kForward,
  kBackward,
  kOptimizer,

  kForwardSend,
  kForwardRecv,
  kBackwardSend,
  kBackwardRecv,
  kForwardSendBackwardRecv,
  kBackwardSendForwardRecv,
  kForwardSendForwardRecv,
  kBackwardSendBackwardRecv,
  kForwardBackwardSendRecv,  // Any other mixture.
  kTpAllReduce,
  kTpAllGather,
  kTpReduceScatter,
  kGradsReduceScatter,
  kGradsAllReduce,
  kParamsAllGather,
  kEmbeddingGradsAllReduce,
  kBarrier,
  kEpAllToAll,
  kCpExchange,

  // The operation is known, but not its part in training.
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kSendRecv,
  kAllToAll,
  kBarrierOrScalar,
  kUnattributed,  // A communication kernel whose operation is unknown.
};
inline constexpr int kPhaseCount = static_cast<int>(Phase::kUnattributed) + 1;

constexpr bool IsComputePhase(Phase phase) { return phase <= Phase::kOptimizer; }
constexpr bool IsPipelinePhase(Phase phase) {
  return phase >= Phase::kForwardSend && phase <= Phase::kForwardBackwardSendRecv;
}

std::string_view PhaseName(Phase phase);

// What an NVTX range's name declares: one of the names above, or a common word for forward, backward or optimizer.
std::optional<Phase> PhaseOfRange(std::string_view name);
bool IsStepRange(std::string_view name);

// Where a label came from: the job or the user said so, it was read from NCCL or a thread's name, or it was reasoned.
enum class Source : uint8_t { kInferred, kObserved, kDeclared };
std::string_view SourceName(Source source);

}  // namespace ndtrace
