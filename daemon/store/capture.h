#pragma once

// Where things are in a capture. capture.proto describes the layout.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/capture.pb.h"

namespace ndtrace {

// The host of imported ranks whose traces name none.
inline constexpr char kUnknownHost[] = "unknown";
// The file that holds ledgers for `hang`, in a capture's folder or a part's.
inline constexpr char kSnapshotName[] = "snapshot";

std::string PartName(uint64_t part_id);
std::filesystem::path SegmentPath(const std::filesystem::path& part, uint64_t instance, uint32_t number);
std::filesystem::path DigestPath(const std::filesystem::path& part, uint64_t instance);

absl::Status WriteManifest(const std::filesystem::path& part, const pb::Manifest& manifest);
absl::StatusOr<pb::Manifest> ReadManifest(const std::filesystem::path& part);

struct ProcessFiles {
  uint64_t instance = 0;
  std::vector<std::filesystem::path> segments;  // Oldest first. None where only the digest was fetched.
  uint64_t segment_bytes = 0;
  uint32_t next_segment = 0;
  std::filesystem::path digest;  // Empty if there is none.
};

// The processes that have files in a part, by instance.
absl::StatusOr<std::vector<ProcessFiles>> ListProcesses(const std::filesystem::path& part);

struct Part {
  std::filesystem::path folder;
  pb::Manifest manifest;
  std::vector<ProcessFiles> processes;

  // The manifest's entry, or an empty one: files may be newer than the manifest.
  const pb::ProcessEntry& Entry(uint64_t instance) const;
};

struct Capture {
  std::vector<Part> parts;  // By host.
  std::vector<std::string> warnings;
  std::vector<std::string> missing_hosts;  // Of the recording; their daemons may still have their parts.
  // The first recording's. The parts' manifests lack it, since a thousand of them would hold a million entries.
  pb::Roster roster;
};

// Opens a folder of parts, or one part. A part whose manifest is damaged still opens, with a warning.
// Where `ndtrace-cli run` has used the folder for several jobs, only the latest is opened, with a warning too.
absl::StatusOr<Capture> OpenCapture(const std::filesystem::path& folder);

}  // namespace ndtrace
