#include "daemon/digest/digest_blocks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/packed_columns.h"

namespace ndtrace {
namespace {

constexpr size_t kDigestRowsPerBlock = 32'768;
constexpr size_t kRangeNamesPerBlock = 2'048;
// A head may claim any number of spans.
constexpr size_t kMostReserved = size_t{1} << 20;
// Earlier methods wrote each kind of row at its own pace, so their digests can only be read whole.
constexpr uint32_t kFirstMethodInOrder = 2;

// The rows of one kind that are due to be written.
template <typename Row>
struct DueRows {
  const std::vector<Row>& rows;
  size_t from = 0;
  size_t to = 0;

  std::span<const Row> Take(size_t most) {
    const size_t count = std::min(most, to - from);
    return std::span(rows).subspan(std::exchange(from, from + count), count);
  }
  void AdvanceWhile(auto due) {
    while (to < rows.size() && due(rows[to])) ++to;
  }
  bool done() const { return from == to; }
};

// A checksum shows only that the file is as it was written. Negative values are the largest of all here.
bool SpanIsSound(const Span& span) {
  const auto within = [](uint64_t most, auto... ns) {
    // Their bitwise OR is at least the largest, so one comparison is nearly always enough.
    return (static_cast<uint64_t>(ns) | ...) <= most || ((static_cast<uint64_t>(ns) <= most) && ...);
  };
  return within(kMaxTime, span.start_ns, span.launch_ns) && span.kind <= Span::kCommunication &&
         within(kMaxDuration, span.duration_ns, span.busy_ns, span.hidden_ns, span.exposed_ns, span.exposed_tail_ns,
                span.idle_host_ns, span.idle_stream_ns, span.launch_delay_ns, span.copy_ns, span.wait_ns,
                span.exposed_wait_ns) &&
         span.merged < kMostMergedSpans;
}

}  // namespace

absl::Status EncodeDigestBlocks(const Digest& digest, size_t spans_per_block,
                                const std::function<absl::Status(const pb::DigestRows&)>& write) {
  DueRows<Span> spans{digest.spans};
  DueRows<SpanOperation> operations{digest.operations};
  DueRows<DigestRange> ranges{digest.ranges};
  DueRows<std::string> names{digest.range_names};
  pb::DigestRows block;
  for (bool last = false; !last;) {
    spans.to = std::min(spans.from + spans_per_block, digest.spans.size());
    last = spans.to == digest.spans.size();
    int64_t launch_ns = 0;
    for (size_t i = spans.from; i < spans.to; ++i) launch_ns = std::max(launch_ns, digest.spans[i].launch_ns);
    operations.AdvanceWhile([&](const SpanOperation& operation) { return last || operation.span < spans.to; });
    ranges.AdvanceWhile([&](const Range& range) { return last || range.begin_ns <= launch_ns; });
    for (size_t i = ranges.from; i < ranges.to; ++i) names.to = std::max<size_t>(names.to, digest.ranges[i].name + 1);
    if (last || names.to > digest.range_names.size()) names.to = digest.range_names.size();
    for (bool done = false; !done;) {
      const std::span<const std::string> texts = names.Take(kRangeNamesPerBlock);
      block.mutable_range_names()->Assign(texts.begin(), texts.end());
      EncodeRows(operations.Take(kDigestRowsPerBlock), *block.mutable_operations());
      EncodeRows(ranges.Take(kDigestRowsPerBlock), *block.mutable_ranges());
      done = names.done() && operations.done() && ranges.done();
      EncodeRows(spans.Take(done ? spans_per_block : 0), *block.mutable_spans());
      NDT_RETURN_IF_ERROR(write(block));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Digest> LazyDigest::ReadRows() const {
  DigestWindow window(*this, ClockMap());
  NDT_RETURN_IF_ERROR(window.Fill(DigestWindow::kAll));
  return window.Take(window.rows().spans.size());
}

Stacks LazyDigest::ReadStacks() const {
  Stacks stacks;
  for (const auto& read : stack_blocks) {
    if (const absl::StatusOr<pb::StackSamples> message = read(); message.ok()) stacks.Append(*message).IgnoreError();
  }
  return stacks;
}

absl::Status DigestWindow::ReadSpans(std::string_view columns) {
  ClockCursor starts(clock_), ends(clock_), launches(clock_);
  const auto accept = [&](Span& span) {
    if (!SpanIsSound(span)) return false;
    // Where clocks drift, a long kernel would otherwise end after the next one on its stream has begun.
    const int64_t end_ns = ends(span.end_ns());
    span.start_ns = starts(span.start_ns);
    span.duration_ns = std::max<int64_t>(end_ns - span.start_ns, 0);
    if (span.launch_ns != 0) span.launch_ns = launches(span.launch_ns);
    return true;
  };
  using Fields = pb::Spans;
  if (detail_ == kOperations) {
    return DecodePackedRows<Fields::kStartNsFieldNumber, Fields::kDurationNsFieldNumber, Fields::kFlagsFieldNumber>(
        columns, rows_.spans, accept);
  }
  if (detail_ == kStructure) {
    return DecodePackedRows<Fields::kStartNsFieldNumber, Fields::kDurationNsFieldNumber, Fields::kLaunchNsFieldNumber,
                            Fields::kBusyNsFieldNumber, Fields::kHiddenNsFieldNumber, Fields::kKernelsFieldNumber,
                            Fields::kThreadFieldNumber, Fields::kNameFieldNumber, Fields::kKindFieldNumber,
                            Fields::kFlagsFieldNumber, Fields::kMergedFieldNumber>(columns, rows_.spans, accept);
  }
  return DecodePackedRows(columns, rows_.spans, accept);
}

absl::Status DigestWindow::ReadOperations(std::string_view columns) {
  size_t last_span = passed_ + (rows_.operations.empty() ? 0 : rows_.operations.back().span);
  return DecodePackedRows(columns, rows_.operations, [&, passed = passed_](SpanOperation& operation) {
    const bool in_order = operation.span >= std::exchange(last_span, operation.span);
    operation.span -= passed;
    return in_order && operation.function < kFunctions.size();
  });
}

absl::Status DigestWindow::ReadRanges(std::string_view columns) {
  return DecodePackedRows(columns, rows_.ranges, [&](Range& range) {
    if (std::max<uint64_t>(range.begin_ns, range.duration_ns) > kMaxTime) return false;
    const int64_t end_ns = clock_(range.begin_ns + range.duration_ns);
    range.begin_ns = clock_(range.begin_ns);
    range.duration_ns = end_ns - range.begin_ns;
    return true;
  });
}

absl::Status DigestWindow::ReadBlock() {
  NDT_ASSIGN_OR_RETURN(const std::string block, digest_.read_block(next_block_++));
  const absl::Status status = ForEachField(block, [&](int number, std::string_view bytes) {
    if (number == pb::DigestRows::kSpansFieldNumber) return ReadSpans(bytes);
    if (number == pb::DigestRows::kOperationsFieldNumber) return ReadOperations(bytes);
    if (detail_ == kOperations) return absl::OkStatus();
    if (number == pb::DigestRows::kRangeNamesFieldNumber) rows_.range_names.emplace_back(bytes);
    return number == pb::DigestRows::kRangesFieldNumber ? ReadRanges(bytes) : absl::OkStatus();
  });
  return status.ok() ? status : absl::DataLossError(absl::StrCat(digest_.source, " is damaged: ", status.message()));
}

absl::Status DigestWindow::Fill(size_t spans) {
  if (digest_.head.method() < kFirstMethodInOrder) spans = kAll;
  const size_t left = digest_.head.spans() - passed_, most = std::min(digest_.blocks * kSpansPerBlock, kMostReserved);
  rows_.spans.reserve(std::min({left, most, std::min(spans, most) + kSpansPerBlock}));
  while (!at_end() && rows_.spans.size() < spans) NDT_RETURN_IF_ERROR(ReadBlock());
  const auto is_named = [&](const Range& range) { return range.name < rows_.range_names.size(); };
  if ((at_end() ? rows_.spans.size() != left : rows_.spans.size() > left) ||
      (!rows_.operations.empty() && rows_.operations.back().span >= rows_.spans.size()) ||
      !std::ranges::all_of(rows_.ranges, is_named)) {
    return absl::DataLossError(absl::StrCat(digest_.source, " is damaged"));
  }
  return absl::OkStatus();
}

Digest DigestWindow::Take(size_t spans) {
  Digest taken = std::exchange(rows_, {});
  passed_ += spans;
  if (at_end() && spans == taken.spans.size()) return taken;

  rows_.spans.assign(taken.spans.begin() + spans, taken.spans.end());
  taken.spans.resize(spans);
  const auto first_left = std::ranges::lower_bound(taken.operations, spans, {}, &SpanOperation::span);
  rows_.operations.assign(first_left, taken.operations.end());
  taken.operations.erase(first_left, taken.operations.end());
  for (SpanOperation& operation : rows_.operations) operation.span -= spans;
  // Threads' launches are only nearly in order, so a range stays until a whole stretch has begun after its end.
  const auto launched = std::ranges::find_if(taken.spans, [](const Span& span) { return span.launch_ns != 0; });
  const int64_t over_ns = launched != taken.spans.end() ? launched->launch_ns : -kMaxTime;
  std::ranges::copy_if(taken.ranges, std::back_inserter(rows_.ranges),
                       [&](const Range& range) { return range.begin_ns + range.duration_ns > over_ns; });
  rows_.range_names = taken.range_names;
  return taken;
}

}  // namespace ndtrace
