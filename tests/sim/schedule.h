#pragma once

#include <cstdint>
#include <vector>

#include "tests/sim/config.h"

namespace ndtrace::sim {

// One entry of a stage's schedule for a step.
struct Action {
  enum Kind : uint8_t {
    kForward,
    kBackward,
    kExchange,  // Megatron's: the next pass waits for it.
    kInputGradients,
    kWeightGradients,
    kSend,  // PyTorch's: nothing waits for a send, and only the pass that needs its tensor waits for a receive.
    kRecv,
  };
  enum Part : uint8_t { kSendForward = 1, kSendBackward = 2, kRecvForward = 4, kRecvBackward = 8 };

  Kind kind;
  int microbatch = -1;
  int chunk = 0;
  int parts = 0;        // Of an exchange, a send or a receive; never 0.
  int steps = 0;        // From this stage to the peer of a send or receive.
  bool paired = false;  // With the next pass: both inputs come before the two, and both results are sent after them.
};

std::vector<Action> ScheduleOf(const Layout& layout, int stage);

// Forward passes alone, one microbatch after the other.
std::vector<Action> EvaluationSchedule(const Layout& layout, int stage, int microbatches);

// A chunk's place in the model, counted from the one that takes the batch.
int PlaceOfChunk(const Layout& layout, int stage, int chunk);

}  // namespace ndtrace::sim
