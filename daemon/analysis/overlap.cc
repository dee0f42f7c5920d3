#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/text.h"
#include "daemon/analysis/finding.h"

namespace ndtrace {
namespace {

constexpr double kNoOverlap = 0.02;
constexpr double kSomeOverlap = 0.3;
constexpr double kSmallestOverlapCost = 0.01;

// PyTorch then records a timing event before each collective, which makes the one hardware queue run in turn.
bool TimingEventsSerialise(const Rank& rank) {
  const auto is_on = [&](std::string_view name) {
    return std::ranges::count(std::array<std::string_view, 5>{"1", "y", "Y", "true", "True"}, rank.setting(name)) > 0;
  };
  return (is_on("TORCH_NCCL_ENABLE_TIMING") || is_on("NCCL_ENABLE_TIMING")) &&
         rank.setting("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
}

}  // namespace

void FindLostOverlap(Inquiry& inquiry) {
  const std::vector<Rank>& ranks = inquiry.timeline.ranks;
  std::vector<int> affected;
  double lost_ns = 0;
  bool by_settings = false, one_queue = false;
  for (int index = 0; index < ranks.size(); ++index) {
    const RankProfile& profile = inquiry.profiles[index];
    const bool set = TimingEventsSerialise(ranks[index]) && ranks[index].head().communication_ns() > 0;
    const bool seen = profile.overlappable_ns >= kSmallestOverlapCost * profile.duration_ns &&
                      profile.overlappable_hidden_ns < kNoOverlap * profile.overlappable_ns;
    if (!set && !seen) continue;
    affected.push_back(index);
    by_settings |= set;
    one_queue |= ranks[index].setting("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
    const double backward_ns = profile.parts[static_cast<int>(Phase::kBackward)].compute;
    lost_ns +=
        Share(std::min(profile.overlappable_ns - profile.overlappable_hidden_ns, backward_ns), profile.duration_ns);
  }
  if (affected.empty()) return;
  // Stages differ in what they have to overlap, so most of the job stands for all of it.
  const bool everywhere = 2 * affected.size() >= ranks.size();
  const auto overlaps = [](const RankProfile& rank) {
    return rank.overlappable_hidden_ns > kSomeOverlap * rank.overlappable_ns;
  };
  const bool others_overlap = 2 * std::ranges::count_if(inquiry.profiles, overlaps) >= ranks.size();
  if (!one_queue && !others_overlap) {
    inquiry.caveats.emplace_back(
        "Backward work waits for each gradient reduction. Whether the job is set to overlap them cannot be told.");
    return;
  }
  Finding finding{.kind = "lost_overlap", .saving = lost_ns / static_cast<double>(affected.size())};
  if (!everywhere) finding.ranks = inquiry.GlobalRanks(affected);
  finding.summary = "communication does not run beside compute" + (everywhere ? "" : " on " + inquiry.Name(affected));
  if (finding.saving > 0) {
    finding.evidence.emplace_back(
        "gradient reductions have their own stream, yet backward kernels that were already launched wait for them");
  }
  finding.evidence.emplace_back(
      by_settings ? "TORCH_NCCL_ENABLE_TIMING=1 with CUDA_DEVICE_MAX_CONNECTIONS=1 makes streams take turns; unset one"
                  : "look for timing events under CUDA_DEVICE_MAX_CONNECTIONS=1, or an early wait() on a collective");
  inquiry.findings.push_back(std::move(finding));
}

}  // namespace ndtrace
