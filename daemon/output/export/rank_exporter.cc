#include "daemon/output/export/rank_exporter.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <limits>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/rank_activities.h"

namespace ndtrace {
namespace {

constexpr size_t kWorkPerBatch = 32'768;
// Calls that arrive out of order from one batch to the next get lanes of their own.
constexpr size_t kApiCallsPerBatch = size_t{1} << 20;

Slice::Argument IfKnown(std::string_view key, int number) {
  return number >= 0 ? Slice::Argument{key, int64_t{number}} : Slice::Argument{key};
}

// By start, the longest first: the order in which Lanes nests them.
template <typename Item, typename Times>
void SortForLanes(std::vector<Item>& items, Times times_of) {
  std::stable_sort(items.begin(), items.end(), [&](const Item& a, const Item& b) {
    const std::pair<int64_t, int64_t> left = times_of(a);
    const std::pair<int64_t, int64_t> right = times_of(b);
    return std::tie(left.first, right.second) < std::tie(right.first, left.second);
  });
}

// Both ranks can work this out alone. The top bit keeps it apart from the ids of TrackWriter::NewFlowId.
uint64_t PeerFlowId(uint64_t match, GlobalRank from_rank, GlobalRank to_rank) {
  uint64_t mixed = (match ^ match >> 31) * 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9;
  return (mixed + static_cast<uint64_t>(from_rank) * kMaxRanks + to_rank) | uint64_t{1} << 63;
}

std::string UnfinishedName(const std::string& symbol) { return "unfinished: " + Demangle(symbol); }

// Perfetto colours a slice by its name without the digits, so all forward passes get one colour. An overview's slices
// are narrow, so there the number comes first.
std::string PassName(const Pass& pass, bool brief) {
  const std::string_view name = PhaseName(pass.phase);
  if (pass.phase != Phase::kForward && pass.phase != Phase::kBackward) return std::string(name);
  const std::string number = pass.microbatch >= 0 ? absl::StrCat(pass.microbatch) : "";
  const std::string half = pass.gradients == Pass::kAll ? "" : absl::StrFormat(" (%s)", GradientsName(pass.gradients));
  if (brief) return absl::StrFormat("%s %s%s", number, name.substr(0, name.find('-')), half);
  return absl::StrFormat("%s%s%s%s", name, number.empty() ? "" : " ", number, half);
}

void WritePass(TrackWriter& writer, TrackWriter::Track& track, const Pass& pass, Slice::Category category) {
  const Slice::Argument arguments[] = {{"source", SourceName(pass.source)},
                                       IfKnown("step", pass.step),
                                       IfKnown("microbatch", pass.microbatch),
                                       IfKnown("chunk", pass.microbatch >= 0 ? pass.chunk : -1)};
  const uint32_t name = writer.InternName(PassName(pass, category == Slice::kOverview));
  writer.AddSlice(track, {pass.start_ns, pass.end_ns - pass.start_ns, name, category, arguments});
}

}  // namespace

std::string StepSliceName(const Timeline& timeline, int step) {
  const StepKind kind = timeline.steps[step].kind;
  const bool serves = kind == StepKind::kPrefill || kind == StepKind::kDecode;
  return absl::StrCat("step ", step, serves ? absl::StrFormat(" (%s)", StepKindName(kind)) : "",
                      timeline.steps[step].warm_up ? " (warm-up)" : "");
}

RankExporter::RankExporter(ExportContext& context, size_t index, TrackWriter::TrackGroup& group)
    : context_(context),
      writer_(context.writer),
      index_(index),
      rank_(context.timeline.ranks[index]),
      clock_(context.timeline.ClockOf(rank_)),
      steps_(context.timeline.StepsOfRank(index)),
      group_(group),
      launch_name_(writer_.InternName("launch")),
      stretches_(context.timeline, index, context.timeline.options.stretch_spans),
      next_stretch_(std::async(std::launch::deferred, [this] { return stretches_.Next(); })) {
  for (const RankStep& step : steps_) {
    if (step.step >= 0 && ShowsStep(step.step, step.start_ns)) windows_.emplace_back(step.start_ns, step.end_ns);
  }
}

// Returns the passes that are shown, by start.
std::vector<Pass> RankExporter::ChooseSlicesOfStretch() {
  const std::vector<Span>& spans = data_.digest.spans;
  std::vector<Pass> passes;
  std::vector<bool> in_pass(spans.size());
  for (const Pass& pass : data_.passes) {
    std::fill(in_pass.begin() + pass.first_span, in_pass.begin() + pass.end_span, true);
    if (ShowsStep(pass.step, pass.start_ns)) passes.push_back(pass);
  }
  for (uint32_t i = 0; i < spans.size(); ++i) {
    const Span& span = spans[i];
    const SpanLabel& label = data_.labels[i];
    if (!ShowsStep(label.step, span.start_ns)) continue;
    if (span.communicates()) {
      communication_.push_back(i);
    } else if (!in_pass[i] && span.kernels > 0 && !span.has(Span::kUnfinished)) {
      // Without this, a rank whose kernels are not shown would look idle here.
      passes.push_back({Phase::kCompute, Source::kObserved, label.step, -1, JobTime{span.start_ns},
                        JobTime{span.end_ns()}, i, i + 1});
    }
  }
  SortForLanes(passes, [](const Pass& pass) { return std::pair(pass.start_ns, pass.end_ns); });
  SortForLanes(communication_, [&](uint32_t i) { return std::pair(spans[i].start_ns, spans[i].end_ns()); });
  return passes;
}

void RankExporter::BeginStretch() {
  absl::StatusOr<RankTimeline> stretch = next_stretch_.get();
  communication_.clear();
  next_communication_ = 0;
  status_.Update(stretch.status());
  if (!stretch.ok()) return;
  data_ = *std::move(stretch);
  if (!stretches_.at_end()) next_stretch_ = std::async(std::launch::async, [this] { return stretches_.Next(); });
  for (const Pass& pass : ChooseSlicesOfStretch()) {
    if (overview_) WritePass(writer_, overview_->passes, pass, Slice::kOverview);
    WritePass(writer_, TrackOf(kPasses), pass, Slice::kPhase);
  }
  for (const uint32_t span : communication_) {
    if (overview_ && overview_->view != kPp && data_.labels[span].axis == overview_->view)
      WriteCommunicationPhase(overview_->communication, span, Slice::kOverview);
  }
  WriteRanges();
  if (shows_host_) WriteHostRanges();
}

bool RankExporter::ShowsStep(int step, int64_t start_ns) const {
  const Scope& scope = context_.scope;
  return !scope.EndsBefore(JobTime{start_ns}) &&
         (scope.steps.empty() || std::binary_search(scope.steps.begin(), scope.steps.end(), step));
}

bool RankExporter::Shows(int64_t start_ns, int64_t end_ns) const {
  const Scope& scope = context_.scope;
  if (scope.EndsBefore(JobTime{start_ns})) return false;
  if (scope.steps.empty()) return true;
  const auto window =
      std::partition_point(windows_.begin(), windows_.end(), [&](const auto& w) { return w.second <= start_ns; });
  return window != windows_.end() && window->first < std::max(end_ns, start_ns + 1);
}

TrackWriter::Track& RankExporter::TrackOf(TrackKind kind, uint32_t stream_or_thread) {
  auto& [last_id, last_track] = last_tracks_[kind];
  if (last_track != nullptr && last_id == stream_or_thread) return *last_track;
  last_id = stream_or_thread;
  const std::pair<int, uint32_t> key(kind, stream_or_thread);
  if (const auto track = tracks_.find(key); track != tracks_.end()) return *(last_track = &track->second);
  constexpr std::string_view kNames[] = {"",       "steps",    "passes",      "communication", "ranges",
                                         "stream", "launches", "host ranges", "Python",        "API calls"};
  std::string name(kNames[kind]);
  if (kind == kStream) absl::StrAppend(&name, " ", stream_or_thread);
  if (kind > kStream && stream_or_thread != 0) {
    absl::StrAppend(&name, ", thread ", stream_or_thread);
    for (const pb::Thread& thread : rank_.head().meta().threads()) {
      if (thread.id() == stream_or_thread && !thread.name().empty()) name += " " + Printable(thread.name());
    }
  }
  const bool nest = kind == kRanges || kind == kHostRanges || kind == kPython || kind == kApiCalls;
  return *(last_track = &tracks_.try_emplace(key, group_, kind, name, nest).first->second);
}

void RankExporter::AddOverview(TrackWriter::TrackGroup& overview, const std::string& name, Axis view) {
  overview_.emplace(Overview{view, {overview, kPasses, name}, {overview, kPasses, name + " communication"}});
}

absl::Status RankExporter::WriteTracks(bool with_host) {
  const Scope& scope = context_.scope;
  shows_host_ = scope.host && with_host;
  WriteSteps();
  BeginStretch();
  stacks_ = rank_.digest.ReadStacks();
  operation_sites_ = CallSiteIndex(stacks_, pb::STACK_OPERATION);
  if (shows_host_) WriteSamples();
  if (scope.kernels && !rank_.files.segments.empty() && !writer_.full()) {
    NDT_ASSIGN_OR_RETURN(ProcessReader reader, ProcessReader::Open(rank_.files.segments));
    WriteActivities(reader);
    if (shows_host_ && rank_.accounts[pb::RECORD_API_CALL].stored > 0 && !writer_.full()) WriteApiCalls(reader);
  }
  WriteCommunicationUntil(std::numeric_limits<int64_t>::max());
  return status_;
}

void RankExporter::WriteSteps() {
  const Timeline& timeline = context_.timeline;
  for (const RankStep& step : steps_) {
    if (step.step < 0 || !ShowsStep(step.step, step.start_ns)) continue;
    const bool warm_up = timeline.steps[step.step].warm_up;
    const Slice::Argument arguments[] = {
        IfKnown("step", step.step), {"warm_up", warm_up}, {"source", timeline.step_source}};
    const uint32_t name = writer_.InternName(StepSliceName(timeline, step.step));
    writer_.AddSlice(TrackOf(kSteps), {step.start_ns, step.end_ns - step.start_ns, name, Slice::kStep, arguments});
    const RankStep& next = (&step)[&step != &steps_.back()];
    if (next.step != step.step + 1 || !ShowsStep(next.step, next.start_ns)) continue;
    for (const Interlude& each : timeline.interludes) {
      if (each.after_step != step.step) continue;
      const JobTime from = std::max(each.start_ns, step.end_ns), to = std::min(each.end_ns, next.start_ns);
      const std::string kind(InterludeKindName(each.kind));
      if (from < to)
        writer_.AddSlice(TrackOf(kSteps), {from, to - from, writer_.InternName("interlude: " + kind), Slice::kStep});
    }
  }
}

void RankExporter::WriteRanges() {
  std::vector<ProjectedRange> ranges = data_.ranges;
  SortForLanes(ranges, [](const ProjectedRange& range) { return std::pair(range.start_ns, range.end_ns); });
  for (const ProjectedRange& range : ranges) {
    if (!Shows(range.start_ns, range.end_ns)) continue;
    const Slice::Argument arguments[] = {{"busy_ns", range.busy_ns}};
    const uint32_t name = writer_.InternName(data_.digest.range_names[data_.digest.ranges[range.range].name]);
    writer_.AddSlice(TrackOf(kRanges), {range.start_ns, range.end_ns - range.start_ns, name, Slice::kRange, arguments});
  }
}

void RankExporter::WriteHostRanges() {
  std::vector<DigestRange> ranges = data_.digest.ranges;
  // Those that go on from the stretch before are in this one too.
  std::erase_if(ranges, [&](const Range& range) { return range.begin_ns <= host_ranges_until_ns_; });
  if (!ranges.empty()) host_ranges_until_ns_ = ranges.back().begin_ns;
  SortForLanes(ranges, [](const Range& r) { return std::pair(r.begin_ns, r.begin_ns + r.duration_ns); });
  const Slice::Argument open[] = {{"unfinished", true}};
  for (const Range& range : ranges) {
    if (!Shows(range.begin_ns, range.begin_ns + range.duration_ns)) continue;
    const uint32_t name = writer_.InternName(data_.digest.range_names[range.name]);
    writer_.AddSlice(TrackOf(kHostRanges, range.thread),
                     {range.begin_ns, range.duration_ns, name, Slice::kHostRange, std::span(open, range.open ? 1 : 0)});
  }
}

// A frame's slice lasts while consecutive samples have it, so the track reads as a flame chart.
void RankExporter::WriteSamples() {
  struct Run {
    int64_t begin_ns;
    int64_t end_ns;
    uint32_t thread;
    uint32_t stack;  // 0 for the garbage collector.
  };
  std::vector<Run> runs;
  absl::flat_hash_map<uint32_t, std::vector<size_t>> open;  // By thread, the outermost first.
  for (const StackSample& sample : stacks_.rows) {
    const int64_t begin_ns = clock_.to_job(sample.time_ns - sample.duration_ns), end_ns = clock_.to_job(sample.time_ns);
    if (sample.is_call_site() || !Shows(begin_ns, end_ns)) continue;
    std::vector<uint32_t> path(sample.kind == pb::STACK_GARBAGE_COLLECTION ? 1 : 0);
    for (uint32_t stack = sample.stack; stack != 0; stack = stacks_.table.CallerOf(stack)) path.push_back(stack);
    std::ranges::reverse(path);
    std::vector<size_t>& own = open[sample.thread];
    size_t kept = 0;
    for (; kept < std::min(own.size(), path.size()); ++kept) {
      Run& run = runs[own[kept]];
      if (run.stack != path[kept] || run.end_ns != begin_ns) break;
      run.end_ns = end_ns;
    }
    for (own.resize(kept); own.size() < path.size();) {
      runs.push_back({begin_ns, end_ns, sample.thread, path[own.size()]});
      own.push_back(runs.size() - 1);
    }
  }
  SortForLanes(runs, [](const Run& run) { return std::pair(run.begin_ns, run.end_ns); });
  for (const Run& run : runs) {
    const uint32_t name =
        writer_.InternName(run.stack != 0 ? stacks_.table.Frame(run.stack).Describe() : "garbage collection");
    writer_.AddSlice(TrackOf(kPython, run.thread), {run.begin_ns, run.end_ns - run.begin_ns, name, Slice::kPython});
  }
}

void RankExporter::WriteApiCalls(ProcessReader& reader) {
  std::vector<ApiCall> calls;
  const auto write = [&] {
    SortForLanes(calls, [](const ApiCall& call) { return std::pair(call.start, call.start + call.duration); });
    for (const ApiCall& call : std::exchange(calls, {})) {
      const uint32_t name = writer_.InternName(reader.definitions().name(call.name));
      writer_.AddSlice(TrackOf(kApiCalls, call.thread), {call.start, call.duration, name, Slice::kApi});
    }
  };
  reader.ReadApiCalls([&](ApiCall call) {
    const int64_t end_ns = clock_.to_job(call.start + call.duration);
    call.start = clock_.to_job(call.start);
    call.duration = end_ns - call.start;
    if (Shows(call.start, end_ns)) calls.push_back(call);
    if (calls.size() == kApiCallsPerBatch) write();
  });
  write();
}

uint64_t RankExporter::WriteLaunch(const LaunchInfo& launch) {
  if (!context_.scope.host || launch.time_ns == 0) return 0;
  // All kernels of a graph share its launch, whose flow goes to the first.
  if (launch.in_graph && !graph_launches_.emplace(launch.thread, launch.time_ns).second) return 0;
  const uint64_t flow[] = {writer_.NewFlowId()};
  const uint32_t name = launch.in_graph ? writer_.InternName("graph launch") : launch_name_;
  writer_.AddInstant(TrackOf(kLaunches, launch.thread), {launch.time_ns, 0, name, Slice::kLaunch, {}, {}, flow});
  // The clocks' error can put short work before its launch, and the flow would point the wrong way.
  return launch.time_ns <= launch.work_end_ns ? flow[0] : 0;
}

// Communication kernels are skipped here and written from the digest, in their place among the others.
void RankExporter::WriteActivities(ProcessReader& reader) {
  const Definitions& definitions = reader.definitions();
  const RankActivities own(rank_, definitions);
  std::vector<uint32_t> names(definitions.names().size());
  ClockCursor to_job(clock_.to_job);
  const CallSiteIndex sites = CallSiteIndex::OfLaunches(rank_, reader);

  const auto write = [&](const Work& work) {
    const uint32_t id = own.NameOf(work);
    const bool is_kernel = work.kind == pb::ACTIVITY_KERNEL;
    if (!own.Contains(work) || own.KindOf(work) == Span::kCommunication) return;
    const int64_t start_ns = to_job(work.start_ns);
    if (!Shows(start_ns, start_ns)) return;
    const int64_t end_ns = to_job(work.end_ns);
    WriteCommunicationUntil(start_ns);
    if (names[id] == 0) names[id] = writer_.InternKernelName(definitions.name(id));
    const uint64_t flow =
        WriteLaunch({work.launch_ns == 0 ? 0 : to_job(work.launch_ns), work.thread, work.graph_node != 0, end_ns});
    Slice::Argument arguments[3] = {{is_kernel ? "blocks" : "bytes", static_cast<int64_t>(work.size)}};
    size_t argument_count = 1;
    if (work.unfinished) arguments[argument_count++] = {"unfinished", true};
    if (const CallSiteIndex::Site* site = sites.Find(work.correlation()))
      arguments[argument_count++] = {"call_site", std::string_view(site->frame)};
    writer_.AddSlice(TrackOf(kStream, work.stream),
                     {.start_ns = start_ns,
                      .duration_ns = end_ns - start_ns,
                      .name = work.unfinished ? writer_.InternName(UnfinishedName(definitions.name(id))) : names[id],
                      .category = is_kernel                          ? Slice::kKernel
                                  : work.kind == pb::ACTIVITY_MEMSET ? Slice::kMemset
                                                                     : Slice::kCopy,
                      .arguments = std::span(arguments, argument_count),
                      .flows_in = std::span(&flow, flow != 0 ? 1 : 0)});
  };
  if (!context_.is_only_sequence) {
    return reader.ReadWork([&](std::span<const Work> chunk) {
      if (!writer_.full()) std::ranges::for_each(chunk, write);
    });
  }
  // Other cores are free, so one batch is written while the next is read.
  std::vector<Work> read, written;
  std::future<void> writing;
  const auto hand_over = [&] {
    if (writing.valid()) writing.get();
    written.swap(read);
    read.clear();
    if (!writer_.full()) writing = std::async(std::launch::async, [&] { std::ranges::for_each(written, write); });
  };
  reader.ReadWork([&](std::span<const Work> chunk) {
    read.insert(read.end(), chunk.begin(), chunk.end());
    if (read.size() >= kWorkPerBatch) hand_over();
  });
  hand_over();
  if (writing.valid()) writing.get();
}

void RankExporter::WriteCommunicationUntil(int64_t time_ns) {
  while (!writer_.full()) {
    if (next_communication_ == communication_.size()) {
      if (!next_stretch_.valid()) return;
      BeginStretch();
      continue;
    }
    const uint32_t span = communication_[next_communication_];
    if (data_.digest.spans[span].start_ns > time_ns) return;
    WriteCommunicationKernel(span);
    WriteCommunicationPhase(TrackOf(kCommunication), span, Slice::kPhase);
    ++next_communication_;
  }
}

void RankExporter::WriteCommunicationKernel(uint32_t span) {
  const Timeline& timeline = context_.timeline;
  const Span& kernel = data_.digest.spans[span];
  const SpanLabel& label = data_.labels[span];
  const std::span<const Match> matches = data_.MatchesOf(span);
  std::vector<Slice::Operation> operations;
  bool inferred = false;
  for (const SpanOperation& operation : data_.OperationsOf(span)) {
    const Match& match = matches[operations.size()];
    operations.push_back({NameAt(kFunctions, operation.function), operation.bytes, operation.sequence,
                          CommunicatorOf(match.group), match.peer, NameAt(kAlgorithms, operation.algorithm),
                          NameAt(kProtocols, operation.protocol)});
    inferred |= operation.has(SpanOperation::kInferredKernel);
  }

  std::vector<Slice::Argument> arguments = {{"label", PhaseName(label.phase)}, IfKnown("step", label.step)};
  if (label.axis != kNoAxis) arguments.push_back({"axis", AxisName(label.axis)});
  if (const CallSiteIndex::Site* site = operation_sites_.Find(data_.first_span + span))
    arguments.push_back({"call_site", std::string_view(site->frame)});
  if (inferred) arguments.push_back({"operation_inferred", true});
  if (kernel.has(Span::kUnfinished)) arguments.push_back({"unfinished", true});
  if (label.matched) {
    arguments.push_back({data_.MatchedOnAllRanks(span) ? "wait_ns" : "wait_at_least_ns", label.wait_ns});
    if (label.wait_ns > 0 && label.waited_for >= 0) {
      arguments.push_back(IfKnown("waited_for", timeline.ranks[label.waited_for].rank));
    }
  }
  if (const std::optional<Bandwidth> bandwidth = timeline.BandwidthOf(data_, span);
      bandwidth && std::isfinite(bandwidth->algorithm) && std::isfinite(bandwidth->bus)) {
    arguments.push_back({"algorithm_bandwidth_gb_s", bandwidth->algorithm / 1e9});
    arguments.push_back({"bus_bandwidth_gb_s", bandwidth->bus / 1e9});
  }

  const std::string& symbol = rank_.name(kernel.name);
  const uint32_t name =
      kernel.has(Span::kUnfinished) ? writer_.InternName(UnfinishedName(symbol)) : writer_.InternKernelName(symbol);
  const uint64_t flow = WriteLaunch({kernel.launch_ns, kernel.thread, kernel.has(Span::kInGraph), kernel.end_ns()});
  const std::vector<uint64_t> leaving = FlowsOut(span);
  writer_.AddSlice(TrackOf(kStream, kernel.stream), {kernel.start_ns, kernel.duration_ns, name, Slice::kNccl, arguments,
                                                     operations, leaving, std::span(&flow, flow != 0 ? 1 : 0)});
}

void RankExporter::WriteCommunicationPhase(TrackWriter::Track& track, uint32_t span, Slice::Category category) {
  const Span& kernel = data_.digest.spans[span];
  const SpanLabel& label = data_.labels[span];
  if (kernel.has(Span::kUnfinished)) return;
  const Slice::Argument arguments[] = {
      {"source", SourceName(label.source)}, IfKnown("step", label.step), IfKnown("microbatch", label.microbatch)};
  Slice phase = {kernel.start_ns, kernel.duration_ns, writer_.InternName(PhaseName(label.phase)), category, arguments};
  if (!label.matched || kernel.duration_ns <= 0) return writer_.AddSlice(track, phase);

  const int64_t wait_ns = std::clamp<int64_t>(label.wait_ns, 0, kernel.duration_ns);
  Slice children[] = {
      {kernel.start_ns, wait_ns, writer_.InternName("wait"), category, arguments},
      {kernel.start_ns + wait_ns, kernel.duration_ns - wait_ns, writer_.InternName("transfer"), category, arguments}};
  const size_t first = wait_ns > 0 ? 0 : 1;
  const size_t last = wait_ns < kernel.duration_ns ? 1 : 0;
  const std::vector<uint64_t> arriving = category == Slice::kPhase ? FlowsIn(span) : std::vector<uint64_t>();
  children[last].flows_in = arriving;
  phase.children = children + first;
  phase.child_count = last + 1 - first;
  writer_.AddSlice(track, phase);
}

const Slice::Communicator* RankExporter::CommunicatorOf(int group) {
  if (group < 0) return nullptr;
  const auto [entry, is_new] = context_.communicators.try_emplace(group);
  Slice::Communicator& communicator = entry->second;
  if (is_new) {
    communicator.hash = absl::StrFormat("0x%016x", context_.timeline.groups[group].hash);
    communicator.members = context_.timeline.groups[group].members;
    std::erase(communicator.members, kNoRank);
    communicator.member_list = FormatNumberList(communicator.members);
  }
  return &communicator;
}

// A rank cannot tell who waited for it, so it offers a flow to each that may have.
std::vector<uint64_t> RankExporter::FlowsOut(uint32_t span) const {
  std::vector<uint64_t> flows;
  const std::span<const Match> matches = data_.MatchesOf(span);
  for (size_t i = 0; i < matches.size(); ++i) {
    const Match& match = matches[i];
    const int function = data_.OperationsOf(span)[i].function;
    const bool sends =
        function == pb::FUNCTION_SEND || (function == pb::FUNCTION_BROADCAST && match.peer == rank_.rank);
    if (match.id == 0 || (!sends && match.waited_for != static_cast<int>(index_))) continue;
    const auto offer = [&](GlobalRank to_rank) {
      if (to_rank != rank_.rank && context_.shown_ranks.contains(to_rank)) {
        flows.push_back(PeerFlowId(match.id, rank_.rank, to_rank));
      }
    };
    if (IsPointToPoint(function)) {
      offer(match.peer);
    } else if (match.group >= 0) {
      for (const GlobalRank member : context_.timeline.groups[match.group].members) offer(member);
    }
  }
  return flows;
}

// At most one from each rank: in an exchange, the peer that sent may also be the one that was waited for.
std::vector<uint64_t> RankExporter::FlowsIn(uint32_t span) const {
  const Span& kernel = data_.digest.spans[span];
  const std::span<const Match> matches = data_.MatchesOf(span);
  std::map<GlobalRank, uint64_t> match_by_rank;
  for (size_t i = 0; i < matches.size(); ++i) {
    const Match& match = matches[i];
    if (match.id == 0 || match.all_started_ns >= kernel.end_ns()) continue;
    if (data_.OperationsOf(span)[i].function == pb::FUNCTION_RECV) {
      match_by_rank[match.peer] = match.id;
    } else if (match.waited_for >= 0 && match.all_started_ns > kernel.start_ns) {
      match_by_rank.emplace(context_.timeline.ranks[match.waited_for].rank, match.id);
    }
  }
  std::vector<uint64_t> flows;
  for (const auto& [from_rank, match] : match_by_rank) {
    if (from_rank != rank_.rank && context_.shown_ranks.contains(from_rank)) {
      flows.push_back(PeerFlowId(match, from_rank, rank_.rank));
    }
  }
  return flows;
}

}  // namespace ndtrace
