#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "base/times.h"
#include "daemon/digest/step_counter.h"
#include "daemon/store/definitions.h"
#include "proto/history.pb.h"

namespace ndtrace {

// A pause between two operations counts from this share of a step. So does a rank's wait for another.
inline constexpr double kLeastPauseShare = 0.1;

// The long pauses in a process's ledger during its latest steps, from which a straggler is inferred. Its memory is
// bounded. Not thread-safe.
class EnqueuePauses {
 public:
  // `progress` includes the operation.
  void Add(const Operation& operation, const StepProgress& progress);

  // Covers whole steps only, and leaves out the place.
  pb::RankEnqueues Describe(const Definitions& definitions, ProcessTime now) const;
  // An upper estimate of its memory on the heap.
  size_t bytes() const;

 private:
  struct Count {
    uint32_t communicator = 0;
    uint8_t function = 0;
    uint64_t count = 0;
  };
  struct Pause {
    uint64_t step = 0;
    int64_t end_ns = 0;
    int64_t length_ns = 0;
    std::vector<Count> counts;
  };

  void CountCollective(const Operation& operation);
  void NoteStep(const StepProgress& progress);
  void DropOldestStep();

  std::vector<Count> counts_;              // Of the channels that were used last, the latest first.
  std::map<uint32_t, uint64_t> partners_;  // By communicator: a bit for each peer of a send or receive.
  std::deque<Pause> pauses_;
  std::deque<int64_t> steps_ns_;  // The whole steps that pauses_ covers. A step under way follows them.
  uint64_t first_step_ = 0;       // Pause::step of the first of those.
  int64_t step_ns_ = 0;           // Their median.
  int64_t shortest_step_ns_ = 0;  // A step that takes less is joined to the next.
  StepProgress progress_;
  int64_t last_operation_ns_ = 0;
  bool unnumbered_ = false;
};

}  // namespace ndtrace
