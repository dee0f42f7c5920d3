#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ndtrace {

struct Schedule {
  enum Kind : uint8_t { kUnknown, kGpipe, k1F1B, kInterleaved, kLoopedBfs, kZeroBubble, kDualPipe };

  Kind kind = kUnknown;
  // The second chunks lie on the ranks in reverse order, so the first rank also has the loss. Otherwise chunks loop.
  bool v_shaped = false;
  int tensors_per_transfer = 1;

  // Whether backward passes may come in two halves: the inputs' gradients, and later the weights'.
  bool splits_backward() const { return kind == kZeroBubble || kind == kDualPipe; }
  // Empty if unknown.
  std::string_view name() const {
    return std::array{"", "gpipe", "1f1b", "interleaved", "looped-bfs", "zero-bubble", "dualpipe"}[kind];
  }
};

}  // namespace ndtrace
