#include "daemon/store/snapshot_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/store/block_file.h"
#include "daemon/store/capture.h"
#include "daemon/store/membership.h"

namespace ndtrace {
namespace {

// `run` renews its part's several times as often.
constexpr int64_t kStaleSnapshotNs = 30 * kSecond;

absl::StatusOr<pb::JobSnapshot> ReadSnapshotFile(const std::filesystem::path& folder) {
  NDT_ASSIGN_OR_RETURN(const BlockReader reader, BlockReader::Open(folder / kSnapshotName));
  if (reader.blocks().empty() || reader.blocks()[0].type != pb::SNAPSHOT_BLOCK) {
    return absl::DataLossError(absl::StrCat(reader.path().string(), " is damaged"));
  }
  pb::JobSnapshot snapshot;
  NDT_RETURN_IF_ERROR(reader.Read(reader.blocks()[0], snapshot));
  return snapshot;
}

// What a node said long before the others tells nothing of the present, unless its processes had ended by then.
void DropStaleHosts(pb::JobSnapshot& snapshot) {
  const int64_t newest_ns = std::ranges::max_element(snapshot.hosts(), {}, &pb::HostSnapshot::wall_ns)->wall_ns();
  const auto lives = [](const pb::ProcessSnapshot& process) {
    return process.state() != pb::ProcessSnapshot::DEAD && process.state() != pb::ProcessSnapshot::EXITED;
  };
  for (pb::HostSnapshot& host : *snapshot.mutable_hosts()) {
    if (host.wall_ns() < 0 || newest_ns - host.wall_ns() < kStaleSnapshotNs) continue;
    if (std::ranges::none_of(host.processes(), lives)) continue;
    host.clear_processes();
    host.set_problem(absl::StrCat("it last wrote ", FormatDuration(newest_ns - host.wall_ns()), " before the others"));
  }
}

}  // namespace

absl::Status WriteSnapshot(const std::filesystem::path& folder, const pb::JobSnapshot& snapshot) {
  return ReplaceBlockFile(folder / kSnapshotName, [&](BlockWriter& writer) {
    return writer.Append(static_cast<pb::BlockType>(pb::SNAPSHOT_BLOCK), snapshot);
  });
}

absl::StatusOr<pb::JobSnapshot> ReadSnapshot(const std::filesystem::path& folder) {
  if (std::error_code error; std::filesystem::exists(folder / kSnapshotName, error)) return ReadSnapshotFile(folder);
  absl::Status none = absl::NotFoundError(absl::StrCat(
      folder.string(), " holds no snapshot of the ledgers; `ndtrace-cli hang -o DIR` and `ndtrace-cli run` save one"));
  const absl::StatusOr<Capture> capture = OpenCapture(folder);
  if (!capture.ok()) return absl::IsNotFound(capture.status()) ? none : capture.status();
  if (capture->parts.empty()) return none;
  const std::vector<uint32_t> attempts = AttemptsOfParts(capture->parts);
  const uint32_t latest = std::ranges::max(attempts);
  pb::JobSnapshot whole;
  bool found = false;
  for (size_t i = 0; i < attempts.size(); ++i) {
    if (attempts[i] != latest) continue;
    const Part& part = capture->parts[i];
    const absl::StatusOr<pb::JobSnapshot> own = ReadSnapshotFile(part.folder);
    if (own.ok()) {
      found |= !own->hosts().empty();
      whole.MergeFrom(*own);
    } else {
      pb::HostSnapshot& host = *whole.add_hosts();
      host.set_host(part.manifest.host());
      host.set_problem(absl::StrCat(own.status().message()));
    }
  }
  if (!found) return none;
  whole.set_attempt(std::max(whole.attempt(), latest));
  DropStaleHosts(whole);
  return whole;
}

}  // namespace ndtrace
