#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/capture.h"
#include "daemon/timeline/digest.h"

namespace ndtrace {

// Makes or refreshes the digest of each process that has segments in the part.
absl::Status WriteDigests(const std::filesystem::path& part);

absl::Status WriteDigestFile(const std::filesystem::path& path, std::span<const Digest> digests);

// A digest whose rows are read only when asked for.
struct LazyDigest {
  pb::DigestHead head;
  // Fills all but the head. Thread-safe.
  std::function<absl::StatusOr<Digest>()> read_rows;
};

// From the process's digest file or, if that is missing, stale or damaged, from its segments. Nothing is written.
absl::StatusOr<std::vector<LazyDigest>> OpenDigests(const ProcessFiles& files);

}  // namespace ndtrace
