#include "daemon/store/spool.h"

#include <algorithm>

#include "base/status.h"
#include "daemon/store/capture.h"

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

}  // namespace

absl::Status Spool::Append(const pb::Records& records, int64_t now_ns) {
  NDT_ASSIGN_OR_RETURN(const Extent ledger, Measure(records.ledger()));
  NDT_ASSIGN_OR_RETURN(const Extent launches, Measure(records.launches()));
  NDT_ASSIGN_OR_RETURN(const Extent device, Measure(records.device()));
  Carry(records.meta(), carried_);

  if (writer_ && (writer_->bytes() >= options_.segment_bytes || now_ns - opened_ns_ >= options_.segment_ns)) {
    CloseSegment();
  }
  if (!writer_) NDT_RETURN_IF_ERROR(OpenSegment(now_ns));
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
  const std::filesystem::path path = SegmentPath(part_, definitions_.process().instance(), next_segment_);
  NDT_ASSIGN_OR_RETURN(writer_, BlockWriter::Create(path));
  pb::Meta opening = carried_;
  definitions_.CopyTo(opening);
  opening.mutable_stored_before()->Assign(stored_.begin(), stored_.end());
  if (absl::Status status = writer_->Append(pb::BLOCK_META, opening); !status.ok()) {
    CloseSegment();
    unlink(path.c_str());
    return status;
  }
  bytes_ += writer_->bytes();
  ++next_segment_;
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
