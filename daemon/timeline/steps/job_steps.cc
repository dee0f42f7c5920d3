#include "daemon/timeline/steps/job_steps.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Leading steps that take this much longer than the later ones are warm-up: compiling, tuning, connecting.
constexpr double kWarmUpFactor = 1.2;
constexpr size_t kMostWarmUpSteps = 5;

int64_t MiddleOf(const StepBounds::Step& step) { return step.start_ns + (step.end_ns - step.start_ns) / 2; }

// What to add to the numbers of `own` steps to get those of the steps of `reference` at the same time.
int ShiftByTime(const StepBounds& own, const StepBounds& reference) {
  const int place = own.steps.size() / 2;
  const int64_t middle_ns = MiddleOf(own.steps[place]);
  const auto nearest = std::ranges::min_element(
      reference.steps, {}, [&](const StepBounds::Step& step) { return std::abs(MiddleOf(step) - middle_ns); });
  return static_cast<int>(nearest - reference.steps.begin()) - place;
}

// Ranks that share operations agree through those, whatever their clocks say. The rest go by time.
std::vector<int> FindShifts(std::span<const SharedStepCounts> shared_steps, std::span<const StepBounds> bounds) {
  struct Link {
    int other;
    int shift;
  };
  std::vector<std::vector<Link>> links(shared_steps.size());
  for (int rank = 0; rank < shared_steps.size(); ++rank) {
    std::map<int, std::pair<uint32_t, int>> best;
    for (const auto& [choice, count] : shared_steps[rank]) {
      best[choice.first] = std::max(best[choice.first], {count, choice.second});
    }
    for (const auto& [other, winner] : best) {
      links[other].push_back({rank, winner.second});
      links[rank].push_back({other, -winner.second});
    }
  }
  std::vector<int> shifts(shared_steps.size());
  std::vector<bool> reached(shared_steps.size());
  const StepBounds* reference = nullptr;
  for (int first = 0; first < shared_steps.size(); ++first) {
    if (reached[first] || bounds[first].steps.empty()) continue;
    if (reference == nullptr) reference = &bounds[first];
    shifts[first] = ShiftByTime(bounds[first], *reference);
    reached[first] = true;
    std::vector<int> queue = {first};
    for (size_t next = 0; next < queue.size(); ++next) {
      for (const Link& link : links[queue[next]]) {
        if (reached[link.other]) continue;
        reached[link.other] = true;
        shifts[link.other] = shifts[queue[next]] + link.shift;
        queue.push_back(link.other);
      }
    }
  }
  return shifts;
}

void MarkWarmUp(std::vector<JobStep>& steps) {
  std::vector<int64_t> later_ns;
  for (size_t i = steps.size() / 2; i < steps.size(); ++i) later_ns.push_back(steps[i].duration_ns);
  const double limit_ns = kWarmUpFactor * static_cast<double>(Median(later_ns));
  for (size_t i = 0; i < std::min(kMostWarmUpSteps, steps.size() / 2); ++i) {
    if (static_cast<double>(steps[i].duration_ns) <= limit_ns) break;
    steps[i].warm_up = true;
  }
}

}  // namespace

WithWarnings<JobSteps> AlignSteps(const RecordedJob& job, std::vector<StepBounds> bounds,
                                  std::span<const SharedStepCounts> shared_steps) {
  JobSteps aligned{.step_shifts = FindShifts(shared_steps, bounds)};
  std::vector<int>& shifts = aligned.step_shifts;
  std::vector<std::string> warnings;
  std::vector<int> counts;
  std::vector<GlobalRank> few;
  for (const StepBounds& each : bounds) {
    if (!each.steps.empty()) counts.push_back(each.steps.size());
  }
  if (counts.empty()) return {{.step_bounds = std::move(bounds), .step_shifts = shifts}};

  // The job's steps are those that all ranks have, but a rank that lost most of its recording is not counted.
  const int usual = Median(counts);
  int first = std::numeric_limits<int>::min(), end = std::numeric_limits<int>::max();
  for (size_t rank = 0; rank < bounds.size(); ++rank) {
    const int count = bounds[rank].steps.size();
    if (2 * count < usual) {
      few.push_back(job.ranks[rank].rank);
      continue;
    }
    first = std::max(first, shifts[rank]);
    end = std::min(end, shifts[rank] + count);
    aligned.step_source = bounds[rank].source;
  }
  if (!few.empty()) warnings.push_back("Few or no whole steps were found on " + NameRanks(few) + ".");
  const pb::Manifest& manifest = job.capture.parts.front().manifest;
  // The host that began last has the fewest left to skip, and the steps that all ranks have begin with its own.
  uint32_t skip_steps = manifest.skip_steps();
  for (const Part& part : job.capture.parts) skip_steps = std::min(skip_steps, part.manifest.skip_steps());
  first += std::min<int64_t>(skip_steps, std::max(end - first, 0));
  if (manifest.steps() > 0) end = std::min<int64_t>(end, int64_t{first} + manifest.steps());

  for (int number = first; number < end; ++number) {
    JobStep job_step{.start_ns = JobTime{kMaxTime}, .end_ns = JobTime{-kMaxTime}};
    std::vector<int64_t> durations_ns;
    for (size_t rank = 0; rank < bounds.size(); ++rank) {
      const int own = number - shifts[rank];
      if (own < 0 || own >= bounds[rank].steps.size()) continue;
      const StepBounds::Step& step = bounds[rank].steps[own];
      job_step.start_ns = std::min(job_step.start_ns, step.start_ns);
      job_step.end_ns = std::max(job_step.end_ns, step.end_ns);
      durations_ns.push_back(step.end_ns - step.start_ns);
    }
    // Without a step before it to count from, ranks that start late in a step are waiting.
    job_step.duration_ns =
        job.capabilities.continuous_time ? Median(durations_ns) : job_step.end_ns - job_step.start_ns;
    aligned.steps.push_back(job_step);
  }
  if (aligned.steps.size() < manifest.steps()) {
    warnings.push_back(absl::StrCat("The recording holds only ", aligned.steps.size(), " of the ",
                                    Plural(manifest.steps(), "step"), " asked for."));
  }
  if (aligned.steps.empty()) aligned.step_source = "none";
  if (job.capabilities.continuous_time) MarkWarmUp(aligned.steps);
  for (int& shift : shifts) shift -= first;
  aligned.step_bounds = std::move(bounds);
  return {std::move(aligned), std::move(warnings)};
}

}  // namespace ndtrace
