// Finds gradient reductions that should run beside the backward pass, but make it wait.

#include "base/statistics.h"
#include "daemon/analysis/detectors/detector.h"

namespace ndtrace {
namespace {

// PyTorch then records a timing event before each collective. With one hardware queue, that serialises the streams.
bool RecordsTimingEvents(const Rank& rank) {
  const auto is_on = [&](std::string_view name) {
    return std::ranges::count(std::array<std::string_view, 5>{"1", "y", "Y", "true", "True"}, rank.setting(name)) > 0;
  };
  return is_on("TORCH_NCCL_ENABLE_TIMING") || is_on("NCCL_ENABLE_TIMING");
}

}  // namespace

Detections DetectLostOverlap(const DetectorInput& input) {
  const std::vector<Rank>& ranks = input.timeline.ranks;
  std::vector<int> affected;
  double lost_shares = 0, serialised_ranks = 0, overlapping_ranks = 0;
  bool any_one_queue = false;
  for (int index = 0; index < ranks.size(); ++index) {
    const RankProfile& profile = input.profiles[index];
    overlapping_ranks += profile.overlappable_hidden_ns > kThresholds.some_overlap_share * profile.overlappable_ns;
    const bool one_queue = ranks[index].setting("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
    const bool serialised =
        one_queue && RecordsTimingEvents(ranks[index]) && ranks[index].head().communication_ns() > 0;
    const bool exposed = profile.overlappable_ns >= kThresholds.min_share_of_step * profile.duration_ns &&
                         profile.overlappable_hidden_ns < kThresholds.no_overlap_share * profile.overlappable_ns;
    if (!serialised && !exposed) continue;
    affected.push_back(index);
    serialised_ranks += serialised;
    any_one_queue |= one_queue;
    const double backward_ns = profile.parts[static_cast<int>(Phase::kBackward)].compute;
    lost_shares +=
        Share(std::min(profile.overlappable_ns - profile.overlappable_hidden_ns, backward_ns), profile.duration_ns);
  }
  if (affected.empty()) return {};
  const double whole_job = kThresholds.whole_job_share * ranks.size();
  if (!any_one_queue && overlapping_ranks < whole_job) return {.not_checked = {{"overlap_setting_unknown"}}};

  Finding finding{.kind = "lost_overlap", .saving = lost_shares / static_cast<double>(affected.size())};
  if (affected.size() < whole_job) finding.ranks = {input.timeline, affected};
  if (finding.saving > 0) finding.evidence.push_back({"exposed_reductions", Measurement::kShare, finding.saving});
  if (serialised_ranks > 0) finding.evidence.push_back({"serialised_ranks", Measurement::kCount, serialised_ranks});
  if (serialised_ranks > 0) finding.cause = "timing_events";
  return {{finding}};
}

}  // namespace ndtrace
