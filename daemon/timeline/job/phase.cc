#include "daemon/timeline/job/phase.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"

namespace ndtrace {
namespace {

constexpr std::array<std::string_view, kPhaseCount> kPhaseNames = {
    "compute",
    "forward-compute",
    "backward-compute",
    "optimizer",
    "forward-send",
    "forward-recv",
    "backward-send",
    "backward-recv",
    "forward-send-backward-recv",
    "backward-send-forward-recv",
    "forward-send-forward-recv",
    "backward-send-backward-recv",
    "forward-backward-send-forward-backward-recv",
    "tp-allreduce",
    "tp-allgather",
    "tp-reducescatter",
    "grads-reduce-scatter",
    "grads-all-reduce",
    "params-all-gather",
    "embedding-grads-all-reduce",
    "barrier",
    "ep-all-to-all",
    "cp-exchange",
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "reduce",
    "send-recv",
    "all-to-all",
    "barrier-or-scalar-all-reduce",
    "unattributed",
};

// In lower case, with dashes between words, and without a number at the end: "Forward_Step 12" is "forward-step".
std::string PlainRangeName(std::string_view name) {
  constexpr size_t kLongestKnownName = 64;
  std::string plain;
  for (const char letter : name.substr(0, std::min(name.find('#'), kLongestKnownName))) {
    if (absl::ascii_isalnum(letter)) {
      plain += absl::ascii_tolower(letter);
    } else if (!plain.empty() && plain.back() != '-') {
      plain += '-';
    }
  }
  plain.erase(plain.find_last_not_of("-0123456789") + 1);
  return plain;
}

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

std::string_view PhaseName(Phase phase) { return kPhaseNames[static_cast<int>(phase)]; }

std::optional<Phase> PhaseOfRange(std::string_view name) {
  const std::string plain = PlainRangeName(name);
  if (IsOneOf(plain, {"forward", "fwd", "forward-pass", "forward-step", "deepspeedengine-forward"})) {
    return Phase::kForward;
  }
  if (IsOneOf(plain, {"backward", "bwd", "backward-pass", "backward-step", "deepspeedengine-backward"})) {
    return Phase::kBackward;
  }
  if (IsOneOf(plain, {"optimizer-step", "optim", "optim-step", "deepspeedengine-step"})) return Phase::kOptimizer;
  for (int phase = static_cast<int>(Phase::kForward); phase <= static_cast<int>(Phase::kCpExchange); ++phase) {
    if (plain == kPhaseNames[phase]) return static_cast<Phase>(phase);
  }
  return std::nullopt;
}

bool IsStepRange(std::string_view name) {
  return IsOneOf(PlainRangeName(name), {"step", "iteration", "iter", "train-step", "training-step", "profilerstep"});
}

std::string_view SourceName(Source source) {
  constexpr std::string_view kNames[] = {"inferred", "observed", "declared"};
  return kNames[static_cast<int>(source)];
}

}  // namespace ndtrace
