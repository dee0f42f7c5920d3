#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/snapshot.pb.h"

namespace ndtrace {

// What a process did step after step, and where it last left that. Positions are indices into its ledger's history.
class Routine {
 public:
  Routine() = default;
  // The ledger's indices must be in range.
  explicit Routine(const pb::LedgerSnapshot& ledger);

  bool known() const { return period_ != 0; }
  // Whether the position lies within this many steps from the latest departure on.
  bool Left(size_t position, size_t steps = 1) const {
    return departure_ != 0 && position >= departure_ && position < departure_ + steps * period_;
  }
  bool Keeps(size_t position) const { return known() && !Left(position); }
  // Whether every step has an operation like the one there.
  bool IsUsual(size_t position) const;

  size_t departure() const { return departure_; }
  // The position, one step earlier, of what was due at the departure.
  size_t due() const { return departure_ - period_; }
  // How many operations on one communicator were left out there, if the routine went on unchanged after them.
  size_t skipped() const { return skipped_; }
  // Whether it exchanged that operation with a later one, and otherwise never left its routine.
  bool swapped() const { return swapped_; }

 private:
  void FindDeparture(const pb::LedgerSnapshot& ledger);
  bool IsExchange() const;

  std::vector<uint32_t> tokens_;
  std::vector<uint32_t> step_;
  size_t period_ = 0;
  size_t departure_ = 0;  // 0 for none.
  size_t skipped_ = 0;
  bool swapped_ = false;
};

}  // namespace ndtrace
