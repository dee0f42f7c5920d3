#pragma once

// Each command's options and entry point. A command is in the file of its name, and main.cc has its flags.

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "cli/client.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/report.h"
#include "daemon/output/export/export.h"
#include "proto/control.h"

namespace ndtrace {

// The exit code when --check finds a finding or a hang, or --fail-above is exceeded. If the answer is inconclusive,
// those flags make the command fail.
inline constexpr int kExitFound = 3;

struct RunOptions {
  std::vector<std::string> command;
  std::filesystem::path output;  // Empty for a new folder in the working directory.
  pb::Level level = pb::LEVEL_KERNELS;
  RecordingLength length;  // From the first CUDA call; by default there is no limit.
  bool json = false;
};
// Records a command under a private daemon, and returns its exit code. Fails only before the command starts.
// Call it before any thread is started.
absl::StatusOr<int> RunAndRecord(const RunOptions& options);

// NDTRACE_AGENT, or else the libagent.so that was installed or built with this program.
absl::StatusOr<std::filesystem::path> FindAgent();

struct JobsOptions {
  ControlOptions control;  // Of its job, only the hosts count.
  bool all_hosts = false;
};
absl::Status RunJobs(const JobsOptions& options);

struct StatusOptions {
  ControlOptions control;
  bool watch = false;
  int64_t interval_ns = kSecond;
};
// With `watch`, it goes on until the job has ended.
absl::Status RunStatus(const StatusOptions& options);

struct HistoryCommand {
  ControlOptions control;
  int64_t since_ns = 0;
};
// "90m", "24h" or "7d".
absl::StatusOr<int64_t> ParseSince(const std::string& text);
absl::Status RunHistory(const HistoryCommand& command);
absl::Status RunHealth(const HistoryCommand& command);

struct StartOptions {
  ControlOptions control;
  pb::Level level = pb::LEVEL_KERNELS;
  RecordingLength length;
  int64_t keep_ns = 0;
  int64_t every_ns = 0;
  bool detach = false;
};
// Fails if no rank answers.
absl::Status RunStart(const StartOptions& options);

struct FetchOptions {
  ControlOptions control;
  std::filesystem::path output;  // Empty for a new folder in the working directory.
  // Whose kernels to bring; empty for all. Without this, it depends on the job's size.
  std::optional<std::vector<int>> ranks;
  uint32_t small_job = 64;
  int64_t timeout_ns = 0;
  uint64_t recording = 0;  // 0 for the latest, or for the one in `output` if there is something to add to that.
};
// Copies a recording from the daemons and prints its report.
absl::Status RunFetch(const FetchOptions& options);

// Ends the recording, then fetches and reports it.
absl::Status RunStop(FetchOptions options);

struct HangOptions {
  ControlOptions control;
  std::filesystem::path capture;  // If empty, the daemons are asked.
  std::filesystem::path output;
  bool check = false;
};
absl::StatusOr<int> RunHang(const HangOptions& options);

struct StacksOptions {
  ControlOptions control;
  std::filesystem::path capture;  // If empty, the daemons are asked.
  std::vector<int> ranks;         // Empty for all.
};
absl::Status RunStacks(const StacksOptions& options);

// Writes a snapshot into a folder, which is made if need be. One that holds another job's snapshot is refused.
absl::Status SaveSnapshot(const std::filesystem::path& folder, const pb::JobSnapshot& snapshot);

// `folder`, if not empty, is named as the place where the snapshot is.
absl::StatusOr<Hang> PrintHang(const pb::JobSnapshot& snapshot, const std::filesystem::path& folder, bool json,
                               const std::filesystem::path& capture);

// Returns the exit code: 1 if a check failed.
absl::StatusOr<int> RunDoctor(const ControlOptions& options);

struct ReportOptions {
  std::filesystem::path capture;
  std::filesystem::path html;  // If not empty, the page is written there too.
  bool json = false;
  bool check = false;
  bool full = false;
  std::string given_capture;  // As the user named it, where `capture` is what was imported from that.
  bool name_capture = false;  // Adds the capture's path to the JSON.
  std::FILE* out = stdout;
  TimelineOptions timeline;
};
void PrintReport(const Timeline& timeline, const Report& report, const ReportOptions& options);

absl::StatusOr<int> RunReport(const ReportOptions& options);

struct DiffOptions {
  std::filesystem::path before;
  std::filesystem::path after;
  std::filesystem::path html;  // If not empty, the page is written there too.
  bool json = false;
  std::optional<double> fail_above;  // A share of the earlier step time.
};
// "3%".
absl::StatusOr<double> ParsePercentage(const std::string& text);
absl::StatusOr<int> RunDiff(const DiffOptions& options);

inline constexpr int kMaxExportStep = 1 << 24;

// The first two are those of ExportFormat.
enum class FileFormat : uint8_t { kPerfetto, kJson, kParquet };
struct ExportCommand {
  std::filesystem::path capture;
  TimelineOptions timeline;
  ExportOptions output;
  std::optional<FileFormat> format;  // By default, as the file's extension says.
  std::string host;                  // Parquet: only this host's part,
  bool local = false;                // or only that of the host that this runs on.
  std::filesystem::path runtime_dir;
  bool json = false;
};
absl::StatusOr<FileFormat> ParseExportFormat(const std::string& text);
absl::StatusOr<Axis> ParseView(const std::string& text);
// "500M", "2GiB", a number of bytes, or "none".
absl::StatusOr<uint64_t> ParseMaxSize(const std::string& text);

// Fails if the command has an option of another format.
absl::Status CheckExportOptions(const ExportCommand& command);

absl::Status RunExport(const ExportCommand& command);

struct SqlOptions {
  std::filesystem::path capture;
  TimelineOptions timeline;
  std::string query;
  std::string ranks;
  bool json = false;
  bool csv = false;
};
// These need DuckDB. They replace this process with ndtrace-sql, and so return only if they fail.
absl::Status RunSql(const SqlOptions& options);
absl::Status RunParquetExport(const ExportCommand& command);

struct ImportOptions {
  std::vector<std::string> inputs;
  std::string output;
  bool json = false;
};
absl::Status RunImport(const ImportOptions& options);

}  // namespace ndtrace
