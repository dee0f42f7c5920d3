#include "daemon/store/spool.h"

#include <algorithm>
#include <chrono>

#include "base/status.h"

namespace ndtrace {
namespace {

// Enough to span the time for which CUPTI may hold a record back.
constexpr int kCarriedClockSamples = 32;
constexpr int kCarriedNotes = 16;
constexpr size_t kMaxNoteBytes = 1024;

void Carry(const pb::Meta& meta, pb::Meta& carried) {
  for (int i = std::max(0, meta.clock_size() - kCarriedClockSamples); i < meta.clock_size(); ++i) {
    *carried.add_clock() = meta.clock(i);
  }
  carried.mutable_clock()->DeleteSubrange(0, std::max(0, carried.clock_size() - kCarriedClockSamples));
  for (const std::string& note : meta.notes()) {
    if (carried.notes_size() < kCarriedNotes) carried.add_notes(note.substr(0, kMaxNoteBytes));
  }
  if (meta.begin_ns() != 0) carried.set_begin_ns(meta.begin_ns());
}

template <typename Message>
void CountBlock(const BlockReader& segment, const Block& block, RecordCounts& counts) {
  Message message;
  if (!segment.Read(block, message).ok()) return;
  const Extent extent = Measure(message).value_or(Extent());
  for (size_t kind = 0; kind < counts.size(); ++kind) counts[kind] += extent.counts[kind];
}

// What a segment and all before it hold. Nothing if its opening block is lost.
std::optional<RecordCounts> StoredThrough(const std::filesystem::path& path, pb::Meta& carried) {
  const absl::StatusOr<BlockReader> segment = BlockReader::Open(path);
  pb::Meta meta;
  if (!segment.ok() || segment->blocks().empty() || !segment->Read(segment->blocks()[0], meta).ok())
    return std::nullopt;
  RecordCounts counts{};
  std::copy_n(meta.stored_before().begin(), std::min<size_t>(counts.size(), meta.stored_before_size()), counts.begin());
  for (const Block& block : segment->blocks()) {
    if (block.type == pb::BLOCK_META && segment->Read(block, meta).ok()) Carry(meta, carried);
    if (block.type == pb::BLOCK_LEDGER) CountBlock<pb::Ledger>(*segment, block, counts);
    if (block.type == pb::BLOCK_LAUNCHES) CountBlock<pb::Launches>(*segment, block, counts);
    if (block.type == pb::BLOCK_DEVICE) CountBlock<pb::DeviceRecords>(*segment, block, counts);
  }
  return counts;
}

}  // namespace

Spool::Options Spool::Options::Keeping(int64_t keep_ns) {
  Options options{.keep_ns = keep_ns};
  if (keep_ns != 0) options.segment_ns = std::clamp(keep_ns / 4, 250 * kMillisecond, options.segment_ns);
  return options;
}

void Spool::TakeOver(const ProcessFiles& files, int64_t now_ns) {
  next_segment_ = files.next_segment;
  // Readers go by the oldest segment's stored_before, so it matters only where segments are removed.
  if (options_.keep_ns == 0) return;
  for (const std::filesystem::path& path : files.segments) {
    std::error_code error;
    const auto written = std::filesystem::last_write_time(path, error);
    const std::chrono::nanoseconds age = std::filesystem::file_time_type::clock::now() - written;
    if (!error) kept_.push_back({path, now_ns - std::max<int64_t>(age.count(), 0)});
  }
  std::optional<RecordCounts> stored;
  for (size_t i = kept_.size(); !stored && i-- > 0;) stored = StoredThrough(kept_[i].path, carried_);
  stored_ = stored.value_or(RecordCounts());
}

bool Spool::SegmentIsFull(bool has_records, int64_t now_ns) const {
  if (writer_->bytes() >= options_.segment_bytes) return true;
  if (options_.keep_ns == 0) return now_ns - opened_ns_ >= options_.segment_ns;
  // A host's ranks all rotate at the same times.
  return has_records && now_ns / options_.segment_ns != opened_ns_ / options_.segment_ns;
}

void Spool::RemoveOldSegments(int64_t now_ns) {
  // A pause ages them by one segment at most, or the records that `stop` forces out of a hung job would push out the
  // window that led up to the hang.
  const int64_t pause_ns = std::max<int64_t>(now_ns - kept_.back().written_ns - options_.segment_ns, 0);
  for (Kept& each : kept_) each.written_ns += pause_ns;
  // The newest stays, since it holds the totals.
  for (; kept_.size() > 1 && now_ns - kept_.front().written_ns >= options_.keep_ns; kept_.pop_front()) {
    unlink(kept_.front().path.c_str());
  }
}

absl::Status Spool::Append(const pb::Records& records, int64_t now_ns) {
  NDT_ASSIGN_OR_RETURN(const Extent ledger, Measure(records.ledger()));
  NDT_ASSIGN_OR_RETURN(const Extent launches, Measure(records.launches()));
  NDT_ASSIGN_OR_RETURN(const Extent device, Measure(records.device()));
  Carry(records.meta(), carried_);

  const bool has_records = !ledger.starts.empty() || !launches.starts.empty() || !device.starts.empty();
  if (!has_records && records.meta().end_ns() == 0 && !kept_.empty() &&
      now_ns - kept_.back().written_ns >= options_.keep_ns) {
    // Heartbeats alone would grow without end. What they define opens the next segment.
    CloseSegment();
    return absl::OkStatus();
  }
  if (writer_ && SegmentIsFull(has_records, now_ns)) CloseSegment();
  // Before anything is written, as the disk may be full.
  if (has_records && !kept_.empty()) RemoveOldSegments(now_ns);
  if (!writer_) NDT_RETURN_IF_ERROR(OpenSegment(now_ns));
  if (has_records && !kept_.empty()) kept_.back().written_ns = now_ns;
  // Totals go before the records that they cover, so that a cut between the two shows as a loss.
  if (records.meta().ByteSizeLong() > 0) {
    if (absl::Status status = Write(pb::BLOCK_META, records.meta(), {}); !status.ok()) {
      CloseSegment();
      return status;
    }
  }
  if (!ledger.starts.empty()) NDT_RETURN_IF_ERROR(Write(pb::BLOCK_LEDGER, records.ledger(), ledger));
  if (!launches.starts.empty()) NDT_RETURN_IF_ERROR(Write(pb::BLOCK_LAUNCHES, records.launches(), launches));
  if (!device.starts.empty()) NDT_RETURN_IF_ERROR(Write(pb::BLOCK_DEVICE, records.device(), device));
  return absl::OkStatus();
}

absl::Status Spool::OpenSegment(int64_t now_ns) {
  pb::Meta opening = carried_;
  copy_definitions_(opening);
  const std::filesystem::path path = SegmentPath(part_, opening.process().instance(), next_segment_);
  NDT_ASSIGN_OR_RETURN(writer_, BlockWriter::Create(path));
  opening.mutable_stored_before()->Assign(stored_.begin(), stored_.end());
  if (absl::Status status = writer_->Append(pb::BLOCK_META, opening); !status.ok()) {
    CloseSegment();
    unlink(path.c_str());
    return status;
  }
  bytes_ += writer_->bytes();
  ++next_segment_;
  if (options_.keep_ns != 0) kept_.push_back({path, now_ns});
  opened_ns_ = now_ns;
  return absl::OkStatus();
}

absl::Status Spool::Write(pb::BlockType type, const google::protobuf::MessageLite& message, const Extent& extent) {
  const uint64_t before = writer_->bytes();
  NDT_RETURN_IF_ERROR(writer_->Append(type, message, extent.starts));
  bytes_ += writer_->bytes() - before;
  for (size_t kind = 0; kind < stored_.size(); ++kind) stored_[kind] += extent.counts[kind];
  return absl::OkStatus();
}

}  // namespace ndtrace
