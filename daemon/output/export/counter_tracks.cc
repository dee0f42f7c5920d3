#include "daemon/output/export/counter_tracks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/timeline/rank_counters.h"

namespace ndtrace {
namespace {

std::string CounterTrackName(const RankCounter& counter) {
  std::string name = counter.key.name;
  if (counter.cumulative && name.ends_with("_ns")) {
    name.replace(name.size() - 2, 2, "percent");
  } else if (counter.cumulative) {
    name += "_per_s";
  }
  if (counter.key.thread != 0) absl::StrAppend(&name, " ", counter.key.thread);
  if (!counter.key.port.empty()) absl::StrAppend(&name, " ", counter.key.port);
  return Printable(name);
}

// Each point's value holds until the next. The first is that which holds at `from`.
std::vector<CounterPoint> PointsBetween(const RankCounter& counter, JobTime from, JobTime to) {
  const std::vector<RankCounter::Sample>& samples = counter.samples;
  const double scale = counter.key.name.ends_with("_ns") ? 100 : kSecond;
  std::vector<CounterPoint> points;
  for (size_t i = 0; i + counter.cumulative < samples.size() && samples[i].time <= to; ++i) {
    auto value = static_cast<double>(samples[i].value);
    if (counter.cumulative) {
      if (samples[i + 1].time <= from) continue;
      value = scale * Share(std::max(static_cast<double>(samples[i + 1].value) - value, 0.0),
                            static_cast<double>(samples[i + 1].time) - static_cast<double>(samples[i].time));
    }
    if (samples[i].time <= from) points.clear();
    if (points.empty() || points.back().value != value) points.push_back({std::max(samples[i].time, from), value});
  }
  if (counter.cumulative && points.size() == 1 && points[0].value == 0) points.clear();
  return points;
}

}  // namespace

void WriteCounterTracks(const ExportContext& context, const Rank& rank, TrackWriter::TrackGroup& group) {
  const Scope& scope = context.scope;
  if (!scope.host || rank.head().last_end_ns() == 0) return;
  const RankClock& to_job = context.timeline.ClockOf(rank);
  JobTime from = to_job(ProcessTime{rank.head().first_start_ns()}), to = to_job(ProcessTime{rank.head().last_end_ns()});
  if (!scope.steps.empty()) {
    for (const RankStep& step : context.timeline.StepsOfRank(rank.index)) {
      if (step.step == scope.steps.front()) from = step.start_ns;
      if (step.step == scope.steps.back()) to = step.end_ns;
    }
  }
  to = std::min(to, scope.until_ns.value_or(to));
  // The report says so if they are damaged.
  for (const RankCounter& counter : ReadCountersOfRank(context.timeline, rank).value_or(std::vector<RankCounter>()))
    context.writer.AddCounter(group, CounterTrackName(counter), PointsBetween(counter, from, to));
}

}  // namespace ndtrace
