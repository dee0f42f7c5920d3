#pragma once

// The order in which a schedule takes microbatches through a rank's chunks, as PyTorch and Megatron define it.

#include <vector>

#include "daemon/timeline/mesh/layout.h"

namespace ndtrace {

struct ScheduledPass {
  int microbatch = -1;
  int chunk = 0;
  bool sends = true;   // Otherwise its result stays on the rank: it is the model's first or last, or turns the V.
  bool split = false;  // A backward pass that leaves its weights' gradients for later.
};

// A stage's forward or backward passes in one step. Empty if the microbatches are unknown.
std::vector<ScheduledPass> PassOrder(const Layout& layout, int stage, bool backward);

}  // namespace ndtrace
