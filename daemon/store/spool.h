#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "base/clock.h"
#include "daemon/store/block_file.h"
#include "daemon/store/capture.h"
#include "daemon/store/definitions.h"

namespace ndtrace {

// Writes one process's records into the segments of a part as they arrive. Not thread-safe.
class Spool {
 public:
  struct Options {
    uint64_t segment_bytes = uint64_t{32} << 20;
    int64_t segment_ns = 60 * kSecond;
    int64_t keep_ns = 0;  // If not 0, a segment whose records are all older than this is removed.

    // With segments short enough that little more than that is kept.
    static Options Keeping(int64_t keep_ns);
  };

  // `definitions` must outlive the spool.
  Spool(std::filesystem::path part, const Definitions& definitions, Options options, uint32_t first_segment = 0)
      : Spool(
            std::move(part), [&definitions](pb::Meta& meta) { definitions.CopyTo(meta); }, options, first_segment) {}
  // For definitions that change on another thread. They may be ahead of the records.
  Spool(std::filesystem::path part, std::function<void(pb::Meta&)> copy_definitions, Options options,
        uint32_t first_segment = 0)
      : part_(std::move(part)),
        copy_definitions_(std::move(copy_definitions)),
        options_(options),
        next_segment_(first_segment) {}

  // Carries on from the segments of an earlier spool. Call it before Append.
  void TakeOver(const ProcessFiles& files, int64_t now_ns);

  // The caller has merged records.meta() into the definitions. Malformed records give DataLoss and write nothing. After
  // any other error, stored() tells which records were written, and later calls may succeed.
  absl::Status Append(const pb::Records& records, int64_t now_ns);

  // Makes the next Append open a new segment. Needed when the definitions took in a Meta that this spool did not see.
  void CloseSegment() { writer_.reset(); }

  const RecordCounts& stored() const { return stored_; }
  uint64_t bytes() const { return bytes_; }

 private:
  struct Kept {
    std::filesystem::path path;
    int64_t written_ns;  // When it last took records, not counting pauses since.
  };

  bool SegmentIsFull(bool has_records, int64_t now_ns) const;
  void RemoveOldSegments(int64_t now_ns);
  absl::Status OpenSegment(int64_t now_ns);
  absl::Status Write(pb::BlockType type, const google::protobuf::MessageLite& message, const Extent& extent);

  const std::filesystem::path part_;
  const std::function<void(pb::Meta&)> copy_definitions_;
  const Options options_;
  uint32_t next_segment_;
  std::deque<Kept> kept_;  // Oldest first; only with keep_ns.
  std::optional<BlockWriter> writer_;
  int64_t opened_ns_ = 0;
  pb::Meta carried_;  // The recording's state that each segment repeats.
  RecordCounts stored_{};
  uint64_t bytes_ = 0;
};

}  // namespace ndtrace
