#include "daemon/store/process_reader.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/sorting.h"
#include "base/status.h"
#include "daemon/store/wild_times.h"
#include "proto/packed_columns.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxReaderWarnings = 8;
// Far more launches than CUDA lets a host run ahead by.
constexpr size_t kLaunchesKept = size_t{1} << 18;
// No activity that was timed rightly lies this far outside its recording.
constexpr int64_t kRecordingMarginNs = 30 * kSecond;

// For each block, the earliest time in it or in any later one.
std::vector<int64_t> EarliestFromHere(const auto& blocks, auto earliest) {
  std::vector<int64_t> times(blocks.size() + 1, std::numeric_limits<int64_t>::max());
  for (size_t i = blocks.size(); i-- > 0;) times[i] = std::min(times[i + 1], earliest(blocks[i]));
  return times;
}

// Negative values are the largest of all here.
bool InRange(uint64_t time, uint64_t duration) { return time <= kMaxTime && duration <= kMaxDuration; }

}  // namespace

// Correlation ids wrap at 2^32, and those that are read together lie far closer than that.
class Unwrapper {
 public:
  int64_t operator()(uint32_t id) {
    last_ = last_ == 0 ? (int64_t{1} << 32) + id : last_ + static_cast<int32_t>(id - static_cast<uint32_t>(last_));
    return last_;
  }

 private:
  int64_t last_ = 0;
};

// The launches around the activities that are being read.
class ProcessReader::LaunchWindow {
 public:
  explicit LaunchWindow(ProcessReader& reader)
      : reader_(reader),
        earliest_(
            EarliestFromHere(reader.launch_blocks_, [](const SegmentBlock& l) { return l.block.times.earliest; })) {}

  void ReadUpTo(int64_t time_ns) {
    if (launches_.size() > 2 * kLaunchesKept) launches_.erase(launches_.begin(), launches_.end() - kLaunchesKept);
    for (; next_block_ < reader_.launch_blocks_.size() && earliest_[next_block_] <= time_ns; ++next_block_) {
      reader_.ReadLaunches(reader_.launch_blocks_[next_block_], rows_);
      const size_t sorted = launches_.size();
      for (const Launch& row : rows_) launches_.push_back({unwrap_(row.correlation), row.time_ns, row.thread});
      SortMostlySorted(launches_, sorted, [](const Entry& a, const Entry& b) { return a.order < b.order; });
    }
  }

  void Join(Work& work) {
    work.order = unwrap_(work.correlation());
    // Nearly always the launch after the one before.
    if (++cursor_ >= launches_.size() || launches_[cursor_].order != work.order) {
      cursor_ = std::ranges::lower_bound(launches_, work.order, {}, &Entry::order) - launches_.begin();
    }
    if (cursor_ == launches_.size() || launches_[cursor_].order != work.order) return;
    work.launch_ns = launches_[cursor_].time_ns;
    work.thread = launches_[cursor_].thread;
    if (work.graph_node != 0) --cursor_;  // A graph's kernels share one launch.
  }

 private:
  struct Entry {
    int64_t order;
    int64_t time_ns;
    uint32_t thread;
  };

  ProcessReader& reader_;
  const std::vector<int64_t> earliest_;
  size_t next_block_ = 0;
  std::vector<Launch> rows_;
  std::vector<Entry> launches_;
  size_t cursor_ = 0;
  Unwrapper unwrap_;
};

absl::StatusOr<ProcessReader> ProcessReader::Open(std::span<const std::filesystem::path> segments) {
  ProcessReader reader;
  std::vector<pb::ClockSample> samples;
  for (const std::filesystem::path& path : segments) {
    absl::StatusOr<BlockReader> segment = BlockReader::Open(path);
    if (absl::IsUnimplemented(segment.status())) return segment.status();
    if (!segment.ok()) {
      reader.Warn(absl::StrCat(segment.status().message()));
      continue;
    }
    if (!segment->damage().empty()) reader.Warn(segment->damage());
    reader.segments_.push_back(*std::move(segment));
    for (const Block& block : reader.segments_.back().blocks()) {
      const SegmentBlock where{reader.segments_.size() - 1, block, samples.empty() ? 0 : samples.back().monotonic_ns()};
      if (block.type == pb::BLOCK_META) reader.ReadMeta(where, samples);
      if (block.type == pb::BLOCK_LEDGER) reader.ledger_blocks_.push_back(where);
      if (block.type == pb::BLOCK_LAUNCHES) reader.launch_blocks_.push_back(where);
      if (block.type == pb::BLOCK_DEVICE) reader.device_blocks_.push_back(where);
    }
  }
  // A recording that was cut off has no end, but its clock was sampled until then.
  int64_t end_ns = reader.recording_.end_ns();
  for (const pb::ClockSample& sample : samples) end_ns = std::max(end_ns, std::min(sample.monotonic_ns(), kMaxTime));
  reader.recorded_.Add(reader.recording_.begin_ns() - kRecordingMarginNs);
  reader.recorded_.Add(end_ns > reader.recording_.begin_ns() ? end_ns + kRecordingMarginNs : kMaxTime + kMaxDuration);
  reader.clock_ = DeviceClock(std::move(samples));
  if (reader.clock_.jumps() > 0) reader.Warn("CUPTI's clock jumped, so kernels near that moment may be misplaced");
  return reader;
}

void ProcessReader::ReadMeta(const SegmentBlock& where, std::vector<pb::ClockSample>& samples) {
  pb::Meta meta;
  if (!Read(where, meta)) return;
  Accept(where, definitions_.Merge(meta));
  // A thread's name comes with its first launch, or one batch later.
  if (!launch_blocks_.empty() && !meta.threads().empty()) {
    threads_named_ns_ = std::max(threads_named_ns_, launch_blocks_.back().block.times.earliest);
  }
  for (const pb::Thread& thread : meta.threads())
    threads_.Set(thread.id(), threads_named_ns_, IsAutogradThread(thread.name()));
  samples.insert(samples.end(), meta.clock().begin(), meta.clock().end());
  if (!meta.tallies().empty()) *recording_.mutable_tallies() = meta.tallies();
  for (const std::string& note : meta.notes()) {
    const auto& notes = recording_.notes();
    if (notes.size() < kMaxReaderWarnings && std::find(notes.begin(), notes.end(), note) == notes.end()) {
      recording_.add_notes(note);
    }
  }
  if (meta.begin_ns() > 0 && meta.begin_ns() <= kMaxTime) recording_.set_begin_ns(meta.begin_ns());
  if (meta.end_ns() > 0 && meta.end_ns() <= kMaxTime) recording_.set_end_ns(meta.end_ns());
  if (recording_.stored_before().empty()) *recording_.mutable_stored_before() = meta.stored_before();
}

bool ProcessReader::Read(const SegmentBlock& where, google::protobuf::MessageLite& message) {
  const absl::Status status = segments_[where.segment].Read(where.block, message);
  if (!status.ok()) Warn(absl::StrCat(status.message()));
  return status.ok();
}

bool ProcessReader::Accept(const SegmentBlock& where, const absl::Status& status) {
  if (!status.ok()) Warn(absl::StrCat(segments_[where.segment].path().string(), ": ", status.message()));
  return status.ok();
}

std::string ProcessReader::ReadSerialized(const SegmentBlock& where) {
  absl::StatusOr<std::string> block = segments_[where.segment].ReadSerialized(where.block);
  if (!block.ok()) Warn(absl::StrCat(block.status().message()));
  return std::move(block).value_or("");
}

void ProcessReader::ReadLaunches(const SegmentBlock& where, std::vector<Launch>& launches) {
  launches.clear();
  const auto in_range = [](const Launch& launch) { return InRange(launch.time_ns, 0); };
  Accept(where, DecodePackedRows(ReadSerialized(where), launches, in_range));
  stored_[pb::RECORD_LAUNCH] += launches.size();
}

void ProcessReader::ReadDevice(const SegmentBlock& where, std::vector<Activity>& activities,
                               std::vector<ApiCall>& calls) {
  activities.clear();
  calls.clear();
  const auto in_range = [](const auto& row) { return InRange(row.start, row.duration); };
  const absl::Status status = ForEachField(ReadSerialized(where), [&](int number, std::string_view bytes) {
    if (number == pb::DeviceRecords::kActivitiesFieldNumber) return DecodePackedRows(bytes, activities, in_range);
    return number == pb::DeviceRecords::kApiCallsFieldNumber ? DecodePackedRows(bytes, calls, in_range)
                                                             : absl::OkStatus();
  });
  if (Accept(where, status)) return;
  activities.clear();
  calls.clear();
}

void ProcessReader::Warn(const std::string& warning) {
  if (warnings_.size() < kMaxReaderWarnings && std::ranges::find(warnings_, warning) == warnings_.end()) {
    warnings_.push_back(warning);
  }
}

Ledger ProcessReader::ReadLedger() {
  stored_[pb::RECORD_OPERATION] = stored_[pb::RECORD_RANGE] = stored_[pb::RECORD_STACK] = 0;
  Ledger ledger{.threads = threads_};
  absl::flat_hash_map<std::string, uint32_t> name_ids;
  absl::flat_hash_map<std::tuple<uint32_t, uint64_t, bool>, size_t> open;
  int64_t last_ns = recording_.end_ns();
  pb::Ledger message;
  for (const SegmentBlock& where : ledger_blocks_) {
    if (!Read(where, message)) continue;
    const absl::StatusOr<Extent> extent = Measure(message);
    if (!Accept(where, extent.status())) continue;
    for (const pb::RecordKind kind : {pb::RECORD_OPERATION, pb::RECORD_RANGE}) stored_[kind] += extent->counts[kind];
    if (Accept(where, ledger.stacks.Append(message.stacks())))
      stored_[pb::RECORD_STACK] += extent->counts[pb::RECORD_STACK];
    std::vector<RangeEvent> events;
    DecodeRows(message.operations(), ledger.operations).IgnoreError();
    DecodeRows(message.plan_launches(), ledger.plan_launches).IgnoreError();
    DecodeRows(message.graph_nodes(), ledger.graph_nodes).IgnoreError();
    DecodeRows(message.call_sites(), ledger.call_sites).IgnoreError();
    DecodeRows(message.ranges(), events).IgnoreError();
    for (const RangeEvent& event : events) {
      last_ns = std::max(last_ns, event.time_ns);
      const uint32_t thread = event.stacked ? event.thread : 0;
      const std::tuple key(thread, event.key, event.stacked);
      if (event.name > 0 && event.name <= message.ranges().names_size()) {
        const auto [id, is_new] = name_ids.try_emplace(message.ranges().names(event.name - 1), name_ids.size());
        if (is_new) ledger.range_names.push_back(id->first);
        // If one is open under this key, its end was lost; it keeps a negative duration and is removed below.
        open[key] = ledger.ranges.size();
        ledger.ranges.push_back({event.time_ns, -1, thread, id->second});
      } else if (const auto begun = open.extract(key)) {
        Range& range = ledger.ranges[begun.mapped()];
        range.duration_ns = event.time_ns - range.begin_ns;
      }
    }
  }
  for (const auto& [key, index] : open) {
    ledger.ranges[index].duration_ns = last_ns - ledger.ranges[index].begin_ns;
    ledger.ranges[index].open = true;
  }
  std::erase_if(ledger.ranges, [](const Range& range) { return range.duration_ns < 0; });
  std::stable_sort(ledger.ranges.begin(), ledger.ranges.end(), [](const Range& a, const Range& b) {
    return std::tie(a.begin_ns, b.duration_ns) < std::tie(b.begin_ns, a.duration_ns);
  });
  std::stable_sort(ledger.stacks.rows.begin(), ledger.stacks.rows.end(),
                   [](const StackSample& a, const StackSample& b) { return a.time_ns < b.time_ns; });
  return ledger;
}

void ProcessReader::ReadWork(const std::function<void(std::span<const Work>)>& consume) {
  stored_[pb::RECORD_ACTIVITY] = stored_[pb::RECORD_LAUNCH] = stored_[pb::RECORD_API_CALL] = 0;
  // A block that spans a jump of the clock has its earliest time at either end.
  const std::vector<int64_t> earliest = EarliestFromHere(device_blocks_, [&](const SegmentBlock& l) {
    const auto map = [&](int64_t time) {
      return clock_.ToMonotonic(std::clamp<int64_t>(time, 0, kMaxTime), l.seen_ns);
    };
    return std::min(map(l.block.times.earliest), map(l.block.times.latest));
  });
  // A kernel may seem to start before its launch by the clocks' error.
  constexpr int64_t kLaunchMarginNs = 1'000'000;
  constexpr size_t kWorkPerCall = 16'384;
  wild_activities_ = 0;
  LaunchWindow launches(*this);
  std::vector<Activity> rows;
  std::vector<ApiCall> calls;
  std::vector<Work> pending;
  for (size_t i = 0; i < device_blocks_.size(); ++i) {
    ReadDevice(device_blocks_[i], rows, calls);
    // An importer checks its own times, and its streams need not be CUDA's.
    if (definitions_.process().cupti_version() != 0) wild_activities_ += RemoveOutOfStreamOrder(rows).size();
    stored_[pb::RECORD_API_CALL] += calls.size();
    const size_t sorted = pending.size();
    for (const Activity& row : rows) {
      const int64_t start_ns = clock_.ToMonotonic(row.start, device_blocks_[i].seen_ns);
      const int64_t end_ns = start_ns + clock_.Scale(row.duration, start_ns);
      if (start_ns < recorded_.earliest || end_ns > recorded_.latest) {
        ++wild_activities_;
        continue;
      }
      pending.push_back({start_ns, end_ns, 0, row.correlation, row.size, row.graph_node, row.name, row.device,
                         row.stream, 0, row.kind, row.unfinished});
    }
    stored_[pb::RECORD_ACTIVITY] += pending.size() - sorted;
    SortMostlySorted(pending, sorted, [](const Work& a, const Work& b) { return a.start_ns < b.start_ns; });
    const size_t ready = std::ranges::upper_bound(pending, earliest[i + 1], {}, &Work::start_ns) - pending.begin();
    for (size_t first = 0; first < ready; first += kWorkPerCall) {
      const std::span<Work> chunk(pending.data() + first, std::min(kWorkPerCall, ready - first));
      launches.ReadUpTo(chunk.back().start_ns + kLaunchMarginNs);
      for (Work& work : chunk) launches.Join(work);
      consume(chunk);
    }
    pending.erase(pending.begin(), pending.begin() + ready);
  }
  // The rest only has to be counted.
  for (const SegmentBlock& where : launch_blocks_) launches.ReadUpTo(where.block.times.earliest);
}

void ProcessReader::ReadApiCalls(const std::function<void(const ApiCall&)>& consume) {
  std::vector<Activity> activities;
  std::vector<ApiCall> calls;
  for (const SegmentBlock& where : device_blocks_) {
    ReadDevice(where, activities, calls);
    for (ApiCall& call : calls) {
      call.start = clock_.ToMonotonic(call.start, where.seen_ns);
      call.duration = clock_.Scale(call.duration, call.start);
      consume(call);
    }
  }
}

}  // namespace ndtrace
