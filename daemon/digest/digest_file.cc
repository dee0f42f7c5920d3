#include "daemon/digest/digest_file.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/block_file.h"

namespace ndtrace {
namespace {

pb::DigestHead StoredHead(const Digest& digest) {
  pb::DigestHead head = digest.head;
  head.set_method(kDigestMethod);
  head.set_spans(digest.spans.size());
  return head;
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

absl::StatusOr<std::vector<Digest>> DigestSegments(const ProcessFiles& files, const CommunicationNames& names) {
  NDT_ASSIGN_OR_RETURN(ProcessReader reader, ProcessReader::Open(files.segments));
  std::vector<Digest> digests = BuildDigests(reader, names);
  for (Digest& digest : digests) digest.head.set_segment_bytes(files.segment_bytes);
  return digests;
}

// Reads the blocks of one digest in a file. A damaged one is made again if the segments are at hand.
class StoredBlocks {
 public:
  StoredBlocks(std::shared_ptr<const BlockReader> file, ProcessFiles files, const pb::DigestHead& head, size_t digest)
      : file_(std::move(file)), files_(std::move(files)), digest_(digest) {
    names_.patterns.insert(head.communication_patterns().begin(), head.communication_patterns().end());
  }

  void Add(const Block& block) { blocks_.push_back(block); }

  absl::StatusOr<std::string> Read(size_t block) {
    absl::StatusOr<std::string> stored = file_->ReadSerialized(blocks_[block]);
    if (stored.ok() || files_.segments.empty()) return stored;
    std::call_once(once_, [&] { again_ = DigestInMemory(files_, names_).value_or(std::vector<LazyDigest>()); });
    return digest_ < again_.size() && block < again_[digest_].blocks ? again_[digest_].read_block(block) : stored;
  }

 private:
  std::shared_ptr<const BlockReader> file_;
  ProcessFiles files_;
  CommunicationNames names_;
  size_t digest_;
  std::vector<Block> blocks_;
  std::once_flag once_;
  std::vector<LazyDigest> again_;
};

// `head` is the number of its first block. Null if that is damaged.
std::shared_ptr<const LazySummary> OpenSummary(const std::shared_ptr<const BlockReader>& file, size_t head) {
  const auto summary = std::make_shared<LazySummary>();
  const std::vector<Block>& blocks = file->blocks();
  if (!file->Read(blocks[head], summary->head).ok()) return nullptr;
  LazyDigest& rows = summary->rows;
  rows.head.set_method(kDigestMethod);
  rows.head.set_spans(summary->head.rows());
  rows.source = file->path().string();
  while (head + 1 + rows.blocks < blocks.size() && blocks[head + 1 + rows.blocks].type == pb::BLOCK_SUMMARY_ROWS)
    ++rows.blocks;
  rows.read_block = [file, head](size_t index) { return file->ReadSerialized(file->blocks()[head + 1 + index]); };
  return summary;
}

}  // namespace

absl::Status ReplaceSummaries(const std::filesystem::path& path, const std::map<uint32_t, DigestSummary>& summaries) {
  NDT_ASSIGN_OR_RETURN(const BlockReader old, BlockReader::Open(path));
  return ReplaceBlockFile(path, [&](BlockWriter& writer) -> absl::Status {
    for (const Block& block : old.blocks()) {
      if (block.type == pb::BLOCK_SUMMARY_HEAD || block.type == pb::BLOCK_SUMMARY_ROWS) continue;
      NDT_RETURN_IF_ERROR(writer.Copy(old, block));
      if (block.type != pb::BLOCK_DIGEST_HEAD) continue;
      pb::DigestHead head;
      NDT_RETURN_IF_ERROR(old.Read(block, head));
      const auto found = summaries.find(head.device());
      if (found == summaries.end()) continue;
      NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_SUMMARY_HEAD, found->second.head));
      NDT_RETURN_IF_ERROR(EncodeDigestBlocks(found->second.rows, kSpansPerBlock, [&](const pb::DigestRows& rows) {
        return writer.Append(pb::BLOCK_SUMMARY_ROWS, rows);
      }));
    }
    return absl::OkStatus();
  });
}

absl::Status WriteDigestFile(const std::filesystem::path& path, std::span<const Digest> digests,
                             size_t spans_per_block) {
  return ReplaceBlockFile(path, [&](BlockWriter& writer) {
    const auto append = [&](const pb::DigestRows& rows) { return writer.Append(pb::BLOCK_DIGEST_ROWS, rows); };
    for (const Digest& digest : digests) {
      NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_DIGEST_HEAD, StoredHead(digest)));
      NDT_RETURN_IF_ERROR(EncodeDigestBlocks(digest, spans_per_block, append));
      for (const pb::StackSamples& stacks : digest.stacks)
        NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_DIGEST_STACKS, stacks));
    }
    return absl::OkStatus();
  });
}

// The rows stay serialized, which takes a quarter of the memory.
absl::StatusOr<std::vector<LazyDigest>> DigestInMemory(const ProcessFiles& files, const CommunicationNames& names) {
  NDT_ASSIGN_OR_RETURN(const std::vector<Digest> built, DigestSegments(files, names));
  std::vector<LazyDigest> digests;
  for (const Digest& digest : built) {
    const auto blocks = std::make_shared<std::vector<std::string>>();
    NDT_RETURN_IF_ERROR(EncodeDigestBlocks(digest, kSpansPerBlock, [&](const pb::DigestRows& rows) {
      blocks->push_back(rows.SerializeAsString());
      return absl::OkStatus();
    }));
    digests.push_back({StoredHead(digest), files.segments.front().string(), blocks->size(),
                       [blocks](size_t block) { return (*blocks)[block]; }});
    for (const pb::StackSamples& stacks : digest.stacks)
      digests.back().stack_blocks.emplace_back([stacks] { return stacks; });
  }
  return digests;
}

absl::StatusOr<std::vector<LazyDigest>> OpenDigestFile(const ProcessFiles& files) {
  // Of a large job's digests, which do not fit in the page cache, mostly the summaries are read.
  NDT_ASSIGN_OR_RETURN(BlockReader opened, BlockReader::Open(files.digest, /*read_ahead=*/false));
  const auto file = std::make_shared<const BlockReader>(std::move(opened));
  std::vector<LazyDigest> digests;
  std::shared_ptr<StoredBlocks> blocks;
  for (const Block& block : file->blocks()) {
    if (block.type == pb::BLOCK_DIGEST_HEAD) {
      pb::DigestHead head;
      NDT_RETURN_IF_ERROR(file->Read(block, head));
      blocks = std::make_shared<StoredBlocks>(file, files, head, digests.size());
      digests.push_back(
          {std::move(head), files.digest.string(), 0, [blocks](size_t index) { return blocks->Read(index); }});
    } else if (block.type == pb::BLOCK_DIGEST_ROWS && blocks != nullptr) {
      blocks->Add(block);
      ++digests.back().blocks;
    } else if (block.type == pb::BLOCK_SUMMARY_HEAD && blocks != nullptr) {
      digests.back().summary = OpenSummary(file, &block - file->blocks().data());
    } else if (block.type == pb::BLOCK_DIGEST_STACKS && blocks != nullptr) {
      digests.back().stack_blocks.emplace_back([file, block]() -> absl::StatusOr<pb::StackSamples> {
        pb::StackSamples stacks;
        NDT_RETURN_IF_ERROR(file->Read(block, stacks));
        return stacks;
      });
    }
  }
  if (digests.empty() || !file->damage().empty() || !std::ranges::all_of(digests, HeadIsSound, &LazyDigest::head))
    return absl::DataLossError(absl::StrCat(files.digest.string(), " is damaged"));
  return digests;
}

void AddStoredPatterns(const absl::StatusOr<std::vector<LazyDigest>>& stored, CommunicationNames& names) {
  if (!stored.ok()) return;
  const auto& patterns = stored->front().head.communication_patterns();
  names.patterns.insert(patterns.begin(), patterns.end());
}

bool NeedsDigesting(const absl::StatusOr<std::vector<LazyDigest>>& stored, const ProcessFiles& files) {
  return !files.segments.empty() && (!stored.ok() || stored->front().head.method() != kDigestMethod ||
                                     stored->front().head.segment_bytes() != files.segment_bytes);
}

absl::Status WriteDigests(const std::filesystem::path& part) {
  NDT_ASSIGN_OR_RETURN(const std::vector<ProcessFiles> processes, ListProcesses(part));
  CommunicationNames names = CommunicationNames::FromEnvironment();
  for (const ProcessFiles& files : processes) AddStoredPatterns(OpenDigestFile(files), names);
  absl::Status outcome;
  for (const ProcessFiles& files : processes) {
    if (!NeedsDigesting(OpenDigestFile(files), files)) continue;
    const absl::StatusOr<std::vector<Digest>> digests = DigestSegments(files, names);
    outcome.Update(digests.ok() ? WriteDigestFile(DigestPath(part, files.instance), *digests) : digests.status());
  }
  return outcome;
}

absl::StatusOr<std::vector<LazyDigest>> OpenDigests(const ProcessFiles& files) {
  absl::StatusOr<std::vector<LazyDigest>> stored = OpenDigestFile(files);
  if (!NeedsDigesting(stored, files)) return stored;
  CommunicationNames names = CommunicationNames::FromEnvironment();
  AddStoredPatterns(stored, names);
  return DigestInMemory(files, names);
}

}  // namespace ndtrace
