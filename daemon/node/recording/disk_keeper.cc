#include "daemon/node/recording/disk_keeper.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "daemon/node/recording/files.h"

namespace ndtrace {
namespace {

constexpr int64_t kSweepIntervalNs = kSecond;
// A smaller recording counts as this large, which bounds how many there can be.
constexpr int64_t kLeastRecordingBytes = 256 << 10;
constexpr int64_t kSparedUnfetchedNs = 600 * kSecond;
constexpr int64_t kSparedAfterFetchNs = 60 * kSecond;

// A recording as a sweep saw it.
struct SweptRecording {
  std::shared_ptr<Job> job;
  std::shared_ptr<PartFolder> folder;
  uint64_t id = 0;
  int64_t bytes = 0;
};

int64_t BlockBytesUnder(const std::filesystem::path& folder) {
  int64_t bytes = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    struct stat file {};
    if (lstat(it->path().c_str(), &file) == 0) bytes += std::max<int64_t>(file.st_blocks * S_BLKSIZE, file.st_size);
  }
  return bytes;
}

int64_t FreeBytesAt(const std::filesystem::path& folder) {
  std::error_code error;
  return std::min<uintmax_t>(std::filesystem::space(folder, error).available, DiskLimits::kNone);
}

DiskUse UseOf(const NodeOptions& options, uid_t uid, const Recording& recording) {
  const pb::Manifest& head = recording.head;
  // Host times of an earlier boot mean nothing now.
  const int64_t age_ns = head.clock_id() == options.clock_id
                             ? options.now() - HostTime{head.end_ns()}
                             : absl::GetCurrentTimeNanos() - head.end_ns() - head.host_to_wall_ns();
  const bool spared = (!recording.fetched_after_end && age_ns < kSparedUnfetchedNs) ||
                      (recording.fetched_at && options.now() - *recording.fetched_at < kSparedAfterFetchNs);
  return {uid, std::max(recording.disk_bytes, kLeastRecordingBytes), age_ns, !recording.ended(), spared};
}

// Takes a recording out of its job, so that nothing can find it again. It refuses if the recording was fetched or
// reopened after `seen` was taken.
bool DetachRecording(const NodeOptions& options, const SweptRecording& swept, const DiskUse& seen) {
  const LockedJob job(*swept.job);
  const auto found = std::ranges::find(job->recordings, swept.folder, &Recording::folder);
  if (found == job->recordings.end()) return true;
  if (!found->ended() || (!seen.spared && UseOf(options, seen.uid, *found).spared)) return false;
  job->recordings.erase(found);
  return true;
}

void MeasureRecordings(const NodeOptions& options, Job& job) {
  std::vector<SweptRecording> changed;
  {
    const LockedJob locked(job);
    for (Recording& recording : locked->recordings) {
      if (std::exchange(recording.disk_bytes_exact, true) && recording.ended()) continue;
      changed.push_back({nullptr, recording.folder, recording.id, recording.disk_bytes});
    }
  }
  for (const SweptRecording& before : changed) {
    const int64_t bytes =
        BlockBytesUnder(before.folder->path.parent_path()) + BlockBytesUnder(ReportFolder(options, before.id));
    const LockedJob locked(job);
    // What was written meanwhile may count twice until the next sweep.
    if (Recording* recording = locked->FindRecording(*before.folder)) recording->disk_bytes += bytes - before.bytes;
  }
}

}  // namespace

void DiskKeeper::Sweep(std::optional<uid_t> starting) {
  const NodeOptions& options = jobs_.options();
  if (options.single_recording) return;
  const absl::MutexLock sweeping(&sweep_mutex_);
  if (!sweep_requested_.exchange(false) && !starting && jobs_.now() < next_sweep_at_) return;
  next_sweep_at_ = jobs_.now() + kSweepIntervalNs;
  std::vector<SweptRecording> removed, all;
  for (const auto& job : jobs_.TakeEvicted()) {
    const LockedJob locked(*job);
    for (const Recording& each : locked->recordings) removed.push_back({job, each.folder, each.id, each.disk_bytes});
  }
  for (const auto& job : jobs_.List()) MeasureRecordings(options, *job);
  const int64_t free_bytes = FreeBytesAt(options.state_dir);

  const JobList jobs = jobs_.List();
  std::vector<DiskUse> uses;
  for (const auto& job : jobs) {
    const LockedJob locked(*job);
    size_t samples = std::ranges::count(locked->recordings, true, &Recording::is_sample);
    for (const Recording& each : locked->recordings) {
      all.push_back({job, each.folder, each.id, each.disk_bytes});
      uses.push_back(UseOf(options, job->id().uid, each));
      uses.back().superseded = each.is_sample && samples-- > options.max_samples;
    }
  }
  for (const size_t index : budget_.ChooseRemovals(uses, free_bytes, starting)) {
    if (DetachRecording(options, all[index], uses[index])) {
      removed.push_back(all[index]);
    } else {
      RequestSweep();  // The next sweep corrects the budget, and chooses another recording.
    }
  }
  for (const auto& job : jobs) {
    const LockedJob locked(*job);
    Recording* running = locked->running();
    const std::string shortage = running && running->IsActive(jobs_.now()) ? budget_.Shortage(job->id().uid) : "";
    if (shortage.empty()) continue;
    running->StopAt(jobs_.now(), jobs_.now());
    running->head.add_notes(absl::StrCat("The recording was ended early, as ", shortage, "."));
  }
  for (const SweptRecording& each : removed) {
    options.log(absl::StrFormat("removing recording %016x of uid %d (%s), for its age, for newer samples or for room",
                                each.id, each.job->id().uid, FormatBytes(each.bytes)));
    const absl::MutexLock digesting(&each.folder->digest_mutex);
    DiscardRecording(options, *each.job, *each.folder);
    std::error_code ignored;
    std::filesystem::remove_all(ReportFolder(options, each.id), ignored);
  }
}

}  // namespace ndtrace
