#include "daemon/analysis/hang/hang.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/commands.h"
#include "daemon/output/hang_render.h"
#include "daemon/store/snapshot_file.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {
namespace {

// Agents send their ledgers ten times a second.
constexpr int64_t kNotableQuietNs = 300 * kMillisecond;
constexpr int64_t kLongestSecondLookNs = 2500 * kMillisecond;
constexpr int64_t kNotableAgeNs = 30 * kSecond;

// A silence that has only just begun is waited out, if that takes little time.
absl::StatusOr<pb::JobSnapshot> AskDaemons(const ControlOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.runtime_dir));
  NDT_ASSIGN_OR_RETURN(pb::JobSnapshot snapshot, client.Snapshot(options.job));
  NDT_ASSIGN_OR_RETURN(const Hang hang, AnalyseHang(snapshot));
  const int64_t wait_ns = hang.threshold_ns - hang.quiet_ns;
  if (hang.state != "progressing" || hang.quiet_ns < kNotableQuietNs || wait_ns > kLongestSecondLookNs) return snapshot;
  absl::SleepFor(absl::Nanoseconds(std::max(wait_ns, kNotableQuietNs)));
  return client.Snapshot(options.job);
}

// A recording beside the snapshot shows which kernels communicate. It is read only if that could change the answer.
CommunicationNames CommunicationNamesFor(const pb::JobSnapshot& snapshot, const std::filesystem::path& capture) {
  const auto has_stuck_gpu = [](const pb::HostSnapshot& host) {
    return std::ranges::any_of(host.processes(), [](const pb::ProcessSnapshot& process) {
      return process.device().state() == pb::GpuSnapshot::STUCK;
    });
  };
  if (capture.empty() || std::ranges::none_of(snapshot.hosts(), has_stuck_gpu)) {
    return CommunicationNames::FromEnvironment();
  }
  const absl::StatusOr<Timeline> timeline = Timeline::Open(capture, {});
  if (!timeline.ok()) return CommunicationNames::FromEnvironment();
  CommunicationNames names = timeline->communication_names;
  for (const std::string& kernel : timeline->miscounted_kernels) names.decided[kernel] = true;
  return names;
}

}  // namespace

absl::Status SaveSnapshot(const std::filesystem::path& folder, const pb::JobSnapshot& snapshot) {
  NDT_RETURN_IF_ERROR(MakeFolders(folder));
  const absl::StatusOr<pb::JobSnapshot> held = ReadSnapshot(folder);
  if (held.ok() && (held->name() != snapshot.name() || held->attempt() != snapshot.attempt())) {
    return absl::AlreadyExistsError(absl::StrCat(folder.string(), " holds the ledgers of job '", held->name(),
                                                 "', attempt ", held->attempt(), "; give -o another folder"));
  }
  return WriteSnapshot(folder, snapshot);
}

absl::StatusOr<Hang> PrintHang(const pb::JobSnapshot& snapshot, const std::filesystem::path& folder, bool json,
                               const std::filesystem::path& capture) {
  NDT_ASSIGN_OR_RETURN(Hang hang, AnalyseHang(snapshot, CommunicationNamesFor(snapshot, capture)));
  int64_t taken_ns = 0;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    taken_ns = std::max(taken_ns, host.wall_ns());
    for (const pb::ProcessSnapshot& process : host.processes()) {
      if (process.ledger().channels().empty() || process.quiet_ns() < 0 || process.quiet_ns() > host.wall_ns())
        continue;
      hang.last_operation_wall_ns = std::max(hang.last_operation_wall_ns, host.wall_ns() - process.quiet_ns());
    }
  }
  hang.taken_wall_ns = hang.of_dumps ? 0 : taken_ns;  // A dump does not say when it was written.
  const int64_t age_ns = absl::GetCurrentTimeNanos() - taken_ns;
  if (std::ranges::any_of(snapshot.hosts(), &pb::HostSnapshot::saved)) {
    hang.warnings.push_back(absl::StrCat("This rests on evidence that was saved ", FormatDuration(std::max(age_ns, 0L)),
                                         " ago. Processes have ended or a daemon was restarted since."));
  } else if (age_ns > kNotableAgeNs && !hang.of_dumps) {
    hang.warnings.push_back(absl::StrCat("This is how the job stood ", FormatDuration(age_ns), " ago."));
  }
  std::cout << (json ? RenderJson(hang, folder.string()) : RenderText(hang));
  return hang;
}

absl::StatusOr<int> RunHang(const HangOptions& options) {
  NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot,
                       options.capture.empty() ? AskDaemons(options.control) : ReadSnapshot(options.capture));
  // The answer matters more than its copy.
  absl::Status saved = options.output.empty() ? absl::OkStatus() : SaveSnapshot(options.output, snapshot);
  NDT_ASSIGN_OR_RETURN(const Hang hang,
                       PrintHang(snapshot, saved.ok() ? options.output : "", options.control.json, options.capture));
  if (saved.ok() && !options.output.empty()) std::cerr << "Saved in " << Printable(options.output.string()) << "\n";
  NDT_RETURN_IF_ERROR(saved);
  if (options.check && hang.state == "inconclusive") {
    return absl::FailedPreconditionError("--check cannot pass, as the answer is inconclusive");
  }
  return options.check && !hang.findings.empty() ? kExitFound : 0;
}

}  // namespace ndtrace
