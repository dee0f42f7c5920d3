#include "daemon/output/tables/schema.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace ndtrace {
namespace {

using ColumnList = std::vector<TableColumn>;

// `row` is the TableRow. The value is worked out only if the condition holds, and is NULL otherwise.
#define NDT_CELL(name, type, Held, condition, value)                                                     \
  TableColumn {                                                                                          \
    name, TableColumn::type,                                                                             \
        [](const TableRow& row) { return (condition) ? Cell(std::in_place_type<Held>, value) : Cell(); } \
  }
#define NDT_BOOLEAN(name, value) NDT_CELL(name, kBoolean, bool, true, value)
#define NDT_INTEGER_IF(condition, name, value) NDT_CELL(name, kInteger, int64_t, condition, value)
#define NDT_INTEGER(name, value) NDT_INTEGER_IF(true, name, value)
#define NDT_NUMBER(name, value) NDT_INTEGER_IF((value) >= 0, name, value)  // Negative for unknown.
#define NDT_TEXT_IF(condition, name, value) NDT_CELL(name, kText, std::string_view, condition, value)
#define NDT_TEXT(name, value) NDT_TEXT_IF(!(value).empty(), name, value)
#define NDT_USERS_TEXT(name, value) NDT_CELL(name, kText, std::string, !(value).empty(), Printable(value))

const Span& KernelOf(const TableRow& row) { return row.data->digest.spans[row.kernel.value_or(0)]; }
const SpanOperation& OperationOf(const TableRow& row) { return row.data->digest.operations[row.operation]; }
const Match& MatchOf(const TableRow& row) { return row.data->matches[row.operation]; }
const pb::Manifest& ManifestOf(const TableRow& row) { return row.timeline().capture.parts[row.rank().part].manifest; }
int CoordinateOf(const TableRow& row, Axis axis) { return row.timeline().mesh.Coordinate(row.rank().rank, axis); }
bool Waited(const TableRow& row) { return row.label.matched && row.start_ns; }

int64_t StartUnixNs(const TableRow& row) {
  const Part& part = row.timeline().capture.parts[row.rank().part];
  return row.head().first_start_ns() + part.Entry(row.rank().files.instance).to_host_ns() +
         part.manifest.host_to_wall_ns();
}

int64_t SumOverPass(const TableRow& row, int64_t Span::*field) {
  int64_t sum = 0;
  for (uint32_t span = row.pass->first_span; span < row.pass->end_span; ++span) {
    sum += row.data->digest.spans[span].*field;
  }
  return sum;
}

std::string_view HowMatched(const TableRow& row) {
  if (!row.label.matched) return "none";
  return row.data->MatchedOnAllRanks(row.kernel.value_or(0)) ? "whole" : "partial";
}

int CommunicatorSize(const TableRow& row) {
  const int group = MatchOf(row).group;
  return group >= 0 && row.timeline().groups[group].size_known ? row.timeline().groups[group].size() : -1;
}

Cell BusBandwidth(const TableRow& row) {
  const std::optional<Bandwidth> bandwidth = row.timeline().BandwidthOf(*row.data, row.kernel.value_or(0));
  return bandwidth && row.start_ns && bandwidth->bus > 0 ? Cell(bandwidth->bus) : Cell();
}

ColumnList Joined(std::initializer_list<ColumnList> lists) {
  ColumnList all = {NDT_TEXT("job", row.source.job), NDT_TEXT("host", row.source.hosts[row.rank().part]),
                    NDT_TEXT("capture", row.source.capture), NDT_INTEGER("rank", row.rank().rank)};
  for (const ColumnList& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

ColumnList TimeColumns(const char* duration = "duration_ns") {
  return {NDT_INTEGER_IF(row.start_ns, "start_ns", *row.start_ns),
          NDT_INTEGER_IF(row.start_ns, "end_ns", *row.start_ns + row.duration_ns),
          NDT_INTEGER_IF(row.start_ns, duration, row.duration_ns)};
}

ColumnList LaunchColumn() { return {NDT_INTEGER_IF(row.launch_ns, "launch_ns", *row.launch_ns)}; }

ColumnList StepColumns() {
  return {NDT_NUMBER("step", row.step),
          NDT_CELL("warm_up", kBoolean, bool, row.step >= 0, row.timeline().steps[row.step].warm_up)};
}

ColumnList LabelColumns() {
  return {NDT_NUMBER("microbatch", row.label.microbatch),
          NDT_TEXT_IF(row.labelled, "phase", PhaseName(row.label.phase)),
          NDT_TEXT_IF(row.labelled, "phase_source", SourceName(row.label.source))};
}

ColumnList ScheduleColumns() {
  return {
      NDT_INTEGER_IF(row.label.microbatch >= 0, "chunk", row.label.chunk),
      NDT_TEXT_IF(row.pass && row.pass->phase == Phase::kBackward, "gradients", GradientsName(row.pass->gradients))};
}

ColumnList CommunicationColumns() {
  return {NDT_TEXT_IF(row.label.axis != kNoAxis, "axis", AxisName(row.label.axis)),
          NDT_TEXT_IF(row.kernel, "matched", HowMatched(row)),
          NDT_INTEGER_IF(Waited(row), "wait_ns", row.label.wait_ns),
          NDT_INTEGER_IF(Waited(row), "transfer_ns", row.duration_ns - row.label.wait_ns),
          NDT_INTEGER_IF(Waited(row) && row.label.wait_ns > 0 && row.label.waited_for >= 0, "waited_for",
                         row.timeline().ranks[row.label.waited_for].rank),
          NDT_INTEGER_IF(row.kernel && row.start_ns, "exposed_ns", KernelOf(row).exposed_ns)};
}

ColumnList RankColumns() {
  const ColumnList identity = {NDT_TEXT("job_name", row.source.job),
                               NDT_TEXT("host_name", row.source.hosts[row.rank().part]),
                               NDT_INTEGER("world_size", row.timeline().mesh.world_size),
                               NDT_TEXT("rank_source", row.rank().rank_source),
                               NDT_USERS_TEXT("gpu_uuid", row.rank().gpu_uuid),
                               NDT_USERS_TEXT("gpu_name", row.rank().gpu_name),
                               NDT_NUMBER("pp", CoordinateOf(row, kPp)),
                               NDT_NUMBER("dp", CoordinateOf(row, kDp)),
                               NDT_NUMBER("cp", CoordinateOf(row, kCp)),
                               NDT_NUMBER("tp", CoordinateOf(row, kTp)),
                               NDT_NUMBER("ep", CoordinateOf(row, kEp))};
  const ColumnList totals = {
      NDT_INTEGER_IF(row.start_ns && ManifestOf(row).host_to_wall_ns() != 0, "start_unix_ns", StartUnixNs(row)),
      NDT_INTEGER("kernels", row.head().kernels()),
      NDT_INTEGER("copies", row.head().copies()),
      NDT_INTEGER("memsets", row.head().memsets()),
      NDT_BOOLEAN("has_kernels", row.source.has_kernels[row.index]),
      NDT_INTEGER("idle_ns", row.head().idle_ns()),
      NDT_INTEGER("compute_ns", row.head().compute_ns()),
      NDT_INTEGER("communication_ns", row.head().communication_ns()),
      NDT_CELL("overlap_ratio", kReal, double, row.head().communication_ns() > 0, row.rank().overlap_ratio()),
      NDT_INTEGER("clock_offset_ns", row.clock().middle_offset_ns),
      NDT_INTEGER_IF(row.clock().bound_ns, "clock_bound_ns", row.clock().bound_ns.value_or(0)),
      NDT_TEXT("clock_source", row.clock().source),
      NDT_INTEGER("lost_records", row.rank().lost_records()),
      NDT_BOOLEAN("complete", row.rank().complete)};
  return Joined({identity, TimeColumns("span_ns"), totals});
}

ColumnList BreakdownColumns() {
  return {
      NDT_INTEGER("compute_kernels", std::llround(row.profile->kernels)),
      NDT_INTEGER("compute_ns", std::llround(row.profile->time.compute)),
      NDT_INTEGER("transfer_ns", std::llround(Sum(row.profile->time.transfer))),
      NDT_INTEGER("wait_ns", std::llround(Sum(row.profile->time.wait))),
      NDT_INTEGER("bubble_ns", std::llround(row.profile->time.bubble)),
      NDT_INTEGER_IF(row.head().method() >= kFirstMethodWithCopies, "copy_ns", std::llround(row.profile->time.copy)),
      NDT_INTEGER("idle_host_ns", std::llround(row.profile->time.idle_host)),
      NDT_INTEGER("idle_stream_ns", std::llround(row.profile->time.idle_stream)),
      NDT_INTEGER("hidden_ns", std::llround(Sum(row.profile->time.hidden)))};
}

ColumnList PassColumns() {
  return {NDT_INTEGER_IF(row.pass != nullptr, "compute_ns", SumOverPass(row, &Span::busy_ns)),
          NDT_INTEGER_IF(row.pass != nullptr, "idle_host_ns", SumOverPass(row, &Span::idle_host_ns))};
}

ColumnList OperationColumns() {
  return {NDT_TEXT("operation", NameAt(kFunctions, OperationOf(row).function)),
          NDT_TEXT("communicator", row.name),
          NDT_NUMBER("communicator_size", CommunicatorSize(row)),
          NDT_INTEGER_IF(MatchOf(row).id != 0, "match_id", static_cast<int64_t>(MatchOf(row).id)),
          NDT_NUMBER("peer", MatchOf(row).peer),
          NDT_INTEGER_IF(OperationOf(row).bytes != 0, "bytes", OperationOf(row).bytes),
          NDT_TEXT("algorithm", NameAt(kAlgorithms, OperationOf(row).algorithm)),
          NDT_TEXT("protocol", NameAt(kProtocols, OperationOf(row).protocol)),
          NDT_BOOLEAN("first_in_kernel", row.operation == row.label.first_operation),
          NDT_BOOLEAN("kernel_inferred", OperationOf(row).has(SpanOperation::kInferredKernel)),
          {"bus_bytes_per_s", TableColumn::kReal, BusBandwidth}};
}

ColumnList ActivityColumns() {
  return {NDT_TEXT("kind", row.kind),
          NDT_TEXT("name", row.name),
          NDT_INTEGER("stream", row.work->stream),
          NDT_INTEGER_IF(row.work->thread != 0, "thread", row.work->thread),
          NDT_INTEGER_IF(row.work->size != 0 && row.work->kind == pb::ACTIVITY_KERNEL, "blocks", row.work->size),
          NDT_INTEGER_IF(row.work->size != 0 && row.work->kind != pb::ACTIVITY_KERNEL, "bytes", row.work->size),
          NDT_BOOLEAN("in_graph", row.work->graph_node != 0)};
}

ColumnList CallSiteColumns() {
  return {NDT_TEXT_IF(row.site != nullptr, "call_site", row.site->frame),
          NDT_TEXT_IF(row.site != nullptr, "stack", row.site->stack)};
}

ColumnList SampleColumns() {
  return {NDT_INTEGER("thread", row.sample->thread), NDT_INTEGER("gpu_waited_ns", row.sample->gpu_waited_ns),
          NDT_BOOLEAN("garbage_collection", row.sample->kind == pb::STACK_GARBAGE_COLLECTION)};
}

ColumnList RangeColumns() {
  return {NDT_TEXT("name", row.name),
          NDT_INTEGER_IF(row.range->thread != 0, "thread", row.range->thread),
          NDT_BOOLEAN("unfinished", row.range->open),
          NDT_INTEGER_IF(row.projected != nullptr, "gpu_start_ns", row.projected->start_ns),
          NDT_INTEGER_IF(row.projected != nullptr, "gpu_end_ns", row.projected->end_ns),
          NDT_INTEGER_IF(row.projected != nullptr, "gpu_busy_ns", row.projected->busy_ns)};
}

// Of a running total since the sample before, unless it was reset.
Cell CounterRise(const TableRow& row) {
  if (!row.counter->cumulative || row.counter_sample == 0) return {};
  const int64_t before = row.counter->samples[row.counter_sample - 1].value,
                now = row.counter->samples[row.counter_sample].value;
  return before >= 0 && now >= before ? Cell(now - before) : Cell();
}

ColumnList CounterColumns() {
  return {NDT_INTEGER_IF(row.start_ns, "time_ns", *row.start_ns),
          NDT_USERS_TEXT("name", row.counter->key.name),
          NDT_INTEGER("value", row.counter->samples[row.counter_sample].value),
          {"rise", TableColumn::kInteger, CounterRise},
          NDT_INTEGER_IF(row.counter->key.thread != 0, "thread", row.counter->key.thread),
          NDT_USERS_TEXT("gpu_uuid", row.counter->key.gpu),
          NDT_USERS_TEXT("port", row.counter->key.port)};
}

}  // namespace

const std::vector<Table>& Tables() {
  static const auto& tables = *new std::vector<Table>{
      {"kernels", ReadKernelRows,
       Joined({StepColumns(), LabelColumns(), LaunchColumn(), TimeColumns(), ActivityColumns(), CallSiteColumns()})},
      {"operations", ReadOperationRows,
       Joined({StepColumns(), LabelColumns(), LaunchColumn(), TimeColumns(), CommunicationColumns(), OperationColumns(),
               CallSiteColumns()})},
      {"ranges", ReadRangeRows, Joined({StepColumns(), TimeColumns(), RangeColumns()})},
      {"stacks", ReadStackRows, Joined({StepColumns(), TimeColumns(), SampleColumns(), CallSiteColumns()})},
      {"phases", ReadPhaseRows,
       Joined(
           {StepColumns(), LabelColumns(), TimeColumns(), PassColumns(), CommunicationColumns(), ScheduleColumns()})},
      {"steps", ReadStepRows,
       Joined({StepColumns(),
               TimeColumns(),
               BreakdownColumns(),
               {NDT_TEXT_IF(row.step >= 0, "kind", StepKindName(row.timeline().steps[row.step].kind))}})},
      {"counters", ReadCounterRows, Joined({StepColumns(), CounterColumns()})},
      {"ranks", ReadRankRow, RankColumns()}};
  return tables;
}

}  // namespace ndtrace
