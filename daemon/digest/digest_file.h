#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/digest/digest_blocks.h"
#include "daemon/store/capture.h"

namespace ndtrace {

// Makes or refreshes the digest of each process that has segments in the part. Communication kernels are those of this
// process's NDTRACE_COMMUNICATION_KERNELS and those that the part's digests already name.
absl::Status WriteDigests(const std::filesystem::path& part);

absl::Status WriteDigestFile(const std::filesystem::path& path, std::span<const Digest> digests,
                             size_t spans_per_block = kSpansPerBlock);

struct DigestSummary {
  pb::SummaryHead head;
  Digest rows;
};
// Puts them into a digest file, by the ordinal of their GPU, in place of any that it has.
absl::Status ReplaceSummaries(const std::filesystem::path& path, const std::map<uint32_t, DigestSummary>& summaries);

// From the process's digest file or, if that is missing, stale or damaged, from its segments. Nothing is written.
absl::StatusOr<std::vector<LazyDigest>> OpenDigests(const ProcessFiles& files);

// The steps of that, for a caller that has several processes to classify alike.
absl::StatusOr<std::vector<LazyDigest>> OpenDigestFile(const ProcessFiles& files);
void AddStoredPatterns(const absl::StatusOr<std::vector<LazyDigest>>& stored, CommunicationNames& names);
bool NeedsDigesting(const absl::StatusOr<std::vector<LazyDigest>>& stored, const ProcessFiles& files);
absl::StatusOr<std::vector<LazyDigest>> DigestInMemory(const ProcessFiles& files, const CommunicationNames& names);

}  // namespace ndtrace
