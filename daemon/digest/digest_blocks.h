#pragma once

// A digest's rows as a run of blocks, which can be read a stretch at a time.

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/clock/clock_map.h"
#include "daemon/digest/digest.h"

namespace ndtrace {

// Raise this when the same segments would give another digest.
inline constexpr uint32_t kDigestMethod = 4;

// Few enough for a block's rows to stay in a core's own cache.
inline constexpr size_t kSpansPerBlock = 2'048;

inline constexpr uint32_t kMostMergedSpans = 256;

// No span comes before its operations, the ranges that began before its launch, or their names.
absl::Status EncodeDigestBlocks(const Digest& digest, size_t spans_per_block,
                                const std::function<absl::Status(const pb::DigestRows&)>& write);

struct LazySummary;

// A digest whose rows are read only when asked for.
struct LazyDigest {
  pb::DigestHead head;
  std::string source;  // For errors.
  size_t blocks = 0;
  // Gives a serialized DigestRows. Thread-safe.
  std::function<absl::StatusOr<std::string>(size_t)> read_block;
  // Each gives one message of stacks. Thread-safe.
  std::vector<std::function<absl::StatusOr<pb::StackSamples>()>> stack_blocks;
  std::shared_ptr<const LazySummary> summary;  // Null if it has none.

  // The summary's rows if there is one, else its own. Both have all operations with ranks of other hosts.
  const LazyDigest& shortest() const;
  // Fills all but the head and the stacks.
  absl::StatusOr<Digest> ReadRows() const;
  // Times are the process's own. A damaged block is left out.
  Stacks ReadStacks() const;
};

struct LazySummary {
  pb::SummaryHead head;
  LazyDigest rows;
};

inline const LazyDigest& LazyDigest::shortest() const { return summary != nullptr ? summary->rows : *this; }

// Moves over a digest from its first span to its last. It holds a stretch of them, numbered from 0, with their
// operations and at least the ranges that they were launched under.
class DigestWindow {
 public:
  static constexpr size_t kAll = std::numeric_limits<size_t>::max();

  // What is left out reads as zero.
  enum Detail : uint8_t {
    kWhole,
    kStructure,   // Of a span, only what tells the mesh and matches operations: not its waits, gaps, sizes or stream.
    kOperations,  // Without ranges, and of a span only its times and flags.
  };

  // Times are mapped by `clock`. The digest must outlive the window.
  DigestWindow(const LazyDigest& digest, ClockMap clock, Detail detail = kWhole)
      : digest_(digest), clock_(std::move(clock)), detail_(detail) {}

  // Reads on until it holds at least this many spans, or all that are left.
  absl::Status Fill(size_t spans);
  // Moves past the first `spans`, and gives them.
  Digest Take(size_t spans);

  const Digest& rows() const { return rows_; }
  size_t passed() const { return passed_; }
  bool at_end() const { return next_block_ == digest_.blocks; }

 private:
  absl::Status ReadBlock();
  absl::Status ReadSpans(std::string_view columns);
  absl::Status ReadOperations(std::string_view columns);
  absl::Status ReadRanges(std::string_view columns);

  const LazyDigest& digest_;
  const ClockMap clock_;
  const Detail detail_;
  Digest rows_;
  size_t passed_ = 0;
  size_t next_block_ = 0;
};

}  // namespace ndtrace
