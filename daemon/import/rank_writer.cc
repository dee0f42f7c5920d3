#include "daemon/import/rank_writer.h"

#include <algorithm>
#include <span>

#include "base/status.h"
#include "daemon/store/spool.h"
#include "daemon/store/wild_times.h"

namespace ndtrace {
namespace {

// One segment holds it all, since nothing is ever removed from an imported capture.
constexpr Spool::Options kOneSegment{.segment_bytes = UINT64_MAX};
constexpr size_t kImportBlockRows = 16'384;

template <typename Row>
absl::Status AppendInBlocks(Spool& spool, std::span<const Row> rows, auto encode) {
  for (size_t first = 0; first < rows.size(); first += kImportBlockRows) {
    pb::Records records;
    encode(rows.subspan(first, std::min(kImportBlockRows, rows.size() - first)), records);
    NDT_RETURN_IF_ERROR(spool.Append(records, 0));
  }
  return absl::OkStatus();
}

void EncodeRanges(std::span<const Range> ranges, const NameTable& names, pb::RangeEvents& columns) {
  absl::flat_hash_map<uint32_t, uint32_t> ids;
  std::vector<RangeEvent> events;
  for (const Range& range : ranges) {
    const auto [id, is_new] = ids.try_emplace(range.name, ids.size() + 1);
    if (is_new) columns.add_names(names.names()[range.name]);
    // Each end follows its beginning at once, so one key serves them all.
    events.push_back({range.begin_ns, range.thread, id->second, 0, true});
    events.push_back({range.begin_ns + range.duration_ns, range.thread, 0, 0, true});
  }
  EncodeRows(events, columns);
}

}  // namespace

absl::StatusOr<WrittenRank> WriteRankRecords(const std::filesystem::path& folder, RankTrace& rank) {
  pb::Meta meta;
  *meta.mutable_process() = rank.process;
  meta.mutable_names()->Assign(rank.names.names().begin(), rank.names.names().end());
  meta.mutable_threads()->Assign(rank.threads.begin(), rank.threads.end());
  meta.mutable_devices()->Assign(rank.devices.begin(), rank.devices.end());
  Definitions definitions;
  NDT_RETURN_IF_ERROR(definitions.Merge(meta));

  std::ranges::stable_sort(rank.activities, {}, &Activity::start);
  std::ranges::stable_sort(rank.launches, {}, &Launch::time_ns);
  Spool spool(folder, definitions, kOneSegment);
  if (definitions.threads().size() < rank.threads.size()) {
    // The definitions keep only the latest.
    pb::Records names;
    names.mutable_meta()->mutable_threads()->Swap(meta.mutable_threads());
    NDT_RETURN_IF_ERROR(spool.Append(names, 0));
  }
  WrittenRank written{.lost_activities = rank.lost_activities, .lacks_activities = rank.lacks_activities};
  const auto append_launches = [&](std::span<const Launch> launches) {
    if (written.times.empty() && !launches.empty()) written.times.Add(launches.front().time_ns);
    return AppendInBlocks(spool, launches,
                          [](auto rows, pb::Records& records) { EncodeRows(rows, *records.mutable_launches()); });
  };
  const auto append_activities = [&](std::span<const Activity> activities) {
    for (const Activity& activity : activities) {
      written.kernels += activity.kind == pb::ACTIVITY_KERNEL;
      written.times.Add(activity.start);
      written.times.Add(activity.start + activity.duration);
    }
    return AppendInBlocks(spool, activities, [](auto rows, pb::Records& records) {
      EncodeRows(rows, *records.mutable_device()->mutable_activities());
    });
  };
  NDT_RETURN_IF_ERROR(rank.launch_stream ? rank.launch_stream(append_launches) : append_launches(rank.launches));
  NDT_RETURN_IF_ERROR(rank.activity_stream ? rank.activity_stream(append_activities)
                                           : append_activities(rank.activities));
  NDT_RETURN_IF_ERROR(AppendInBlocks<Range>(spool, rank.ranges, [&](auto rows, pb::Records& records) {
    EncodeRanges(rows, rank.range_names, *records.mutable_ledger()->mutable_ranges());
  }));

  written.stored = spool.stored();
  for (const Range& range : rank.ranges) {
    written.times.Add(range.begin_ns);
    written.times.Add(range.begin_ns + range.duration_ns);
  }
  return written;
}

absl::Status WriteCalls(const std::filesystem::path& folder, const RankCalls& rank, WrittenRank& written) {
  std::vector<Operation> operations;
  std::vector<CallSite> sites;
  for (const CommunicationCall& call : rank.calls) {
    if (!call.has_kernel()) continue;
    Operation& operation = operations.emplace_back(call.operation);
    operation.plan = operation.group = operation.correlation;
    if (operation.function == pb::FUNCTION_ALL_REDUCE && operation.bytes == operation.element_bytes &&
        call.barrier != CommunicationCall::kUndecided) {
      sites.push_back({operation.time_ns, operation.group, call.barrier == CommunicationCall::kYes});
    }
  }

  pb::Meta meta;
  *meta.mutable_process() = rank.process;
  meta.mutable_communicators()->Assign(rank.communicators.begin(), rank.communicators.end());
  Definitions definitions;
  NDT_RETURN_IF_ERROR(definitions.Merge(meta));
  Spool spool(folder, definitions, kOneSegment, /*first_segment=*/1);
  NDT_RETURN_IF_ERROR(AppendInBlocks<Operation>(spool, operations, [](auto rows, pb::Records& records) {
    EncodeRows(rows, *records.mutable_ledger()->mutable_operations());
  }));
  NDT_RETURN_IF_ERROR(AppendInBlocks<CallSite>(spool, sites, [](auto rows, pb::Records& records) {
    EncodeRows(rows, *records.mutable_ledger()->mutable_call_sites());
  }));

  written.stored[pb::RECORD_OPERATION] = spool.stored()[pb::RECORD_OPERATION];
  for (size_t kind = 0; kind < written.stored.size(); ++kind) {
    pb::Tally& tally = written.tallies.emplace_back();
    const uint64_t lost = kind == pb::RECORD_ACTIVITY ? written.lost_activities : 0;
    tally.set_kind(static_cast<pb::RecordKind>(kind));
    tally.set_produced(written.stored[kind] + lost);
    if (lost > 0) (*tally.mutable_lost())[kNoUsableTime] = lost;
    if (kind == pb::RECORD_ACTIVITY && written.lacks_activities) (*tally.mutable_lost())["uncounted"] = 0;
  }
  pb::Records closing;
  closing.mutable_meta()->mutable_tallies()->Assign(written.tallies.begin(), written.tallies.end());
  closing.mutable_meta()->set_begin_ns(written.times.earliest);
  closing.mutable_meta()->set_end_ns(written.times.latest);
  return spool.Append(closing, 0);
}

}  // namespace ndtrace
