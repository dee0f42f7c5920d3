#include "daemon/output/page/slices.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/analysis/breakdown/host_stalls.h"
#include "daemon/output/page/scope.h"
#include "daemon/output/stacks_render.h"
#include "daemon/timeline/rank_counters.h"

namespace ndtrace {
namespace {

constexpr size_t kPageCalls = 8;  // The most operations that are listed for one kernel.
constexpr size_t kStacksOfRank = 32;
constexpr size_t kFramesOfStack = 40;
constexpr size_t kRanksWithClocks = 16;
constexpr size_t kClockSamples = 1'000;

// Gathers one rank's slices, a stretch at a time.
class RankSlices {
 public:
  RankSlices(const Timeline& timeline, const Report& report, const PageScope& scope, size_t index)
      : timeline_(timeline),
        scope_(scope),
        rank_(timeline.ranks[index]),
        full_(scope.detail[index] == PageScope::kFull),
        stall_finder_(report.steady.steps.empty() ? report.duration_ns : report.steady.median_ns) {}

  void Add(const RankTimeline& stretch) {
    std::vector<bool> in_pass(stretch.labels.size());
    for (const Pass& pass : stretch.passes) {
      std::fill(in_pass.begin() + pass.first_span, in_pass.begin() + pass.end_span, true);
      if (!Takes(pass.step, pass.start_ns, passes_.size())) continue;
      passes_.push_back({pass.start_ns - scope_.origin_ns, pass.end_ns - pass.start_ns, pass.phase, pass.step,
                         pass.microbatch, pass.source, pass.chunk, pass.gradients});
    }
    std::map<uint32_t, int64_t> stalled_ns;  // By span.
    for (const HostStall& stall : stall_finder_.Find(stretch)) {
      stalled_ns[stall.span] = stall.duration_ns;
      const int step = stretch.labels[stall.span].step;
      if (Takes(step, stall.start_ns, stalls_.size())) AddStall(stall, step);
    }
    for (uint32_t index = 0; index < stretch.labels.size(); ++index) {
      const Span& span = stretch.digest.spans[index];
      const SpanLabel& label = stretch.labels[index];
      if (span.has(Span::kUnfinished) || (!full_ && (span.communicates() || in_pass[index])) ||
          !Takes(label.step, JobTime{span.start_ns}, compute_.size() + operations_.size())) {
        continue;
      }
      Json slice = {span.start_ns - int64_t{scope_.origin_ns}, span.duration_ns, label.phase, label.step};
      if (span.communicates()) {
        slice.insert(slice.end(), {label.axis, label.matched ? label.wait_ns : -1, label.last_to_start,
                                   DivideExposedTime(timeline_, rank_.index, span, label).for_other_stage ? 1 : 0,
                                   label.operation_count, CallsOf(stretch, index)});
        operations_.push_back(std::move(slice));
      } else {
        const auto stall = stalled_ns.find(index);
        slice.insert(slice.end(), {span.busy_ns, span.idle_host_ns - (stall != stalled_ns.end() ? stall->second : 0),
                                   span.copy_ns, span.kernels});
        compute_.push_back(std::move(slice));
      }
    }
  }

  Json Finish() && {
    return {{"full", full_},
            {"cut_ns", cut_ns_},
            {"passes", std::move(passes_)},
            {"compute", std::move(compute_)},
            {"operations", std::move(operations_)},
            {"stalls", std::move(stalls_)},
            {"stacks", std::move(stacks_json_)}};
  }

 private:
  // `used` slices of its kind have been taken.
  bool Takes(int step, JobTime start_ns, size_t used) {
    if (!scope_.Holds(timeline_, step, start_ns)) return false;
    if (used >= scope_.slices_per_rank && cut_ns_.is_null()) cut_ns_ = start_ns - scope_.origin_ns;
    return used < scope_.slices_per_rank;
  }

  static Json CallsOf(const RankTimeline& stretch, uint32_t span) {
    Json calls = Json::array();
    for (size_t call = 0; call < std::min<size_t>(stretch.labels[span].operation_count, kPageCalls); ++call) {
      const SpanOperation& operation = stretch.OperationsOf(span)[call];
      const Match& match = stretch.MatchesOf(span)[call];
      calls.push_back({operation.function, operation.bytes, match.group, match.peer, match.state, match.id});
    }
    return calls;
  }

  // A stall's stack is a position in the rank's list, -1 if it has no sample, or -2 if the page leaves it out.
  void AddStall(const HostStall& stall, int step) {
    Json& slice = stalls_.emplace_back(Json{stall.start_ns - scope_.origin_ns, stall.duration_ns, step, -1});
    if (rank_.digest.stack_blocks.empty()) return;
    slice.back() = -2;
    if (!full_) return;
    if (!stacks_) stacks_ = rank_.digest.ReadStacks();
    const StackSample* sample = MainSampleOf(stall, *stacks_, timeline_.ClockOf(rank_));
    if (sample == nullptr || sample->stack == 0) {
      slice.back() = -1;
      return;
    }
    const std::pair key(sample->stack, sample->kind == pb::STACK_GARBAGE_COLLECTION);
    if (!stack_numbers_.contains(key) && stack_numbers_.size() == kStacksOfRank) return;
    const auto [number, is_new] = stack_numbers_.try_emplace(key, stack_numbers_.size());
    slice.back() = number->second;
    if (!is_new) return;
    std::vector<StackFrame> frames = stacks_->table.Frames(sample->stack);
    const std::string code = Printable(MostTellingFrame(frames).Describe());
    frames.resize(std::min(frames.size(), kFramesOfStack));
    stacks_json_.push_back({{"code", code}, {"frames", StackJson(frames)}, {"collects_garbage", key.second}});
  }

  const Timeline& timeline_;
  const PageScope& scope_;
  const Rank& rank_;
  const bool full_;
  HostStallFinder stall_finder_;
  std::optional<Stacks> stacks_;
  std::map<std::pair<uint32_t, bool>, size_t> stack_numbers_;
  Json passes_ = Json::array(), compute_ = Json::array(), operations_ = Json::array(), stalls_ = Json::array();
  Json stacks_json_ = Json::array(), cut_ns_;
};

// Each sample of the GPU's clock: its time, the MHz, and what slowed it then.
Json ClockSamplesOf(const Timeline& timeline, const Rank& rank, JobTime origin_ns) {
  const std::vector<RankCounter> counters = ReadCountersOfRank(timeline, rank).value_or(std::vector<RankCounter>());
  const auto samples_of = [&](const CounterKind& kind) {
    const auto found =
        std::ranges::find_if(counters, [&](const RankCounter& each) { return each.key.name == kind.name; });
    return found != counters.end() ? std::span(found->samples) : std::span<const RankCounter::Sample>();
  };
  const std::span<const RankCounter::Sample> clocks = samples_of(counter::kSmClock),
                                             reasons = samples_of(counter::kClockReasons);
  Json list = Json::array();
  for (size_t i = 0; i < clocks.size(); i += 1 + clocks.size() / kClockSamples) {
    const auto next = std::ranges::upper_bound(reasons, clocks[i].time, {}, &RankCounter::Sample::time);
    const int64_t bits = next == reasons.begin() ? 0 : next[-1].value;
    const auto* reason =
        std::ranges::find_if(kSlowdownReasons, [&](const ClockReason& each) { return (bits & each.bits) != 0; });
    list.push_back(
        {clocks[i].time - origin_ns, clocks[i].value, reason != std::end(kSlowdownReasons) ? reason->words : ""});
  }
  return list;
}

// Gives the matches small numbers, which JavaScript holds exactly. Returns the members of the groups that are used.
Json RenumberMatches(const Timeline& timeline, std::vector<Json>& ranks) {
  constexpr size_t kGroup = 2, kMatch = 5;
  absl::flat_hash_map<uint64_t, size_t> numbers = {{0, 0}};
  std::vector<Json> groups(timeline.groups.size());
  for (Json& rank : ranks) {
    if (rank.is_null()) continue;
    for (Json& operation : rank["operations"]) {
      for (Json& call : operation.back()) {
        call[kMatch] = numbers.try_emplace(call[kMatch].get<uint64_t>(), numbers.size()).first->second;
        const int group = call[kGroup];
        if (group < 0 || !groups[group].is_null()) continue;
        std::vector<GlobalRank> members = timeline.groups[group].members;
        const bool whole = std::erase(members, -1) == 0 && timeline.groups[group].size_known;
        groups[group] = {{"ranks", FormatNumberList(members)}, {"size", members.size()}, {"whole", whole}};
      }
    }
  }
  return groups;
}

}  // namespace

absl::StatusOr<Json> TimelineJson(const Timeline& timeline, const Report& report) {
  const PageScope scope = ChoosePageScope(timeline, report);
  std::vector<Json> ranks(timeline.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(ranks.size(), [&](size_t index) -> absl::Status {
    if (scope.detail[index] == PageScope::kLeftOut) return absl::OkStatus();
    RankSlices slices(timeline, report, scope, index);
    const auto add = [&](const RankTimeline& stretch) { slices.Add(stretch); };
    NDT_RETURN_IF_ERROR(scope.detail[index] == PageScope::kFull ? timeline.ForEachStretch(index, add)
                                                                : timeline.ForEachSummarisedStretch(index, add));
    ranks[index] = std::move(slices).Finish();
    return absl::OkStatus();
  }));
  size_t with_clocks = 0;
  for (const Finding& finding : report.findings) {
    for (const int index : finding.ranks.indices) {
      if (!ranks[index].is_null() && with_clocks++ < kRanksWithClocks)
        ranks[index]["clocks"] = ClockSamplesOf(timeline, timeline.ranks[index], scope.origin_ns);
    }
  }

  Json object = {{"steps", Json::array()},
                 {"interludes", Json::array()},
                 {"functions", kFunctions},
                 {"chunks", timeline.chunks},
                 {"groups", RenumberMatches(timeline, ranks)}};
  for (const int step : scope.steps) {
    const JobStep& own = timeline.steps[step];
    object["steps"].push_back({{"step", step},
                               {"kind", StepKindName(own.kind)},
                               {"duration", own.duration_ns},
                               {"start", own.start_ns - scope.origin_ns},
                               {"end", own.end_ns - scope.origin_ns}});
  }
  for (const Interlude& each : timeline.interludes) {
    if (!std::ranges::binary_search(scope.steps, each.after_step)) continue;
    object["interludes"].push_back({{"kind", InterludeKindName(each.kind)},
                                    {"after_step", each.after_step},
                                    {"start", each.start_ns - scope.origin_ns},
                                    {"end", each.end_ns - scope.origin_ns}});
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) object["phases"].push_back(PhaseName(static_cast<Phase>(phase)));
  for (int axis = 0; axis <= kAxisCount; ++axis) object["axes"].push_back(AxisName(static_cast<Axis>(axis)));
  for (const Source source : {Source::kInferred, Source::kObserved, Source::kDeclared}) {
    object["sources"].push_back(SourceName(source));
  }
  object["ranks"] = std::move(ranks);
  return object;
}

}  // namespace ndtrace
