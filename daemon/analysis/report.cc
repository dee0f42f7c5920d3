#include "daemon/analysis/report.h"

#include "base/parallel.h"
#include "base/statistics.h"
#include "base/status.h"

namespace ndtrace {

absl::StatusOr<Report> Analyse(const Timeline& timeline) {
  Report report{std::vector<RankReport>(timeline.ranks.size())};
  const auto counts = [&](int step) { return timeline.steps.empty() || step >= 0; };
  NDT_RETURN_IF_ERROR(ParallelFor(timeline.ranks.size(), [&](size_t index) -> absl::Status {
    NDT_ASSIGN_OR_RETURN(const RankTimeline rank, timeline.Load(index));
    const auto add = [&](Phase phase, int64_t ns, int64_t wait_ns) {
      PhaseTotal& total = report.ranks[index].phases[static_cast<int>(phase)];
      total = {total.count + 1, total.total_ns + ns, total.wait_ns + wait_ns};
    };
    for (const Pass& pass : rank.passes) {
      if (counts(pass.step)) add(pass.phase, pass.end_ns - pass.start_ns, 0);
    }
    for (size_t span = 0; span < rank.labels.size(); ++span) {
      const SpanLabel& label = rank.labels[span];
      if (!rank.digest.spans[span].communicates() || !counts(label.step)) continue;
      add(label.phase, rank.digest.spans[span].duration_ns, label.wait_ns);
    }
    return absl::OkStatus();
  }));
  std::vector<int64_t> durations_ns;
  for (const JobStep& step : timeline.steps) {
    if (!step.warm_up) durations_ns.push_back(step.duration_ns);
  }
  report.median_step_ns = Median(durations_ns);
  return report;
}

}  // namespace ndtrace
