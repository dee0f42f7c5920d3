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
// A step that spends more than this share of its time beside an interlude says nothing of the usual step.
constexpr double kMostOverlap = 0.1;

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

// Steps that vary, as with batches of unequal length, raise the limit to Tukey's fence.
void MarkWarmUp(std::vector<JobStep>& steps) {
  for (size_t i = 0; i < std::min(kMostWarmUpSteps, steps.size() / 2); ++i) {
    std::vector<int64_t> later_ns;
    for (size_t j = i + 1; j < steps.size(); ++j) {
      if (steps[j].kind == steps[i].kind) later_ns.push_back(steps[j].duration_ns);
    }
    if (later_ns.empty()) break;
    later_ns.erase(later_ns.begin(), later_ns.begin() + std::min(kMostWarmUpSteps - i - 1, (later_ns.size() - 1) / 2));
    const double lower_ns = Quantile(later_ns, 0.25), upper_ns = Quantile(later_ns, 0.75);
    const double limit_ns = std::max(kWarmUpFactor * Median(later_ns), upper_ns + 1.5 * (upper_ns - lower_ns));
    if (static_cast<double>(steps[i].duration_ns) <= limit_ns) break;
    steps[i].warm_up = true;
  }
}

// One step of the job on each rank that has it.
using RankSteps = std::vector<StepBounds::Step*>;

// The interlude before a step, if any rank shows a reason for one, or if a server has waited for requests. Its spans
// are taken out of the ranks' steps.
std::optional<RankInterlude> CutOutInterlude(const RankSteps& steps) {
  RankInterlude all{.start_ns = JobTime{kMaxTime}, .end_ns = JobTime{-kMaxTime}};
  bool waits_for_requests = true;
  const auto keep_earlier = [](std::optional<JobTime>& kept, std::optional<JobTime> time) {
    if (time) kept = std::min(*time, kept.value_or(*time));
  };
  for (const StepBounds::Step* step : steps) {
    const std::optional<RankInterlude>& own = step->before;
    waits_for_requests &=
        own && step->kind == StepKind::kPrefill && own->end_ns - own->start_ns > step->end_ns - own->end_ns;
    if (!own) continue;
    all.start_ns = std::min(all.start_ns, own->start_ns);
    all.end_ns = std::max(all.end_ns, own->end_ns);
    keep_earlier(all.evaluation_ns, own->evaluation_ns);
    keep_earlier(all.checkpoint_ns, own->checkpoint_ns);
    all.has_other_work |= own->has_other_work;
  }
  if (all.is_only_a_pause() && !waits_for_requests) return std::nullopt;
  for (StepBounds::Step* step : steps) {
    if (!step->before) continue;
    StepBounds::Step& earlier = step[-1];
    earlier.end_span = std::max(step->before->first_span, earlier.first_span);
    earlier.end_ns = std::max(step->before->start_ns, earlier.start_ns);
    step->first_span = step->before->end_span;
    step->start_ns = std::min(step->before->end_ns, step->end_ns);
  }
  return all;
}

JobStep JoinStep(const RankSteps& steps, const std::optional<RankInterlude>& before, bool continuous_time) {
  JobStep joined{.start_ns = JobTime{kMaxTime}, .end_ns = JobTime{-kMaxTime}};
  std::vector<int64_t> durations_ns;
  std::vector<StepKind> kinds;
  for (const StepBounds::Step* step : steps) {
    joined.start_ns = std::min(joined.start_ns, step->start_ns);
    joined.end_ns = std::max(joined.end_ns, step->end_ns);
    kinds.push_back(step->kind);
  }
  joined.kind = Median(kinds);
  joined.overlaps_interlude =
      before && Share(before->end_ns - joined.start_ns, joined.end_ns - joined.start_ns) > kMostOverlap;
  for (const StepBounds::Step* step : steps) {
    const JobTime start_ns = joined.overlaps_interlude ? std::min(before->end_ns, step->end_ns) : step->start_ns;
    durations_ns.push_back(step->end_ns - start_ns);
  }
  // Without a step before it to count from, ranks that start late in a step are waiting.
  joined.duration_ns = continuous_time ? Median(durations_ns) : joined.end_ns - joined.start_ns;
  return joined;
}

// An evaluation and a checkpoint often come together, and are told apart where the later one begins.
void AppendInterludes(const RankInterlude& found, int after_step, JobTime step_end_ns, std::vector<Interlude>& all) {
  using enum InterludeKind;
  const JobTime start_ns = step_end_ns < found.end_ns ? step_end_ns : found.start_ns;
  const InterludeKind kind = found.evaluation_ns ? kEvaluation : found.checkpoint_ns ? kCheckpoint : kOther;
  all.push_back({kind, after_step, start_ns, found.end_ns});
  if (!found.evaluation_ns || !found.checkpoint_ns) return;
  const JobTime split_ns = std::clamp(std::max(*found.evaluation_ns, *found.checkpoint_ns), start_ns, found.end_ns);
  const bool saves_first = *found.checkpoint_ns < *found.evaluation_ns;
  all.back() = {saves_first ? kCheckpoint : kEvaluation, after_step, start_ns, split_ns};
  all.push_back({saves_first ? kEvaluation : kCheckpoint, after_step, split_ns, found.end_ns});
}

}  // namespace

absl::StatusOr<JobSteps> ChooseSteps(JobSteps all, std::span<const int> numbers) {
  if (all.steps.empty()) return absl::OutOfRangeError("no whole step was found in this capture; leave out --steps");
  if (numbers.back() >= all.steps.size()) {
    return absl::OutOfRangeError(
        absl::StrCat("there is no step ", numbers.back(), "; choose among 0-", all.steps.size() - 1));
  }
  for (int number = 0; number < all.steps.size(); ++number) {
    JobStep& step = all.steps[number];
    step.chosen = std::ranges::binary_search(numbers, number);
    step.warm_up &= !step.chosen;
    step.overlaps_interlude &= !step.chosen;
  }
  return all;
}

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

  // One more, since an interlude after the last step may shorten it.
  std::vector<RankSteps> on_ranks(std::max(end - first, 0) + 1);
  std::vector<std::optional<RankInterlude>> before;
  for (int number = 0; number < on_ranks.size(); ++number) {
    for (size_t rank = 0; rank < bounds.size(); ++rank) {
      const int own = first + number - shifts[rank];
      if (own >= 0 && own < bounds[rank].steps.size()) on_ranks[number].push_back(&bounds[rank].steps[own]);
    }
    before.push_back(CutOutInterlude(on_ranks[number]));
  }
  for (int number = 0; number < end - first; ++number) {
    if (number > 0 && before[number])
      AppendInterludes(*before[number], number - 1, aligned.steps.back().end_ns, aligned.interludes);
    aligned.steps.push_back(JoinStep(on_ranks[number], before[number], job.capabilities.continuous_time));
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
