#pragma once

// What a job's NCCL operations repeat from step to step, also where the sizes or the number of some of them vary, as
// with ragged batches or routed tokens.

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/digest/period.h"

namespace ndtrace {

// An operation's OperationToken, with its size and without.
struct OperationTokens {
  uint32_t sized = 0;
  uint32_t unsized = 0;

  static OperationTokens Of(uint32_t communicator, int function, int32_t peer, uint64_t bytes) {
    return {OperationToken(communicator, function, peer, bytes), OperationToken(communicator, function, peer, 0)};
  }
};

class OperationPattern {
 public:
  // An exact repetition if there is one. Otherwise, operations that do not come regularly with the same size are
  // matched without their sizes, or passed over. Empty if that leaves nothing but one operation of varying size.
  static OperationPattern Find(std::span<const OperationTokens> operations);

  // The operations in a step, or their usual number if it varies. 0 if nothing repeats.
  size_t period() const { return period_; }
  bool IsRotationOf(const OperationPattern& other) const;
  size_t bytes() const;

  // The index of each whole repetition's last operation.
  std::vector<size_t> FindEnds(std::span<const OperationTokens> operations) const;
  // The same for a stream: whether `operation` ends a repetition. `matched` is the stream's state, and starts at 0.
  bool EndsRepetition(OperationTokens operation, size_t& matched) const;

 private:
  // What becomes of an operation whose sized token is not in the pattern.
  enum class Irregular : uint8_t { kBreaksPattern, kLosesSize, kIsPassedOver };

  static OperationPattern FindAmong(std::span<const OperationTokens> operations, std::span<const uint32_t> gaps,
                                    uint32_t longest_gap, Irregular irregular);
  // Both were found among that many operations.
  bool IsBetterThan(const OperationPattern& other, size_t operations) const;

  RepeatingPattern pattern_;
  Irregular irregular_ = Irregular::kBreaksPattern;
  std::vector<uint32_t> distinct_;  // The pattern's tokens, sorted. Empty with kBreaksPattern.
  size_t period_ = 0;
  // Of the operations that it was found in: how many lie in its repetitions, and in the longest run of those.
  size_t covered_ = 0;
  size_t unbroken_ = 0;
};

}  // namespace ndtrace
