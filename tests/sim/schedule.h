#pragma once

#include <cstdint>
#include <vector>

#include "tests/sim/config.h"

namespace ndtrace::sim {

// One entry of a stage's schedule for a step.
struct Action {
  enum Kind : uint8_t { kForward, kBackward, kExchange };
  enum Part : uint8_t { kSendForward = 1, kSendBackward = 2, kRecvForward = 4, kRecvBackward = 8 };

  Kind kind;
  int microbatch = -1;
  int chunk = 0;
  int parts = 0;  // Of an exchange; never 0.
};

std::vector<Action> ScheduleOf(const Layout& layout, int stage);

}  // namespace ndtrace::sim
