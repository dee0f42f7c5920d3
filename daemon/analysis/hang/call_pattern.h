#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/snapshot.pb.h"

namespace ndtrace {

// The sequence of NCCL calls that a process repeats in every step, and where it last deviated from that sequence.
// Positions are indices into its ledger's history.
class CallPattern {
 public:
  CallPattern() = default;
  // The ledger's indices must be in range.
  explicit CallPattern(const pb::LedgerSnapshot& ledger);

  bool known() const { return period_ != 0; }
  // Whether the position lies at the latest deviation, or within this many steps after it.
  bool DeviatesAt(size_t position, size_t steps = 1) const {
    return deviation_ != 0 && position >= deviation_ && position < deviation_ + steps * period_;
  }
  bool FollowedAt(size_t position) const { return known() && !DeviatesAt(position); }
  // Whether the call at the position is of a kind that every step has.
  bool OccursInEveryStep(size_t position) const;

  size_t deviation() const { return deviation_; }
  // The position, one step earlier, of the call that was expected at the deviation.
  size_t expected() const { return deviation_ - period_; }
  // How many calls on one communicator were skipped there, if the pattern went on unchanged after them.
  size_t skipped() const { return skipped_; }
  // Whether it swapped the expected call with a later one, and otherwise never deviated.
  bool swapped() const { return swapped_; }

 private:
  void FindDeviation(const pb::LedgerSnapshot& ledger);
  bool IsSwap() const;

  std::vector<uint32_t> tokens_;
  std::vector<uint32_t> step_;
  size_t period_ = 0;
  size_t deviation_ = 0;  // 0 for none.
  size_t skipped_ = 0;
  bool swapped_ = false;
};

}  // namespace ndtrace
