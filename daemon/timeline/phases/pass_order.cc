#include "daemon/timeline/phases/pass_order.h"

#include <algorithm>

namespace ndtrace {

std::vector<ScheduledPass> PassOrder(const Layout& layout, int stage, bool backward) {
  const int stages = layout.mesh.size(kPp), microbatches = layout.microbatches, chunks = layout.chunks;
  const bool v_shaped = layout.schedule.v_shaped, breadth_first = layout.schedule.kind == Schedule::kLoopedBfs;
  std::vector<ScheduledPass> order;
  std::vector<int> done(chunks);
  // `turn` counts chunks in the direction of the pass.
  const auto add = [&](int turn, int count) {
    const int chunk = backward ? chunks - 1 - turn : turn;
    const bool ends_at_top = v_shaped ? turn == 0 : !backward && turn == chunks - 1;
    const bool ends_at_bottom = v_shaped ? turn == 1 : backward && turn == chunks - 1;
    const bool sends = !(ends_at_top && stage == stages - 1) && !(ends_at_bottom && stage == 0);
    for (; count > 0 && done[turn] < microbatches; --count, ++done[turn]) {
      // DualPipe splits only its first and last passes. The model's first chunk has no inputs' half.
      const int place = order.size();
      const bool ramp = place < stages - stage - 1 || place >= 2 * microbatches - stages;
      const bool split = backward && (stage > 0 || chunk > 0) &&
                         (layout.schedule.kind == Schedule::kDualPipe ? ramp : layout.schedule.splits_backward());
      order.push_back({backward && breadth_first ? microbatches - 1 - done[turn] : done[turn], chunk, sends, split});
    }
  };
  if (v_shaped) {
    add(0, backward ? stages - stage : 2 * (stages - stage) - 1);
    for (int i = 0; i < stage && !backward; ++i) add(1, 1), add(0, 1);
    add(1, backward ? 1 : stages - stage);
    for (int i = 0; i < microbatches; ++i) add(0, 1), add(1, 1);
    return order;
  }
  // Megatron takes as many at a time as there are stages. PyTorch makes the rounds equal where it can.
  const int rounds = std::max(microbatches / stages, 1);
  const int round = breadth_first ? microbatches : microbatches % rounds == 0 ? microbatches / rounds : stages;
  for (int first = 0; first < microbatches; first += round) {
    for (int turn = 0; turn < chunks; ++turn) add(turn, round);
  }
  return order;
}

}  // namespace ndtrace
