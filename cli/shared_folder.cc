#include "cli/shared_folder.h"

#include <algorithm>
#include <cstdlib>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "daemon/store/capture.h"
#include "daemon/store/membership.h"

namespace ndtrace {
namespace {

// The job's nodes stay allocated while one of them waits or computes.
constexpr uint32_t kMostRanksToReport = 256;
constexpr int64_t kOtherNodesWaitNs = 5 * kSecond;

bool HasEndedWithDigests(const Part& part) {
  return part.manifest.end_ns() != 0 &&
         std::ranges::none_of(part.processes, [](const ProcessFiles& files) { return files.digest.empty(); });
}

}  // namespace

std::string LaunchName() {
  // Not Slurm's step, since some launchers make one for each node.
  for (const char* name : {"NDTRACE_JOB", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

bool AwaitTurnToReport(const std::filesystem::path& folder, const pb::Manifest& own) {
  const ClaimedRanks claimed = ClaimedRanksOf(own);
  if (claimed.world_size != 0 && claimed.ranks.size() >= claimed.world_size) return true;
  if (claimed.world_size > kMostRanksToReport || (!claimed.ranks.empty() && !claimed.ranks.contains(0))) return false;
  for (const int64_t deadline_ns = MonotonicNs() + kOtherNodesWaitNs;; absl::SleepFor(absl::Milliseconds(200))) {
    const absl::StatusOr<Capture> capture = OpenCapture(folder);
    if (!capture.ok()) return true;  // The report says why.
    const std::vector<Part>& parts = capture->parts;
    const auto is_own = [&](const Part& part) { return part.manifest.part() == own.part(); };
    // Without ranks, the first part's run takes it.
    if (claimed.ranks.empty() ? !is_own(parts.front()) : std::ranges::none_of(parts, is_own)) return false;
    const auto ready = [&](const Part& part) { return is_own(part) || HasEndedWithDigests(part); };
    if (std::ranges::all_of(parts, ready) || MonotonicNs() >= deadline_ns) return true;
  }
}

}  // namespace ndtrace
