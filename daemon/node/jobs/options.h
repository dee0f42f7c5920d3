#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <string>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/system.h"
#include "daemon/node/jobs/step_window.h"

namespace ndtrace {

// These folders are in the state folder, beside the recordings.
inline constexpr char kReportsFolder[] = "reports";
inline constexpr char kLedgersFolder[] = "ledgers";
inline constexpr char kSnapshotsFolder[] = "snapshots";

struct DiskLimits {
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::max() / 2;

  int64_t user_bytes = kNone;
  int64_t total_bytes = kNone;
  int64_t free_bytes = 0;  // How much of the file system must stay free.
  int64_t age_ns = kNone;
};

struct AutomaticOptions {
  double threshold = 0;  // The share by which step time must rise; 0 turns automatic capture off.
  uint32_t steps = 10;
  bool detach = false;
  int64_t interval_ns = 1800 * kSecond;  // The least time between two captures of one job.
};

struct HistoryOptions {
  int64_t max_bytes = 0;  // With 0, there is no database.
  int64_t max_age_ns = kSecond * 86'400 * 90;
  double slowdown = 0.25;  // The share by which step time must rise to make an event.
  std::string command;     // For a shell. It gets each event as JSON on its input.
  int64_t command_timeout_ns = 30 * kSecond;
};

struct NodeOptions {
  std::string name = HostName();
  std::string clock_id = HostClockId();
  int64_t time_namespace_offset_ns = TimeNamespaceOffsetNs();
  // Each recording becomes a capture in this folder.
  std::filesystem::path state_dir;
  // For `ndtrace-cli run`: all agents form one job with one recording, and state_dir itself is the capture.
  bool single_recording = false;
  std::string launch;  // With single_recording: see Manifest.launch.
  // How long a recording lasts if no length is given; 0 for no limit. A recording whose length is in steps ends after
  // this long without a new step.
  int64_t default_duration_ns = 600 * kSecond;
  RecordingLength self_started_length;  // For recordings that agents begin by themselves.
  AutomaticOptions automatic;
  int64_t least_stall_ns = 20 * kSecond;  // A job that is silent for less than this is never checked for a hang.
  DiskLimits disk;
  HistoryOptions history;
  size_t write_threads = 4;  // See WriteQueue.

  // These limits apply to each uid. Ended processes and jobs are forgotten to make room for new ones.
  size_t max_processes = 1024;
  size_t max_jobs = 1024;
  size_t max_memory_bytes = size_t{256} << 20;  // For names and ledgers. Saved evidence may take about a quarter more.
  // How many ended jobs keep their processes' ledgers. As many keep the evidence of a stall, and as many of a crash.
  size_t max_ended_ledgers = 32;
  size_t max_samples = 20;  // How many recordings of `start --every` a job keeps.

  // Only `now` may be called with a job locked, since the others can block.
  std::function<HostTime()> now = [] { return HostTime{MonotonicNs()}; };
  std::function<uint64_t(pid_t)> start_ticks = ProcessStartTicks;
  std::function<bool(pid_t)> is_suspended = ProcessIsSuspended;
  // Fails within a few seconds if the state folder's disk is stuck. Node sets it.
  std::function<absl::Status()> check_disk = absl::OkStatus;
  std::function<absl::Status(const std::filesystem::path& part)> write_digests;
  std::function<absl::StatusOr<StepCount>(const std::filesystem::path& part)> count_steps;
  // Writes a capture's report into its folder, and returns the verdict.
  std::function<absl::StatusOr<std::string>(const std::filesystem::path& capture)> write_report;
  std::function<void(const std::string&)> log = [](const std::string& /*line*/) {};
};

}  // namespace ndtrace
