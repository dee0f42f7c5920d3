#include "tests/sim/schedule.h"

#include <algorithm>
#include <deque>
#include <set>
#include <tuple>

namespace ndtrace::sim {
namespace {

void AddExchange(std::vector<Action>& actions, int parts) {
  if (parts != 0) actions.push_back({.kind = Action::kExchange, .parts = parts});
}

// GPipe is 1F1B with every forward pass in the filling of the pipeline.
std::vector<Action> PlainSchedule(const Layout& layout, int stage) {
  const int total = layout.microbatches;
  const int filling = layout.schedule == Schedule::kGpipe ? total : std::min(layout.pp - stage - 1, total);
  const int recv_forward = stage > 0 ? Action::kRecvForward : 0;
  const int send_backward = stage > 0 ? Action::kSendBackward : 0;
  const int send_forward = stage < layout.pp - 1 ? Action::kSendForward : 0;
  const int recv_backward = stage < layout.pp - 1 ? Action::kRecvBackward : 0;
  std::vector<Action> actions;
  for (int i = 0; i < total; ++i) {
    if (i <= filling) AddExchange(actions, recv_forward);
    actions.push_back({Action::kForward, i});
    AddExchange(actions, send_forward | (i < filling ? 0 : recv_backward));
    if (i < filling) continue;
    actions.push_back({Action::kBackward, i - filling});
    AddExchange(actions, send_backward | (i + 1 < total ? recv_forward : 0));
  }
  for (int i = total - filling; i < total; ++i) {
    AddExchange(actions, recv_backward);
    actions.push_back({Action::kBackward, i});
    AddExchange(actions, send_backward);
  }
  return actions;
}

// Megatron's: groups of pp microbatches go through each chunk in turn, and the last stage feeds the first.
std::vector<Action> InterleavedSchedule(const Layout& layout, int stage) {
  const int pp = layout.pp;
  const int last_chunk = layout.chunks - 1;
  const int total = layout.microbatches * layout.chunks;
  const int filling = layout.microbatches == pp ? total : std::min((pp - stage - 1) * 2 + last_chunk * pp, total);
  const bool first = stage == 0;
  const bool last = stage == pp - 1;
  const auto turn = [&](int k) { return k / pp % layout.chunks; };
  const auto microbatch = [&](int k) { return k / (pp * layout.chunks) * pp + k % pp; };
  // The stage at the receiving end of the wrap takes each tensor when the other end sends it, pp - 1 passes early.
  const auto wraps = [&](int k) { return k >= 0 && turn(k) != last_chunk; };

  std::vector<Action> actions;
  const auto forward = [&](int k) {
    actions.push_back({Action::kForward, microbatch(k), turn(k)});
    return (!last || wraps(k) ? Action::kSendForward : 0) |
           (k + 1 < total && (!first || wraps(k + 1 - pp)) ? Action::kRecvForward : 0);
  };
  const auto backward = [&](int k) {
    actions.push_back({Action::kBackward, microbatch(k), last_chunk - turn(k)});
    return (!first || wraps(k) ? Action::kSendBackward : 0) |
           (k + 1 < total && (!last || wraps(k + 1 - pp)) ? Action::kRecvBackward : 0);
  };
  const int first_gradient = last ? 0 : Action::kRecvBackward;
  AddExchange(actions, first ? 0 : Action::kRecvForward);
  for (int k = 0; k < filling; ++k) {
    const int parts = forward(k);
    AddExchange(actions, parts | (k + 1 == filling && filling < total ? first_gradient : 0));
  }
  if (filling == total) AddExchange(actions, first_gradient);
  for (int k = 0; k < total; ++k) {
    const int parts = k + filling < total ? forward(k + filling) : 0;
    AddExchange(actions, parts | backward(k));
  }
  return actions;
}

// One stage's passes. Each kind of pass of each chunk takes the microbatches in order.
class PassOrder {
 public:
  explicit PassOrder(const Layout& layout) : layout_(layout), forwards_(layout.chunks), backwards_(layout.chunks) {}

  void Forward(int chunk) { Add({Action::kForward, forwards_[chunk]++, chunk}); }
  void Backward(int chunk) { Add({Action::kBackward, backwards_[chunk]++, chunk}); }
  void ForwardAndBackward(int forward_chunk) {
    Forward(forward_chunk);
    actions_.back().paired = true;
    Backward(1 - forward_chunk);
  }
  void Inputs(int chunk) {
    deferred_.push_back({Action::kWeightGradients, backwards_[chunk], chunk});
    Add({Action::kInputGradients, backwards_[chunk]++, chunk});
  }
  // The oldest half that was put off: of that chunk, or of any.
  void Weights(int chunk = -1) {
    const auto oldest = std::ranges::find_if(deferred_, [&](const Action& a) { return chunk < 0 || a.chunk == chunk; });
    if (oldest == deferred_.end()) return;
    Add(*oldest);
    deferred_.erase(oldest);
  }
  int forwards(int chunk) const { return forwards_[chunk]; }

  std::vector<Action> Finish() && {
    while (!deferred_.empty()) Weights();
    return std::move(actions_);
  }

 private:
  void Add(const Action& action) {
    if (action.microbatch < layout_.microbatches) actions_.push_back(action);
  }

  const Layout& layout_;
  std::vector<int> forwards_;
  std::vector<int> backwards_;
  std::deque<Action> deferred_;
  std::vector<Action> actions_;
};

// Interleaved 1F1B with half the filling, in which stage s puts the weights' halves off by s passes.
std::vector<Action> ZeroBubblePasses(const Layout& layout, int stage) {
  const int total = layout.microbatches * layout.chunks;
  const int filling = std::min((layout.chunks - 1) * layout.pp + layout.pp - 1 - stage, total);
  const auto turn = [&](int k) { return k / layout.pp % layout.chunks; };
  PassOrder order(layout);
  for (int k = 0; k < total + filling; ++k) {
    if (k < total) order.Forward(turn(k));
    if (k >= filling) order.Inputs(layout.chunks - 1 - turn(k - filling));
    if (k >= filling + stage) order.Weights();
  }
  return std::move(order).Finish();
}

std::vector<Action> ZbvPasses(const Layout& layout, int stage) {
  const int to_turn = layout.pp - stage, total = std::max(2 * layout.pp - 1, layout.microbatches);
  PassOrder order(layout);
  const auto both_halves = [&](int chunk) { order.Inputs(chunk), order.Weights(chunk); };
  for (int i = 0; i < 2 * to_turn - 1; ++i) order.Forward(0);
  for (int i = 0; i < stage; ++i) order.Forward(1), order.Forward(0);
  for (int i = 0; i < to_turn; ++i) order.Forward(1), both_halves(1);
  while (order.forwards(1) < total) {
    if (order.forwards(0) < total) order.Forward(0);
    both_halves(0), order.Forward(1), both_halves(1);
  }
  for (int i = 0; i < stage; ++i) order.Inputs(0), order.Inputs(1);
  for (int i = 0; i < to_turn; ++i) both_halves(0);
  for (int i = 0; i < stage; ++i) order.Weights(1);
  return std::move(order).Finish();
}

// Passes that DualPipeV may overlap run one after the other, as they do by default in PyTorch.
std::vector<Action> DualPipeVPasses(const Layout& layout, int stage) {
  const int later = layout.pp - stage - 1, own = stage + 1;
  PassOrder order(layout);
  for (int i = 0; i < 2 * later; ++i) order.Forward(0);
  for (int i = 0; i < own; ++i) order.Forward(0), order.Forward(1);
  for (int i = 0; i < later; ++i) order.Inputs(1), order.Weights(), order.Forward(1);
  for (int i = 0; i < layout.microbatches - 2 * layout.pp + own; ++i) {
    if (i == 0 && later == 0) {
      order.Forward(0), order.Backward(1);
    } else {
      order.ForwardAndBackward(0);
    }
    order.ForwardAndBackward(1);
  }
  for (int i = 0; i < later; ++i) order.Backward(1), order.ForwardAndBackward(1);
  // The second half of these are split.
  for (int i = 0; i < 2 * own; ++i) i < own ? order.Backward(1 - i % 2) : order.Inputs(1 - i % 2);
  for (int i = 0; i < later; ++i) order.Weights(), order.Inputs(0);
  return std::move(order).Finish();
}

// The stage and chunk at a place in the model.
std::pair<int, int> ChunkAt(const Layout& layout, int place) {
  const int chunk = place / layout.pp, along = place % layout.pp;
  return {layout.v_shaped() && chunk == 1 ? layout.pp - 1 - along : along, chunk};
}

// As PyTorch does, it goes round the stages and takes each one's next pass once its input exists. The pass's send and
// the peer's receive are added at that moment, so all stages issue their transfers in one order.
std::vector<Action> WithTransfers(const Layout& layout, int stage, const auto& passes_of) {
  std::vector<std::deque<Action>> passes;
  for (int each = 0; each < layout.pp; ++each) {
    const std::vector<Action> own = passes_of(each);
    passes.emplace_back(own.begin(), own.end());
  }
  const int places = layout.pp * layout.chunks;
  std::set<std::tuple<bool, int, int>> done;  // Whether forward, the place and the microbatch.
  // The place from which a pass takes its input, or to which it gives its result; -1 if there is none.
  const auto neighbour = [&](int owner, const Action& pass, int direction) {
    const int place =
        PlaceOfChunk(layout, owner, pass.chunk) + (pass.kind == Action::kForward ? direction : -direction);
    return pass.kind != Action::kWeightGradients && place < places ? place : -1;
  };
  std::vector<Action> actions;
  const auto transfer = [&](int owner, const Action& pass) {
    const bool forward = pass.kind == Action::kForward;
    done.insert({forward, PlaceOfChunk(layout, owner, pass.chunk), pass.microbatch});
    if (neighbour(owner, pass, 1) < 0) return;
    const auto [peer, peer_chunk] = ChunkAt(layout, neighbour(owner, pass, 1));
    if (owner == stage && peer != stage) {
      const int part = forward ? Action::kSendForward : Action::kSendBackward;
      actions.push_back({Action::kSend, pass.microbatch, pass.chunk, part, peer - owner});
    } else if (peer == stage && owner != stage) {
      const int part = forward ? Action::kRecvForward : Action::kRecvBackward;
      actions.push_back({Action::kRecv, pass.microbatch, peer_chunk, part, owner - peer});
    }
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int each = 0; each < layout.pp; ++each) {
      if (passes[each].empty()) continue;
      const std::vector<Action> next(passes[each].begin(), passes[each].begin() + 1 + passes[each].front().paired);
      const auto has_input = [&](const Action& pass) {
        const int source = neighbour(each, pass, -1);
        return source < 0 || done.contains({pass.kind == Action::kForward, source, pass.microbatch});
      };
      if (!std::ranges::all_of(next, has_input)) continue;
      passes[each].erase(passes[each].begin(), passes[each].begin() + next.size());
      moved = true;
      if (each == stage) actions.insert(actions.end(), next.begin(), next.end());
      for (const Action& pass : next) transfer(each, pass);
    }
  }
  return actions;
}

}  // namespace

std::vector<Action> ScheduleOf(const Layout& layout, int stage) {
  if (!layout.splits_backward()) {
    return layout.chunks > 1 ? InterleavedSchedule(layout, stage) : PlainSchedule(layout, stage);
  }
  const auto passes = layout.schedule == Schedule::kZbv         ? ZbvPasses
                      : layout.schedule == Schedule::kDualPipeV ? DualPipeVPasses
                                                                : ZeroBubblePasses;
  return WithTransfers(layout, stage, [&](int each) { return passes(layout, each); });
}

std::vector<Action> EvaluationSchedule(const Layout& layout, int stage, int microbatches) {
  std::vector<Action> passes;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    for (int chunk = 0; chunk < layout.chunks; ++chunk) passes.push_back({Action::kForward, microbatch, chunk});
  }
  return WithTransfers(layout, stage, [&](int) { return passes; });
}

int PlaceOfChunk(const Layout& layout, int stage, int chunk) {
  return chunk * layout.pp + (layout.v_shaped() && chunk == 1 ? layout.pp - 1 - stage : stage);
}

}  // namespace ndtrace::sim
