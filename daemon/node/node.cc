#include "daemon/node/node.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/node/recording/files.h"

namespace ndtrace {
namespace {

std::string StuckDiskMessage(const NodeOptions& options, const WriteQueue& writes) {
  return absl::StrCat("the disk of ", options.state_dir.string(), " has taken no write for ",
                      FormatDuration(writes.StalledNs()));
}

NodeOptions WithDiskCheck(NodeOptions options, WriteQueue& writes) {
  options.check_disk = [&writes, unchecked = options] {
    // A disk that refuses the write is not stuck.
    const auto touch = [folder = unchecked.state_dir] { utimensat(AT_FDCWD, folder.c_str(), nullptr, 0); };
    if (writes.StalledNs() < WriteQueue::kStuckNs) writes.Add(&writes, 0, WriteQueue::kStuckNs, touch);
    if (writes.StalledNs() < WriteQueue::kStuckNs) return absl::OkStatus();
    return absl::AbortedError(StuckDiskMessage(unchecked, writes) + "; `status` and `hang` work without it");
  };
  return options;
}

}  // namespace

Node::Node(NodeOptions options) : writes(options.write_threads), jobs(WithDiskCheck(std::move(options), writes)) {}

void Node::Restore() {
  RestoreRecordings(jobs);
  stalls.RestoreEvidence();
  jobs.ForgetOldJobs();
}

void Node::Tick() {
  for (const auto& job : jobs.List()) {
    jobs.DetectDeaths(*job);
    AdvanceRecording(jobs.options(), *job);
  }
  jobs.ForgetOldJobs();
  const bool stuck = writes.StalledNs() >= WriteQueue::kStuckNs;
  if (std::exchange(disk_is_stuck_, stuck) == stuck) return;
  jobs.options().log(stuck ? StuckDiskMessage(jobs.options(), writes) + "; records wait in memory while there is room"
                           : "the disk takes writes again");
}

void Node::SaveManifests() const { SaveDueManifests(jobs, jobs.now()); }

}  // namespace ndtrace
