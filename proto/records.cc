#include "proto/records.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace ndtrace {
namespace {

using Column = google::protobuf::RepeatedField<int64_t>;

template <typename Row>
absl::Status AddExtent(const typename Row::Columns& columns, const Column& time_deltas, pb::RecordKind kind,
                       Extent& extent) {
  size_t count = 0;
  NDT_RETURN_IF_ERROR(CountRows<Row>(columns, count));
  extent.counts[kind] += count;
  uint64_t time = 0;
  for (const int64_t delta : time_deltas) {
    time += static_cast<uint64_t>(delta);
    if (time > kMaxTime) return absl::DataLossError("a record's time is out of range");
    extent.starts.Add(static_cast<int64_t>(time));
  }
  return absl::OkStatus();
}

absl::Status CheckDurations(const Column& durations) {
  const bool valid =
      std::all_of(durations.begin(), durations.end(), [](int64_t d) { return d >= 0 && d <= kMaxDuration; });
  return valid ? absl::OkStatus() : absl::DataLossError("a record's duration is out of range");
}

}  // namespace

absl::StatusOr<Extent> Measure(const pb::Ledger& ledger) {
  Extent extent;
  const auto add = [&]<typename Row>(Row /*type*/, const auto& columns, pb::RecordKind kind) {
    return AddExtent<Row>(columns, columns.time_ns(), kind, extent);
  };
  NDT_RETURN_IF_ERROR(add(Operation{}, ledger.operations(), pb::RECORD_OPERATION));
  NDT_RETURN_IF_ERROR(add(PlanLaunch{}, ledger.plan_launches(), pb::RECORD_OPERATION));
  NDT_RETURN_IF_ERROR(add(GraphNode{}, ledger.graph_nodes(), pb::RECORD_OPERATION));
  NDT_RETURN_IF_ERROR(add(CallSite{}, ledger.call_sites(), pb::RECORD_OPERATION));
  NDT_RETURN_IF_ERROR(add(RangeEvent{}, ledger.ranges(), pb::RECORD_RANGE));
  NDT_RETURN_IF_ERROR(add(StackSample{}, ledger.stacks(), pb::RECORD_STACK));
  NDT_RETURN_IF_ERROR(CheckDurations(ledger.stacks().duration_ns()));
  return extent;
}

absl::StatusOr<Extent> Measure(const pb::Launches& launches) {
  Extent extent;
  NDT_RETURN_IF_ERROR(AddExtent<Launch>(launches, launches.time_ns(), pb::RECORD_LAUNCH, extent));
  return extent;
}

absl::StatusOr<Extent> Measure(const pb::DeviceRecords& device) {
  Extent extent;
  const pb::Activities& activities = device.activities();
  const pb::ApiCalls& calls = device.api_calls();
  NDT_RETURN_IF_ERROR(AddExtent<Activity>(activities, activities.start(), pb::RECORD_ACTIVITY, extent));
  NDT_RETURN_IF_ERROR(AddExtent<ApiCall>(calls, calls.start(), pb::RECORD_API_CALL, extent));
  NDT_RETURN_IF_ERROR(CheckDurations(activities.duration()));
  NDT_RETURN_IF_ERROR(CheckDurations(calls.duration()));
  return extent;
}

std::string FormatNcclVersion(int version) {
  // Up to 2.8, the major version counted thousands.
  const int major = version < 10000 ? 1000 : 10000;
  return absl::StrCat(version / major, ".", version % major / 100, ".", version % 100);
}

RecordCounts CountRecords(const pb::Records& records) {
  const pb::Ledger& ledger = records.ledger();
  RecordCounts counts{};
  counts[pb::RECORD_ACTIVITY] = records.device().activities().start_size();
  counts[pb::RECORD_LAUNCH] = records.launches().time_ns_size();
  counts[pb::RECORD_OPERATION] = ledger.operations().time_ns_size() + ledger.plan_launches().time_ns_size() +
                                 ledger.graph_nodes().time_ns_size() + ledger.call_sites().time_ns_size();
  counts[pb::RECORD_RANGE] = ledger.ranges().time_ns_size();
  counts[pb::RECORD_STACK] = ledger.stacks().time_ns_size();
  counts[pb::RECORD_API_CALL] = records.device().api_calls().start_size();
  return counts;
}

}  // namespace ndtrace
