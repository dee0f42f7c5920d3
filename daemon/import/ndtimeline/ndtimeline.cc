// Reads ndtimeline's Chrome JSON: the phase spans of a whole job, in any order.
//
// `pid` is the dp rank and `tid` is 5 x the global rank + a lane. Threads are named "PP rank 1, TP rank 0, compute".
// A span's arguments are its step, model_chunk, and seq_id, which counts the spans of one name in a step.

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/statistics.h"
#include "base/status.h"
#include "daemon/import/importer.h"
#include "daemon/store/kernel_kinds.h"

namespace ndtrace {
namespace {

enum PhaseLane : uint32_t { kComputeLane, kPpLane, kTpLane, kDpLane, kMiscLane, kLaneCount };

constexpr uint32_t kWorkerThread = 1;
// Each span's made-up launch and its range take this long.
constexpr int64_t kLaunchSlotNs = 4;
// Every worker lists the members of its groups. This is enough for 8,192 workers.
constexpr size_t kMaxListedMembers = size_t{1} << 28;

struct PhaseSpan {
  int64_t start_ns;
  int64_t duration_ns;
  int64_t step;
  int64_t chunk;
  int64_t number;
  uint32_t name;
  uint32_t lane;
};

struct PhaseWorker {
  int64_t pp = -1;
  int64_t dp = -1;
  int64_t tp = -1;
  std::vector<PhaseSpan> spans;
  uint64_t wild_spans = 0;
};

// Removes the spans that lie far from the rest of their step.
void RemoveWildSpans(PhaseWorker& worker) {
  constexpr size_t kFewestSpans = 8;
  std::map<int64_t, std::vector<int64_t>> starts_by_step;
  for (const PhaseSpan& span : worker.spans) starts_by_step[span.step].push_back(span.start_ns);
  std::map<int64_t, TimeRange> bounds;
  for (const auto& [step, starts] : starts_by_step) {
    if (starts.size() < kFewestSpans) continue;
    const int64_t from_ns = Quantile(starts, 0.25), to_ns = Quantile(starts, 0.75);
    const int64_t margin_ns = 10 * std::clamp(to_ns - from_ns, kSecond, kMaxDuration);
    bounds[step] = {from_ns - margin_ns, to_ns + margin_ns};
  }
  worker.wild_spans = std::erase_if(worker.spans, [&](const PhaseSpan& span) {
    const auto own = bounds.find(span.step);
    return own != bounds.end() &&
           (span.start_ns < own->second.earliest || span.start_ns + span.duration_ns > own->second.latest);
  });
}

// The job's shape. Tensor ranks vary fastest.
struct WorkerGrid {
  int pp = 1;
  int dp = 1;
  int tp = 1;
  bool stages_outermost = true;

  int size() const { return pp * dp * tp; }
  int64_t IndexAt(int64_t p, int64_t d, int64_t t) const {
    return (stages_outermost ? p * dp + d : d * pp + p) * tp + t;
  }
  GlobalRank RankAt(int64_t p, int64_t d, int64_t t) const { return static_cast<GlobalRank>(IndexAt(p, d, t)); }
};

// A file may hold one tensor rank of each cell, so their number shows only in the stride of the ranks.
std::optional<WorkerGrid> FindGrid(const std::map<int, PhaseWorker>& workers) {
  WorkerGrid grid;
  for (const auto& [rank, worker] : workers) {
    const auto [least, most] = std::minmax({worker.pp, worker.dp, worker.tp});
    if (least < 0 || most > rank) return std::nullopt;
    grid.pp = std::max<int>(grid.pp, worker.pp + 1);
    grid.dp = std::max<int>(grid.dp, worker.dp + 1);
    grid.tp = std::max<int>(grid.tp, worker.tp + 1);
  }
  for (const bool stages_outermost : {true, false}) {
    WorkerGrid tried{grid.pp, grid.dp, 1, stages_outermost};
    const auto& [last_rank, last] = *workers.rbegin();
    const int64_t cell = tried.IndexAt(last.pp, last.dp, 0);
    tried.tp = cell == 0 ? grid.tp : (last_rank - last.tp) / cell;
    const auto fits = [&](const auto& w) { return tried.IndexAt(w.second.pp, w.second.dp, w.second.tp) == w.first; };
    if (tried.tp >= grid.tp && int64_t{tried.pp} * tried.dp * tried.tp <= kMaxRanks &&
        std::ranges::all_of(workers, fits)) {
      return tried;
    }
  }
  return std::nullopt;
}

// Megatron reduces the gradients of its layer norms over the tensor ranks. With only one, the span is just a few
// timers.
bool ShowsTensorParallelism(const std::map<int, PhaseWorker>& workers, const NameTable& names) {
  constexpr int64_t kShortestReductionNs = 250 * kMicrosecond;
  std::vector<int64_t> reductions_ns;
  for (const auto& [rank, worker] : workers) {
    for (const PhaseSpan& span : worker.spans) {
      if (worker.tp > 0 || span.lane == kTpLane) return true;
      if (names.names()[span.name] == "layernorm-grads-all-reduce") reductions_ns.push_back(span.duration_ns);
    }
  }
  return !reductions_ns.empty() && Median(reductions_ns) >= kShortestReductionNs;
}

enum class WorkerGroup { kPipeline, kData, kTensor, kEmbedding, kWorld };

struct Transfer {
  pb::Function function;
  WorkerGroup group;
  int stage_offset = 0;  // The peer's stage less this worker's.
  bool backward = false;
};

std::optional<Transfer> TransferOf(std::string_view name, uint32_t lane) {
  if (name == "forward-send") return Transfer{pb::FUNCTION_SEND, WorkerGroup::kPipeline, 1};
  if (name == "forward-recv") return Transfer{pb::FUNCTION_RECV, WorkerGroup::kPipeline, -1};
  if (name == "backward-send") return Transfer{pb::FUNCTION_SEND, WorkerGroup::kPipeline, -1, true};
  if (name == "backward-recv") return Transfer{pb::FUNCTION_RECV, WorkerGroup::kPipeline, 1, true};
  if (name == "embedding-grads-all-reduce") return Transfer{pb::FUNCTION_ALL_REDUCE, WorkerGroup::kEmbedding};
  if (name == "layernorm-grads-all-reduce") return Transfer{pb::FUNCTION_ALL_REDUCE, WorkerGroup::kTensor};
  // The gradients' norm is summed over the whole job.
  if (name == "optimizer-clip-main-grad") return Transfer{pb::FUNCTION_ALL_REDUCE, WorkerGroup::kWorld};
  if (lane != kTpLane && lane != kDpLane) return std::nullopt;
  const WorkerGroup group = lane == kTpLane ? WorkerGroup::kTensor : WorkerGroup::kData;
  if (name.ends_with("all-reduce") || name.ends_with("allreduce")) return Transfer{pb::FUNCTION_ALL_REDUCE, group};
  if (name.ends_with("all-gather") || name.ends_with("allgather")) return Transfer{pb::FUNCTION_ALL_GATHER, group};
  if (name.ends_with("scatter")) return Transfer{pb::FUNCTION_REDUCE_SCATTER, group};
  return std::nullopt;
}

// Turns each worker's spans into work that one thread launched in their order.
class WorkerConverter {
 public:
  WorkerConverter(const std::map<int, PhaseWorker>& workers, const std::optional<WorkerGrid>& grid,
                  const NameTable& names, CountedNotes& notes)
      : workers_(workers), grid_(grid), names_(names.names()), notes_(notes) {
    for (const auto& [rank, worker] : workers) {
      for (const PhaseSpan& span : worker.spans) {
        if (const auto transfer = TransferOf(names_[span.name], span.lane))
          operation_keys_.push_back(KeyOf(span, *transfer));
      }
    }
    std::ranges::sort(operation_keys_);
    operation_keys_.erase(std::unique(operation_keys_.begin(), operation_keys_.end()), operation_keys_.end());
  }

  // The spans are in order of time.
  RankTrace Convert(int global_rank, const PhaseWorker& worker) {
    RankTrace rank;
    rank.process.set_rank(global_rank);
    rank.lost_activities = worker.wild_spans;
    if (grid_) rank.process.set_world_size(grid_->size());
    communicators_.clear();
    int64_t now_ns = 0;
    const std::vector<PhaseSpan>& spans = worker.spans;
    for (auto first = spans.begin(), last = first; first != spans.end(); first = last) {
      last = std::find_if(first, spans.end(), [&](const PhaseSpan& span) { return span.step != first->step; });
      // The file says nothing of the host. With the whole step launched before it starts, no gap is blamed on that.
      now_ns = std::max(now_ns + 1, first->start_ns - kLaunchSlotNs * (last - first + 1));
      const int64_t begin_ns = now_ns;
      int64_t end_ns = 0;
      for (auto span = first; span != last; ++span, now_ns += kLaunchSlotNs) {
        Add(*span, now_ns + 2, worker, rank);
        end_ns = std::max(end_ns, span->start_ns + span->duration_ns);
      }
      if (last != spans.end()) end_ns = std::min(end_ns, last->start_ns - kLaunchSlotNs * (spans.end() - last + 2));
      now_ns = std::max(now_ns, end_ns);
      rank.ranges.push_back({begin_ns, now_ns - begin_ns, kWorkerThread, rank.range_names.Id("step", notes_)});
    }
    return rank;
  }

 private:
  using OperationKey = std::tuple<int64_t, int64_t, int64_t, uint32_t>;

  // Equal for all the spans of one operation.
  static OperationKey KeyOf(const PhaseSpan& span, const Transfer& transfer) {
    if (IsPointToPoint(transfer.function)) return {span.step, span.number, 0, transfer.backward};
    return {span.step, span.number, span.chunk, span.name};
  }

  void Add(const PhaseSpan& span, int64_t launch_ns, const PhaseWorker& worker, RankTrace& rank) {
    const std::string& name = names_[span.name];
    const std::optional<Transfer> transfer = TransferOf(name, span.lane);
    const bool communicates = transfer || (span.lane != kComputeLane && span.lane != kMiscLane);
    const auto correlation = static_cast<uint32_t>(rank.activities.size() + 1);
    // A receive runs beside the send that it was fused with.
    const uint32_t stream = transfer && transfer->function == pb::FUNCTION_RECV ? uint32_t{kLaneCount} : span.lane;
    const uint32_t kernel = rank.names.Id(communicates ? absl::StrCat(name, kTransferSuffix) : name, notes_);
    rank.activities.push_back({span.start_ns, span.duration_ns, pb::ACTIVITY_KERNEL, kernel, 0, stream, correlation});
    rank.launches.push_back({launch_ns, kWorkerThread, correlation});
    rank.ranges.push_back({launch_ns - 1, 2, kWorkerThread, rank.range_names.Id(name, notes_)});
    if (!transfer || !grid_) return;

    uint32_t& communicator = communicators_[transfer->group];
    if (communicator == 0) {
      const auto [group_name, members] = GroupOf(transfer->group, worker);
      if (std::ranges::count(members, GlobalRank{rank.process.rank()}) != 1) return;
      communicator = AddCommunicator(rank, group_name, group_name, members);
    }
    CommunicationCall& call = rank.calls.emplace_back();
    call.operation = {launch_ns, communicator, static_cast<uint8_t>(transfer->function)};
    call.operation.thread = kWorkerThread;
    call.operation.correlation = correlation;
    // In an interleaved pipeline the last stage sends on to the first.
    if (transfer->stage_offset != 0) call.operation.peer = (worker.pp + transfer->stage_offset + grid_->pp) % grid_->pp;
    call.start_ns = span.start_ns;
    call.end_ns = span.start_ns + span.duration_ns;
    call.stated_sequence = std::ranges::lower_bound(operation_keys_, KeyOf(span, *transfer)) - operation_keys_.begin();
    call.barrier = CommunicationCall::kNo;
  }

  std::pair<std::string_view, std::vector<GlobalRank>> GroupOf(WorkerGroup group, const PhaseWorker& worker) const {
    const WorkerGrid& grid = *grid_;
    std::vector<GlobalRank> members;
    switch (group) {
      case WorkerGroup::kPipeline:
        for (int p = 0; p < grid.pp; ++p) members.push_back(grid.RankAt(p, worker.dp, worker.tp));
        return {"pp", members};
      case WorkerGroup::kData:
        for (int d = 0; d < grid.dp; ++d) members.push_back(grid.RankAt(worker.pp, d, worker.tp));
        return {"dp", members};
      case WorkerGroup::kTensor:
        for (int t = 0; t < grid.tp; ++t) members.push_back(grid.RankAt(worker.pp, worker.dp, t));
        return {"tp", members};
      case WorkerGroup::kEmbedding:
        members.push_back(grid.RankAt(0, worker.dp, worker.tp));
        if (grid.pp > 1) members.push_back(grid.RankAt(grid.pp - 1, worker.dp, worker.tp));
        return {"embedding", members};
      case WorkerGroup::kWorld:
        break;
    }
    for (const auto& [rank, other] : workers_) members.push_back(GlobalRank{rank});
    return {"world", members};
  }

  const std::map<int, PhaseWorker>& workers_;
  const std::optional<WorkerGrid> grid_;
  const std::vector<std::string>& names_;
  CountedNotes& notes_;
  std::vector<OperationKey> operation_keys_;
  std::map<WorkerGroup, uint32_t> communicators_;  // Of the worker being converted.
};

class NdtimelineReader final : public ChromeEventReader {
 public:
  absl::StatusOr<bool> AddEvent(const JsonObject& event) override;
  void AddMetadata(const JsonObject& event, const JsonObject& args) override;
  absl::StatusOr<Trace> Finish(std::string_view file_name) override;

 private:
  Trace trace_;
  JsonObject args_;
  NameTable names_;
  std::map<int, PhaseWorker> workers_;  // By global rank.
  uint64_t other_spans_ = 0;
};

absl::StatusOr<bool> NdtimelineReader::AddEvent(const JsonObject& event) {
  args_.Parse(event["args"].text);
  const std::optional<int64_t> step = args_["step"].Integer();
  const std::optional<int64_t> number = args_["seq_id"].Integer();
  const int64_t thread = event["tid"].Integer().value_or(-1);
  const std::optional<int64_t> start_ns = event["ts"].Nanoseconds();
  const std::optional<int64_t> duration_ns = event["dur"].Nanoseconds();
  if (!step || !number || thread < 0 || !start_ns || *start_ns > kMaxTime / 3 * 2 || *start_ns < -kMaxDuration ||
      !duration_ns || *duration_ns > kMaxDuration) {
    ++other_spans_;
    return step && number;
  }
  NDT_RETURN_IF_ERROR(CheckRank(thread / kLaneCount));
  if (*duration_ns < 0) ++trace_.counted_notes["span(s) have a negative duration, which was set to zero"];
  if (*duration_ns == 0) ++trace_.counted_notes["span(s) have a duration of zero"];
  PhaseWorker& worker = workers_[thread / kLaneCount];
  worker.dp = event["pid"].Integer().value_or(-1);
  worker.spans.push_back(
      {*start_ns, std::max<int64_t>(*duration_ns, 0), *step, args_["model_chunk"].Integer().value_or(-1), *number,
       names_.Id(event["name"].text, trace_.counted_notes), static_cast<uint32_t>(thread % kLaneCount)});
  return true;
}

void NdtimelineReader::AddMetadata(const JsonObject& event, const JsonObject& args) {
  const int64_t id = event["tid"].Integer().value_or(-1);
  const std::string_view label = args["name"].text;
  if (id < 0 || id / kLaneCount >= kMaxRanks || !label.starts_with("PP rank ")) return;
  const auto number_after = [&](std::string_view words) {
    const size_t at = label.find(words);
    if (at == std::string_view::npos) return int64_t{-1};
    const std::string_view rest = label.substr(at + words.size());
    return JsonText{rest.substr(0, rest.find(','))}.Integer().value_or(-1);
  };
  PhaseWorker& worker = workers_[id / kLaneCount];
  worker.pp = number_after("PP rank ");
  worker.tp = number_after("TP rank ");
}

absl::StatusOr<Trace> NdtimelineReader::Finish(std::string_view /*file_name*/) {
  for (auto& [rank, worker] : workers_) {
    RemoveWildSpans(worker);
    other_spans_ += worker.wild_spans;
  }
  std::erase_if(workers_, [](const auto& worker) { return worker.second.spans.empty(); });
  if (workers_.empty()) return absl::DataLossError("has no span with a usable time and thread");
  if (other_spans_ > 0)
    trace_.counted_notes["span(s) with no step, seq_id or usable time were left out"] = other_spans_;

  // Launches come before the first span, and times in a capture are positive.
  int64_t shift_ns = 0;
  for (const auto& [rank, worker] : workers_) {
    for (const PhaseSpan& span : worker.spans) shift_ns = std::max(shift_ns, kSecond - span.start_ns);
  }
  for (auto& [rank, worker] : workers_) {
    for (PhaseSpan& span : worker.spans) span.start_ns += shift_ns;
    // Fused transfers start together. By name, both ends list them in the same order.
    std::ranges::stable_sort(worker.spans, {}, [&](const PhaseSpan& span) {
      return std::tie(span.start_ns, span.duration_ns, names_.names()[span.name]);
    });
  }

  std::optional<WorkerGrid> grid = FindGrid(workers_);
  if (grid) {
    const std::string pp = absl::StrCat("pp=", grid->pp, ",");
    const std::string dp = absl::StrCat("dp=", grid->dp, ",");
    trace_.mesh = absl::StrCat(grid->stages_outermost ? pp + dp : dp + pp, "tp=", grid->tp);
    if (grid->tp > 1 && !ShowsTensorParallelism(workers_, names_)) {
      trace_.mesh += "?";
      trace_.notes.push_back(absl::StrCat("the file has one rank in ", grid->tp,
                                          ", and does not show that the others are "
                                          "tensor ranks; they may split the sequence. Give --mesh to say"));
    }
    if (workers_.size() * (workers_.size() + grid->pp + grid->dp + grid->tp) > kMaxListedMembers) {
      trace_.notes.emplace_back("the file has too many workers to pair their transfers; import fewer replicas");
      grid.reset();
    }
  } else {
    trace_.notes.emplace_back("the threads' names and ids form no mesh, so transfers are not paired across ranks");
  }
  WorkerConverter converter(workers_, grid, names_, trace_.counted_notes);
  for (const auto& [rank, worker] : workers_) trace_.ranks.push_back(converter.Convert(rank, worker));
  trace_.notes.emplace_back(
      "ndtimeline records phases: each span stands as one kernel, with a made-up launch and no message size");
  return std::move(trace_);
}

}  // namespace

Importer NdtimelineImporter() {
  return {
      .source = "ndtimeline",
      .tool = "ndtimeline",
      .a_file = "an ndtimeline file",
      .capabilities =
          {.every_kernel = false, .launches = false, .waits = false, .continuous_time = false, .counts_losses = false},
      .file_holds_whole_job = true,
      .make_event_reader = []() -> std::unique_ptr<ChromeEventReader> { return std::make_unique<NdtimelineReader>(); },
      .event_writer = "ndtimeline"};
}

}  // namespace ndtrace
