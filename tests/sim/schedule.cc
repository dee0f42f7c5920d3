#include "tests/sim/schedule.h"

#include <algorithm>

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

}  // namespace

std::vector<Action> ScheduleOf(const Layout& layout, int stage) {
  return layout.schedule == Schedule::kInterleaved ? InterleavedSchedule(layout, stage) : PlainSchedule(layout, stage);
}

}  // namespace ndtrace::sim
