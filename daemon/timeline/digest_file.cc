#include "daemon/timeline/digest_file.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/block_file.h"

namespace ndtrace {
namespace {

// Raise this when the same segments would give another digest.
constexpr uint32_t kDigestMethod = 1;
constexpr size_t kDigestRowsPerBlock = 32'768;
constexpr size_t kRangeNamesPerBlock = 2'048;

template <typename Row>
std::span<const Row> Slice(const std::vector<Row>& rows, size_t block, size_t per_block) {
  const size_t first = std::min(rows.size(), block * per_block);
  return std::span(rows).subspan(first, std::min(per_block, rows.size() - first));
}

absl::Status AppendDigest(const Digest& digest, BlockWriter& writer) {
  pb::DigestHead head = digest.head;
  head.set_method(kDigestMethod);
  head.set_spans(digest.spans.size());
  NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_DIGEST_HEAD, head));
  for (size_t block = 0;; ++block) {
    const auto spans = Slice(digest.spans, block, kDigestRowsPerBlock);
    const auto operations = Slice(digest.operations, block, kDigestRowsPerBlock);
    const auto ranges = Slice(digest.ranges, block, kDigestRowsPerBlock);
    const auto names = Slice(digest.range_names, block, kRangeNamesPerBlock);
    if (spans.empty() && operations.empty() && ranges.empty() && names.empty()) return absl::OkStatus();
    pb::DigestRows rows;
    EncodeRows(spans, *rows.mutable_spans());
    EncodeRows(operations, *rows.mutable_operations());
    EncodeRows(ranges, *rows.mutable_ranges());
    rows.mutable_range_names()->Assign(names.begin(), names.end());
    NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_DIGEST_ROWS, rows));
  }
}

bool IsTime(int64_t ns) { return ns >= 0 && ns <= kMaxTime; }
bool IsDuration(int64_t ns) { return ns >= 0 && ns <= kMaxDuration; }

// A checksum shows only that the file is as it was written.
bool HeadIsSound(const pb::DigestHead& head) {
  const auto sound_total = [](const pb::KernelTotal& total) {
    return IsDuration(total.total_ns()) && IsDuration(total.longest_ns());
  };
  return IsTime(head.first_start_ns()) && IsTime(head.last_end_ns()) && IsTime(head.idle_ns()) &&
         std::ranges::all_of(
             std::array{head.compute_ns(), head.communication_ns(), head.hidden_ns(), head.clock_uncertainty_ns()},
             IsDuration) &&
         std::ranges::all_of(head.kernel_totals(), sound_total);
}

bool RowsAreSound(const Digest& digest, size_t spans) {
  const auto sound_span = [](const Span& span) {
    return IsTime(span.start_ns) && IsTime(span.launch_ns) && span.kind <= Span::kCommunication &&
           std::ranges::all_of(
               std::array{span.duration_ns, span.busy_ns, span.hidden_ns, span.exposed_ns, span.exposed_tail_ns,
                          span.idle_host_ns, span.idle_stream_ns, span.launch_delay_ns},
               IsDuration);
  };
  const auto sound_operation = [&](const SpanOperation& operation) {
    return operation.span < spans && operation.function < kFunctions.size();
  };
  const auto sound_range = [&](const Range& range) {
    return IsTime(range.begin_ns) && IsTime(range.duration_ns) && range.name < digest.range_names.size();
  };
  return digest.spans.size() == spans && std::ranges::all_of(digest.spans, sound_span) &&
         std::ranges::all_of(digest.operations, sound_operation) &&
         std::ranges::is_sorted(digest.operations, {}, &SpanOperation::span) &&
         std::ranges::all_of(digest.ranges, sound_range);
}

absl::StatusOr<Digest> ReadDigestRows(const BlockReader& file, size_t head_block, size_t spans) {
  Digest digest;
  pb::DigestRows rows;
  for (const Block& block : std::span(file.blocks()).subspan(head_block + 1)) {
    if (block.type == pb::BLOCK_DIGEST_HEAD) break;
    if (block.type != pb::BLOCK_DIGEST_ROWS) continue;
    NDT_RETURN_IF_ERROR(file.Read(block, rows));
    NDT_RETURN_IF_ERROR(DecodeRows(rows.spans(), digest.spans));
    NDT_RETURN_IF_ERROR(DecodeRows(rows.operations(), digest.operations));
    NDT_RETURN_IF_ERROR(DecodeRows(rows.ranges(), digest.ranges));
    digest.range_names.insert(digest.range_names.end(), rows.range_names().begin(), rows.range_names().end());
  }
  if (!RowsAreSound(digest, spans)) return absl::DataLossError(absl::StrCat(file.path().string(), " is damaged"));
  return digest;
}

absl::StatusOr<std::vector<Digest>> DigestSegments(const ProcessFiles& files) {
  NDT_ASSIGN_OR_RETURN(ProcessReader reader, ProcessReader::Open(files.segments));
  std::vector<Digest> digests = BuildDigests(reader, CommunicationPatterns());
  for (Digest& digest : digests) digest.head.set_segment_bytes(files.segment_bytes);
  return digests;
}

absl::StatusOr<std::vector<LazyDigest>> OpenDigestFile(const ProcessFiles& files) {
  NDT_ASSIGN_OR_RETURN(BlockReader opened, BlockReader::Open(files.digest));
  const auto file = std::make_shared<const BlockReader>(std::move(opened));
  std::vector<LazyDigest> digests;
  for (size_t i = 0; i < file->blocks().size(); ++i) {
    if (file->blocks()[i].type != pb::BLOCK_DIGEST_HEAD) continue;
    LazyDigest& digest = digests.emplace_back();
    NDT_RETURN_IF_ERROR(file->Read(file->blocks()[i], digest.head));
    digest.read_rows = [file, i, files, spans = digest.head.spans(), index = digests.size() - 1] {
      absl::StatusOr<Digest> rows = ReadDigestRows(*file, i, spans);
      if (rows.ok() || files.segments.empty()) return rows;
      absl::StatusOr<std::vector<Digest>> again = DigestSegments(files);
      if (again.ok() && index < again->size()) rows = std::move((*again)[index]);
      return rows;
    };
  }
  if (digests.empty() || !file->damage().empty() || !std::ranges::all_of(digests, HeadIsSound, &LazyDigest::head))
    return absl::DataLossError(absl::StrCat(files.digest.string(), " is damaged"));
  return digests;
}

bool IsCurrent(const absl::StatusOr<std::vector<LazyDigest>>& digests, const ProcessFiles& files) {
  if (!digests.ok()) return false;
  const pb::DigestHead& head = digests->front().head;
  return head.method() == kDigestMethod && head.segment_bytes() == files.segment_bytes &&
         std::ranges::equal(head.communication_patterns(), CommunicationPatterns());
}

}  // namespace

absl::Status WriteDigestFile(const std::filesystem::path& path, std::span<const Digest> digests) {
  return ReplaceBlockFile(path, [&](BlockWriter& writer) {
    for (const Digest& digest : digests) NDT_RETURN_IF_ERROR(AppendDigest(digest, writer));
    return absl::OkStatus();
  });
}

absl::Status WriteDigests(const std::filesystem::path& part) {
  NDT_ASSIGN_OR_RETURN(const std::vector<ProcessFiles> processes, ListProcesses(part));
  absl::Status outcome;
  for (const ProcessFiles& files : processes) {
    if (files.segments.empty() || IsCurrent(OpenDigestFile(files), files)) continue;
    const absl::StatusOr<std::vector<Digest>> digests = DigestSegments(files);
    outcome.Update(digests.ok() ? WriteDigestFile(DigestPath(part, files.instance), *digests) : digests.status());
  }
  return outcome;
}

absl::StatusOr<std::vector<LazyDigest>> OpenDigests(const ProcessFiles& files) {
  absl::StatusOr<std::vector<LazyDigest>> stored = OpenDigestFile(files);
  if (files.segments.empty() || IsCurrent(stored, files)) return stored;
  NDT_ASSIGN_OR_RETURN(std::vector<Digest> built, DigestSegments(files));
  std::vector<LazyDigest> digests;
  for (Digest& digest : built) {
    pb::DigestHead head = std::exchange(digest.head, {});
    digests.push_back({std::move(head), [rows = std::make_shared<const Digest>(std::move(digest))] { return *rows; }});
  }
  return digests;
}

}  // namespace ndtrace
