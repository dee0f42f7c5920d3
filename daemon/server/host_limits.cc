// Keeps what Host holds, on disk and in memory, within each user's limits.

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "daemon/server/host.h"

namespace ndtrace {
namespace {

constexpr int64_t kStockIntervalNs = kSecond;
// This also bounds how many recordings there can be.
constexpr int64_t kLeastRecordingBytes = 256 << 10;
constexpr int64_t kSparedUnfetchedNs = 600 * kSecond;
constexpr int64_t kSparedAfterFetchNs = 60 * kSecond;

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

}  // namespace

std::filesystem::path Host::ReportFolder(const Recording& recording) const {
  return options_.state_dir / kReportsFolder / absl::StrFormat("%016x", recording.id);
}

void Host::KeepDisk(std::optional<uid_t> starting) {
  if (options_.single_recording) return;
  const Lock one_at_a_time(disk_mutex_);
  Lock lock(mutex_);
  if (!std::exchange(disk_is_short_, false) && !starting && now() < take_stock_ns_) return;
  take_stock_ns_ = now() + kStockIntervalNs;
  std::vector<Held> removed = std::exchange(forgotten_, {}), held;
  std::vector<std::shared_ptr<Recording>> changed;
  for (const auto& job : jobs_) {
    for (const auto& recording : job->recordings) {
      if (!std::exchange(recording->measured, true) || !recording->ended()) changed.push_back(recording);
    }
  }
  for (const auto& recording : changed) {
    const int64_t before = recording->disk_bytes;
    lock.unlock();
    const int64_t bytes = BlockBytesUnder(recording->part.parent_path()) + BlockBytesUnder(ReportFolder(*recording));
    lock.lock();
    recording->disk_bytes += bytes - before;  // What was written meanwhile may count twice until the next time.
  }
  lock.unlock();
  const int64_t free_bytes = FreeBytesAt(options_.state_dir);
  lock.lock();

  std::vector<DiskUse> uses;
  for (const auto& job : jobs_) {
    for (const auto& recording : job->recordings) {
      const pb::Manifest& head = recording->head;
      // Host times of an earlier boot mean nothing now.
      const int64_t age_ns = head.clock_id() == options_.clock_id
                                 ? now() - head.end_ns()
                                 : absl::GetCurrentTimeNanos() - head.end_ns() - head.host_to_wall_ns();
      const bool spared = (!recording->collected && age_ns < kSparedUnfetchedNs) ||
                          (recording->fetched_ns && now() - *recording->fetched_ns < kSparedAfterFetchNs);
      held.push_back({job, recording});
      uses.push_back(
          {job->uid, std::max(recording->disk_bytes, kLeastRecordingBytes), age_ns, !recording->ended(), spared});
    }
  }
  for (const size_t index : disk_.Settle(uses, free_bytes, starting)) {
    // From here on, nothing can find it or open it again.
    std::erase(held[index].job->recordings, held[index].recording);
    removed.push_back(held[index]);
  }
  for (const auto& [job, recording] : held) {
    if (!recording->Wanted(now())) continue;
    const std::string shortage = disk_.Shortage(job->uid);
    if (shortage.empty()) continue;
    recording->head.set_stop_ns(now());
    recording->head.set_default_limit(false);
    recording->head.add_notes(absl::StrCat("The recording was ended early, as ", shortage, "."));
    recording->SaveBy(now());
  }
  lock.unlock();
  for (const auto& [job, recording] : removed) {
    options_.log(absl::StrFormat("removing recording %016x of uid %d (%s), for its age or for room", recording->id,
                                 job->uid, FormatBytes(recording->disk_bytes)));
    const Lock digesting(recording->digest_mutex);
    Discard(*job, recording);
    std::error_code ignored;
    std::filesystem::remove_all(ReportFolder(*recording), ignored);
  }
}

void Host::ChargeDisk(const Job& job, Recording& recording, int64_t bytes) {
  recording.disk_bytes += bytes;
  recording.measured = false;
  disk_.Charge(job.uid, bytes);
  disk_is_short_ |= recording.Wanted(now()) && !disk_.Shortage(job.uid).empty();
}

absl::Status Host::MakeRoom(uid_t uid, size_t new_processes) {
  size_t count = new_processes, bytes = 0;
  std::vector<std::shared_ptr<TracedProcess>> ended;
  for (const auto& [instance, process] : processes_) {
    if (process->uid != uid) continue;
    ++count;
    bytes += process->held_bytes;
    if (process->ended()) ended.push_back(process);
  }
  const auto fits = [&] { return count <= options_.max_processes && bytes <= options_.max_held_bytes; };
  if (!fits()) std::ranges::sort(ended, std::greater(), &TracedProcess::heard_ns);
  for (; !fits() && !ended.empty(); ended.pop_back()) {
    const TracedProcess& oldest = *ended.back();
    if (const std::shared_ptr<Job> job = oldest.job.lock()) {
      job->Advance(now(), options_.single_recording);
      job->processes.erase(oldest.instance);
    }
    processes_.erase(oldest.instance);
    --count;
    bytes -= oldest.held_bytes;
  }
  if (fits()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      count > options_.max_processes
          ? absl::StrCat("this user has ", options_.max_processes, " traced processes, which is the limit")
          : absl::StrCat("this user's processes have defined names and operations of over ",
                         FormatBytes(options_.max_held_bytes), ", which is the limit"));
}

}  // namespace ndtrace
