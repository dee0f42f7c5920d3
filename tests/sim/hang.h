#pragma once

// Simulated hangs: a job's programs are run again, with faults and without times, until nothing can move.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "proto/records.h"
#include "proto/snapshot.pb.h"
#include "tests/sim/job.h"

namespace ndtrace::sim {

struct HangFault {
  enum Kind : uint8_t {
    kSleep,        // The host goes no further than the instruction,
    kStop,         // and is stopped there,
    kKill,         // or dies.
    kSkip,         // It leaves that collective out,
    kOtherSize,    // gives it another size,
    kSwap,         // or exchanges it with the next one on another communicator.
    kStuckKernel,  // The instruction never ends.
    kKinds,
  };

  Kind kind = kSleep;
  int rank = 0;
  size_t instruction = 0;
};

// One in that step, if the rank has a suitable instruction there.
std::optional<HangFault> RandomHangFault(const Job& job, HangFault::Kind kind, int step, uint64_t seed);

struct HungRank {
  std::vector<Operation> enqueued;
  pb::ProcessSnapshot::State state = pb::ProcessSnapshot::RUNNING;
  pb::GpuSnapshot gpu;  // Its operation is an index into `enqueued`.
  bool erred = false;   // Its host has come to its fault.
  // It holds others up by that fault. One whose GPU still waits for another rank before it does not, or not yet.
  bool root = false;
};

// Nothing if the job comes to its end all the same.
std::optional<std::vector<HungRank>> RunUntilHung(const Job& job, std::span<const HangFault> faults);

}  // namespace ndtrace::sim
