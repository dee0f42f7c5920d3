#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/digest/digest_blocks.h"
#include "daemon/store/capture.h"

namespace ndtrace {

// Makes or refreshes the digest of each process that has segments in the part.
absl::Status WriteDigests(const std::filesystem::path& part);

absl::Status WriteDigestFile(const std::filesystem::path& path, std::span<const Digest> digests,
                             size_t spans_per_block = kSpansPerBlock);

// From the process's digest file or, if that is missing, stale or damaged, from its segments. Nothing is written.
absl::StatusOr<std::vector<LazyDigest>> OpenDigests(const ProcessFiles& files);

}  // namespace ndtrace
